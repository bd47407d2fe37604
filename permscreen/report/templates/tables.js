"use strict";
// Sortable, searchable tables. User-supplied text is inserted only as text nodes, so it is never parsed as markup.

const getElement = (id) => document.getElementById(id);
const settings = JSON.parse(getElement("settings").textContent);
const collator = new Intl.Collator("en", { numeric: true });

function formatNumber(value) {
  const size = Math.abs(value);
  const text = size === 0 || size >= 100 ? String(value) : size >= 0.1 ? value.toFixed(2) : value.toPrecision(2);
  return text.replaceAll("-", "−");
}

const FORMATS = {
  text: (value) => value,
  count: (value) => value.toLocaleString("en-US"),
  number: formatNumber,
  effect: formatNumber,
  fraction: (value) => `${Math.round(100 * value)}%`,
  p: (value) => (value < 1e-3 ? value.toExponential(1) : value.toPrecision(2)),
};

const formatCount = (count, noun) => `${FORMATS.count(count)} ${noun}${count === 1 ? "" : "s"}`;

function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

const createLink = (text, onclick) => createElement("button", { className: "link", onclick }, text);

/** Decode a table of table_encoding.py into row objects. Missing and infinite numbers become null. */
function decodeTable(name) {
  const { rowCount, columns } = JSON.parse(getElement(`${name}-data`)?.textContent ?? '{"rowCount": 0, "columns": []}');
  const rows = Array.from({ length: rowCount }, () => Object.create(null));
  for (const { name, values, levels } of columns) {
    values.split(" ").forEach((text, index) => {
      const value = Number(text);
      rows[index][name] = levels ? levels[value] : Number.isFinite(value) ? value : null;
    });
  }
  return { columns: columns.filter((column) => column.title !== null), rows };
}

function fillCell(cell, row, { name, kind }) {
  const value = row[name];
  cell.className = kind === "effect" ? (value < 0 ? "down" : "up") : kind;
  if (value === null) return;
  cell.append(FORMATS[kind](value));
  if (kind === "text") cell.title = value;
  const limits = [row[`${name}_low`], row[`${name}_high`]];
  if (limits.every(Number.isFinite)) {
    cell.append(createElement("span", { className: "interval" }, ` (${limits.map(formatNumber).join(" to ")})`));
  }
  if (name === "n_guides_concordant") {
    cell.append(` of ${row.n_guides}`);
    if (row.single_guide) cell.prepend(createElement("span", { className: "fail" }, "rests on one guide · "));
  }
}

/** Append a table to `container`. The search box goes in its `.bar`. */
function createTable(container, { columns, rows }, { pageSize, hasSearch = false, decorateRow = () => {} }) {
  const textColumns = columns.filter((column) => column.kind === "text");
  const getSearchText = (row) => textColumns.map(({ name }) => row[name]).join("\n").toLowerCase();
  let sortedRows = rows;
  let pageIndex = 0;

  const search = createElement("input", { type: "search", placeholder: "Search", ariaLabel: "Search", oninput: () => showPage(0) });
  const position = createElement("span", { className: "position", ariaLive: "polite" });
  const previous = createElement("button", { onclick: () => showPage(pageIndex - 1) }, "Previous");
  const next = createElement("button", { onclick: () => showPage(pageIndex + 1) }, "Next");
  const headers = columns.map((column, index) =>
    createElement(
      "th",
      { className: column.kind, title: column.description, onclick: () => sortRows(index) },
      createElement("button", {}, column.title),
    ),
  );
  const body = createElement("tbody");

  function showPage(index) {
    pageIndex = index;
    const words = search.value.toLowerCase().match(/\S+/g);
    const matches = words ? sortedRows.filter((row) => words.every((word) => getSearchText(row).includes(word))) : sortedRows;
    const start = pageIndex * pageSize;
    const visibleRows = matches.slice(start, start + pageSize);
    body.replaceChildren();
    for (const row of visibleRows) {
      const element = body.insertRow();
      for (const column of columns) fillCell(element.insertCell(), row, column);
      decorateRow(element, row);
    }
    const range = [start + 1, start + visibleRows.length].map(FORMATS.count).join("–");
    position.textContent = matches.length ? `${range} of ${FORMATS.count(matches.length)}` : "No matching rows";
    previous.disabled = pageIndex === 0;
    next.disabled = start + pageSize >= matches.length;
  }

  function sortRows(index) {
    const { name, kind } = columns[index];
    const sign = headers[index].ariaSort === "ascending" ? -1 : 1;
    for (const header of headers) header.ariaSort = null;
    headers[index].ariaSort = sign > 0 ? "ascending" : "descending";
    const compare = kind === "text" ? collator.compare : (a, b) => a - b;
    sortedRows = rows.toSorted((a, b) => (a[name] === null) - (b[name] === null) || sign * compare(a[name], b[name]));
    showPage(0);
  }

  const head = createElement("thead", {}, createElement("tr", {}, ...headers));
  container.append(createElement("div", { className: "scroll" }, createElement("table", { className: "data" }, head, body)));
  if (rows.length > pageSize) {
    container.append(createElement("div", { className: "bar secondary" }, position, previous, next));
    if (hasSearch) container.querySelector(".bar").append(search);
  }
  showPage(0);
}

