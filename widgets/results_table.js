// Shows and sorts the table of results_table.py. Users' text only ever becomes textContent.

const PAGE = 50; // So many rows are drawn at first, and more once the reader scrolls near their end.
const collator = new Intl.Collator(undefined, { numeric: true });

function element(tag, content, parent) {
  const node = parent.appendChild(document.createElement(tag));
  node.textContent = content;
  return node;
}

function text(cell, isMetric) {
  if (typeof cell !== "number") return cell ?? "-";
  if (isMetric && Math.abs(cell) >= 1e9) return cell.toPrecision(5);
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
  let most = PAGE;
  el.classList.add("tensorshare-results", "tex2jax_ignore", "mathjax_ignore");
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

  function mark(job) {
    for (const line of body.rows) line.setAttribute("aria-selected", line.jobs.includes(job));
  }

  function pick(event) {
    const job = event.target.closest("tr")?.jobs[0];
    if (!job) return;
    mark(job);
    model.set("clicked", job);
    model.save_changes();
  }

  function draw() {
    const { header, rows, jobs, left_out: leftOut, metrics, ranks, note: words } = model.get("table");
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
    const last = (row) => Boolean(leftOut[row]) && metrics.includes(sortedBy);
    const before = (a, b) => last(a) - last(b) || compare(rows[a][at], rows[b][at], direction);
    const focused = body.contains(document.activeElement) ? document.activeElement.sectionRowIndex : -1;
    for (const row of (at < 0 ? [...rows.keys()] : [...rows.keys()].sort(before)).slice(0, most)) {
      const line = Object.assign(element("tr", "", lines), { jobs: jobs[row], tabIndex: 0 });
      line.classList.toggle("flawed", Boolean(leftOut[row]));
      rows[row].forEach((cell, column) => {
        const shown = text(cell, metrics.includes(header[column]));
        element("td", shown, line).classList.toggle("ranks", header[column] === ranks);
      });
    }
    body.replaceChildren(lines);
    body.rows[focused]?.focus({ preventScroll: true });
    mark(model.get("picked"));
    note.textContent = words;
  }

  // A live table's rows may be replaced between a press and its release, which would be no click.
  body.onpointerdown = pick;
  body.onkeydown = (event) => event.key === " " && (event.preventDefault(), pick(event));
  scrolls.onscroll = () => {
    const isNearEnd = scrolls.scrollTop + 2 * scrolls.clientHeight > scrolls.scrollHeight;
    if (isNearEnd && most < model.get("table").rows.length) {
      most *= 2;
      draw();
    }
  };
  model.on("change:picked", () => mark(model.get("picked")));
  model.on("change:table", draw);
  draw();
}

export default { render: onBox(render) };
