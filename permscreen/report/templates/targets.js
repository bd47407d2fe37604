// The table of targets, the list of clusters, and the details of the selected target.

const MAX_LISTED_CLUSTERS = 12;
const MAX_LISTED_MEMBERS = 30;
const MIN_SCORE_AXIS_END = 6;

const createNote = (text) => createElement("p", { className: "secondary" }, text);
const createPart = (id, title) => createElement("div", { id }, createElement("h3", {}, title));

function describeTarget(target) {
  const parts = [];
  if (Number.isFinite(target.q_value)) {
    parts.push(`${target.significant ? "Significant" : "Not significant"} over all responses (q = ${FORMATS.p(target.q_value)})`);
  }
  if (Number.isFinite(target.n_cells)) parts.push(formatCount(target.n_cells, settings.sampleNoun));
  const directions = target.n_hits ? ` (${FORMATS.count(target.n_hits_down)} down, ${FORMATS.count(target.n_hits_up)} up)` : "";
  parts.push(`${formatCount(target.n_hits, "hit")} in ${formatCount(target.n_tested, "tested pair")}${directions}`);
  return parts.join(" · ");
}

function createHitPart(target, hits) {
  const part = createPart("target-hits", "Hits");
  const rows = hits.rows.filter((row) => row.name === target.name);
  if (rows.length < target.n_hits) {
    part.append(createNote(`The page holds ${FORMATS.count(rows.length)} of its ${formatCount(target.n_hits, "hit")}. All are in hits.${settings.format}.`));
  }
  // The columns before `response` name the target.
  const columns = hits.columns.slice(hits.columns.findIndex(({ name }) => name === "response"));
  if (rows.length) createTable(part, { columns: columns.filter(({ name }) => name !== "n_treated"), rows }, { pageSize: 8 });
  return part;
}

function createGuidePart(rows, columns) {
  const part = createPart("target-guides", "Guides");
  const filledColumns = columns.filter(({ name }) => rows.some((row) => row[name] !== null));
  createTable(part, { columns: filledColumns, rows }, { pageSize: 8 });
  const explainedColumns = filledColumns.filter(({ name }) => name === "efficacy" || name === "own_gene_effect");
  part.append(createNote(explainedColumns.map(({ title, description }) => `${title}: ${description}.`).join(" ")));
  return part;
}

function createResponderPart(target, counts) {
  const { minScore, scoreBinWidth, scoreBinCount } = settings;
  const binCount = Math.max(counts.length, (MIN_SCORE_AXIS_END - minScore) / scoreBinWidth);
  const maxCount = Math.max(...counts);
  const histogram = createElement("div", { className: "histogram", role: "img", ariaLabel: "Histogram of responder scores" });
  const axis = createElement("div", { className: "axis secondary" });
  const tickStep = binCount > 40 ? 4 : 2;
  for (let index = 0; index < binCount; index++) {
    const count = counts[index] ?? 0;
    const start = minScore + index * scoreBinWidth;
    const range = index === 0 ? `below ${start + scoreBinWidth}` : index === scoreBinCount - 1 ? `above ${start}` : `from ${start} to ${start + scoreBinWidth}`;
    histogram.append(createElement("div", { title: `${formatCount(count, "cell")} ${range}`, style: `height: ${(100 * count) / maxCount}%` }));
    if (index > 0 && start % tickStep === 0) {
      axis.append(createElement("span", { style: `left: ${(100 * index) / binCount}%` }, String(start).replace("-", "−")));
    }
  }
  const estimate = Number.isFinite(target.responder_fraction) ? `An estimated ${FORMATS.fraction(target.responder_fraction)} of its cells respond. ` : "";
  const part = createPart("target-responders", "Responders");
  part.append(histogram, axis, createNote(`${estimate}A cell's score is its projection on the target's signature. Comparison cells have a mean of 0 and an SD of 1.`));
  return part;
}

function listClusters(rows, selectTarget) {
  const clusters = [...Map.groupBy(rows.filter((row) => row.cluster), (row) => row.cluster)].sort(([a], [b]) => a - b);
  const groups = clusters.filter(([, members]) => members.length > 1).map(([number, members]) => [`Cluster ${number}`, members]);
  if (!groups.length) return;
  const listedGroups = groups.slice(0, MAX_LISTED_CLUSTERS);
  const singles = clusters.flatMap(([, members]) => (members.length === 1 ? members : []));
  if (singles.length) listedGroups.push(["Not clustered", singles]);
  const body = createElement("tbody");
  for (const [title, members] of listedGroups) {
    const links = members.slice(0, MAX_LISTED_MEMBERS).map(({ name }) => createLink(name, () => selectTarget(name)));
    const rest = members.length > MAX_LISTED_MEMBERS ? `and ${FORMATS.count(members.length - MAX_LISTED_MEMBERS)} more` : "";
    body.append(createElement("tr", {}, createElement("th", {}, title), createElement("td", {}, ...links, rest)));
  }
  const section = getElement("clusters");
  section.append(createElement("table", {}, body));
  if (groups.length > MAX_LISTED_CLUSTERS) {
    section.append(createNote(`Shown: ${MAX_LISTED_CLUSTERS} of ${groups.length} clusters. Sort the table below by cluster for the rest.`));
  }
  section.hidden = false;
}

/** Fill the sections of targets, and return a function that selects a target by name and scrolls to it. */
function initializeTargets(targets, hits) {
  const guides = decodeTable("guides");
  const responders = decodeTable("responders");
  const details = getElement("target-details");
  let selectedName = targets.rows[0].name;

  function showTarget(name) {
    selectedName = name;
    for (const element of getElement("targets").querySelectorAll("tbody tr")) element.ariaCurrent = element.dataset.name === name;
    const target = targets.rows.find((row) => row.name === name);
    const guideRows = guides.rows.filter((row) => row.name === name);
    const scores = responders.rows.find((row) => row.name === name);
    const columns = createElement("div", { className: "columns" });
    if (guideRows.length) columns.append(createGuidePart(guideRows, guides.columns));
    if (scores) columns.append(createResponderPart(target, scores.counts.split(" ").map(Number)));
    details.replaceChildren(createElement("h2", {}, name), createNote(describeTarget(target)));
    if (target.n_hits) details.append(createHitPart(target, hits));
    details.append(columns);
  }

  function selectTarget(name) {
    showTarget(name);
    details.scrollIntoView({ block: "nearest" });
  }

  createTable(getElement("targets"), targets, {
    pageSize: 10,
    hasSearch: true,
    decorateRow(element, row) {
      element.dataset.name = row.name;
      element.ariaCurrent = row.name === selectedName;
      element.classList.toggle("significant", row.significant === 1);
      element.cells[0].replaceChildren(createLink(row.name, null)); // The button makes the row reachable by keyboard.
      element.onclick = () => selectTarget(row.name);
    },
  });
  listClusters(targets.rows, selectTarget);
  showTarget(selectedName);
  return selectTarget;
}

