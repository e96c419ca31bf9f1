// Draws Vega-Lite specs in the page's colours. view.py bundles this with `vegaEmbed` and `lodashDebounce`.

const HOLD_MS = 5000; // how long new data waits for someone who is reading a tooltip or dragging a slider

function options() {
  const style = getComputedStyle(document.body);
  const ink = style.getPropertyValue("--jp-ui-font-color1").trim() || style.color;
  const faint = "rgba(128, 128, 128, 0.25)";
  const words = { labelColor: ink, titleColor: ink };
  const config = {
    background: "transparent",
    axis: { ...words, gridColor: faint },
    legend: words,
    header: words,
    title: { color: ink, subtitleColor: ink },
    text: { color: ink },
    view: { stroke: faint },
  };
  const theme = document.body.dataset.jpThemeLight === "false" ? "dark" : "light";
  return { actions: false, config, tooltip: { theme } };
}

async function render({ model, el }) {
  let shown = [];
  let gone = false;
  let moved = model.get("limit"); // A redrawn chart keeps the position of its slider.
  let queue = Promise.resolve();
  const tooltip = () => document.querySelector("#vg-tooltip-element.visible");
  const inUse = () => el.querySelector("input:active") || (tooltip() && el.matches(":hover"));

  function tell(name, value) {
    model.set(name, value);
    model.save_changes();
  }

  async function embed(text) {
    const node = document.createElement("div");
    const result = await vegaEmbed(node, JSON.parse(text), options());
    const { view, vgSpec } = result;
    view.addEventListener("click", (_, item) => {
      const { job, partner, pick } = item?.datum ?? {};
      if (job && partner) tell("clicked", [job, partner]);
      else if (pick) tell("clicked", [String(pick)]);
    });
    // On a narrow page a chart shrinks for as long as it can be read, and only then scrolls.
    const svg = node.querySelector("svg.marks");
    const width = svg?.getAttribute("width");
    if (svg) node.style.cssText = `flex:1 1 ${0.8 * width}px;min-width:${0.72 * width}px;max-width:max-content`;
    if (vgSpec.signals?.some((signal) => signal.name === "limit")) {
      if (moved !== null) await view.signal("limit", moved).runAsync();
      const tellLimit = lodashDebounce(() => tell("limit", moved), 100);
      view.addSignalListener("limit", (_, value) => {
        moved = value;
        tellLimit();
      });
    }
    return { text, node, finalize: result.finalize };
  }

  // Each chart is drawn out of sight and then swapped in, so that a live one does not flicker.
  async function draw(all) {
    for (let held = 0; held < HOLD_MS && inUse(); held += 100) {
      await new Promise((resolve) => setTimeout(resolve, 100));
    }
    const next = [];
    for (const [at, text] of (gone ? [] : model.get("specs")).entries()) {
      next.push(!all && shown[at]?.text === text ? shown[at] : await embed(text));
    }
    const old = shown.filter((chart) => !next.includes(chart));
    if (old.length || next.length !== shown.length) {
      if (el.matches(":hover")) tooltip()?.classList.remove("visible");
      if (!shown.length) el.replaceChildren();
      // An unchanged chart stays in place, so that its slider keeps the focus.
      next.forEach((chart, at) => {
        if (!shown[at]) el.append(chart.node);
        else if (shown[at] !== chart) shown[at].node.replaceWith(chart.node);
      });
      shown.slice(next.length).forEach((chart) => chart.node.remove());
    }
    old.forEach((chart) => chart.finalize());
    shown = next;
  }

  function redraw(all) {
    queue = queue.then(() => draw(all)).catch((error) => {
      el.textContent = `The chart could not be drawn: ${error.message}`;
      shown = [];
      console.error(error);
    });
  }

  const themes = new MutationObserver(() => redraw(true));
  themes.observe(document.body, { attributeFilter: ["data-jp-theme-name", "data-vscode-theme-name"] });
  el.classList.add("tensorshare-charts");
  model.on("change:specs", () => redraw(false));
  redraw(true);
  return () => {
    gone = true;
    themes.disconnect();
    redraw(true);
  };
}

export default { render };
