// Shows and sorts the table of results_table.py. Users' text only ever becomes textContent.

const collator = new Intl.Collator(undefined, { numeric: true });

function element(tag, content, parent) {
  const node = parent.appendChild(document.createElement(tag));
  node.textContent = content;
  return node;
}

function text(cell) {
  if (typeof cell !== "number") return cell ?? "-";
  return String(Number.isInteger(cell) ? cell : Number(cell.toPrecision(5)));
}

// In either direction numbers come first, then text such as "nan", and then missing cells.
function compare(a, b, direction) {
  const number = (cell) => (cell === null || cell === "" ? NaN : Number(cell));
  const kind = (cell) => (cell === null ? 2 : Number.isNaN(number(cell)) ? 1 : 0);
  return kind(a) - kind(b) || direction * (kind(a) ? collator.compare(a, b) : number(a) - number(b));
}

function render({ model, el }) {
  let sortedBy = null;
  let direction = 1;
  let drawnHeader = null;
  el.classList.add("tensorshare-results", "tex2jax_ignore", "mathjax_ignore");
  element("b", "Results", element("p", "", el));
  const scrolls = element("div", "", el);
  scrolls.className = "scrolls";
  const table = element("table", "", scrolls);
  const [head, body] = [table.createTHead().insertRow(), table.createTBody()];
  const note = element("p", "", el);

  function sortBy(name) {
    direction = sortedBy === name ? -direction : 1;
    sortedBy = name;
    draw();
  }

  function draw() {
    const { header, rows, flaws, metrics, note: words } = model.get("table");
    // The header is kept between updates, or a click on it could be lost.
    if (JSON.stringify(header) !== drawnHeader) {
      drawnHeader = JSON.stringify(header);
      head.replaceChildren();
      for (const name of header) element("button", name, element("th", "", head)).onclick = () => sortBy(name);
    }
    const at = header.indexOf(sortedBy);
    const order = direction > 0 ? "ascending" : "descending";
    [...head.cells].forEach((cell, column) => cell.setAttribute("aria-sort", column === at ? order : "none"));
    const lines = document.createDocumentFragment();
    // By a metric, a job that diverged or did not finish comes after every sound one.
    const flawed = new Set(rows.filter((_, job) => flaws[job] && metrics.includes(sortedBy)));
    const before = (a, b) => flawed.has(a) - flawed.has(b) || compare(a[at], b[at], direction);
    for (const row of at < 0 ? rows : [...rows].sort(before)) {
      const line = element("tr", "", lines);
      for (const cell of row) element("td", text(cell), line);
    }
    body.replaceChildren(lines);
    note.textContent = words;
  }

  model.on("change:table", draw);
  draw();
}

export default { render };
