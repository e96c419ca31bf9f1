// Writes a still into its notebook. JupyterLab applies the kernel's updates to an output only until the page is
// reloaded or the cell is moved, while a widget lives on. Other front ends offer no notebook, so nothing happens.

function initialize({ model }) {
  function write() {
    for (const { outputs } of model.widget_manager?.context?.model?.cells ?? []) {
      for (let first = 0; first < outputs?.length; first++) {
        if (!String(outputs.get(first).data["text/html"]).startsWith(model.get("mark"))) continue;
        model.get("outputs").forEach((data, offset) => {
          const old = outputs.get(first + offset);
          const differs = (type) => old.data[type] !== data[type];
          if (old?.type === "display_data" && Object.keys({ ...old.data, ...data }).some(differs)) {
            outputs.set(first + offset, { output_type: "display_data", data, metadata: {} });
          }
        });
      }
    }
  }
  model.on("change:outputs", write);
  write();
}

export default { initialize: onBox(initialize) };
