// Initialization of the page. It follows tables.js and targets.js in one script.

function saveFigure(button) {
  const image = button.closest("figure").querySelector("img");
  let href = image.src;
  if (button.dataset.format === "png") {
    const size = { width: 3 * image.naturalWidth, height: 3 * image.naturalHeight };
    const canvas = Object.assign(document.createElement("canvas"), size);
    canvas.getContext("2d").drawImage(image, 0, 0, size.width, size.height);
    href = canvas.toDataURL("image/png");
  }
  Object.assign(document.createElement("a"), { href, download: `${image.dataset.name}.${button.dataset.format}` }).click();
}

const hits = decodeTable("hits");
const targets = decodeTable("targets");
const selectTarget = targets.rows.length ? initializeTargets(targets, hits) : null;
const targetNames = new Set(targets.rows.map((row) => row.name));
for (const name of ["hits", "contrasts", "interactions", "gene_sets"]) {
  const table = name === "hits" ? hits : decodeTable(name);
  if (!table.rows.length) continue;
  createTable(getElement(name), table, {
    pageSize: name === "hits" ? 15 : 10,
    hasSearch: true,
    decorateRow(element, row) {
      element.classList.toggle("muted", row.significant === 0);
      if (targetNames.has(row.name)) element.cells[0].replaceChildren(createLink(row.target, () => selectTarget(row.name)));
    },
  });
}
for (const button of document.querySelectorAll("button[data-format]")) {
  button.addEventListener("click", () => saveFigure(button));
}
