// scripted.py puts this before each widget's script.

// Wraps one of anywidget's hooks, so that its `model` is that of the box around the anywidget.
const onBox = (hook) => async ({ model: runner, el }) => {
  const box = await runner.widget_manager.get_model(runner.get("box"));
  const model = {
    get: (name) => box.get(name),
    set: (name, value) => box.set(name, value),
    save_changes: () => box.save_changes(),
    on: (event, listener) => box.on(event, listener, model),
    widget_manager: box.widget_manager,
  };
  const stop = await hook({ model, el });
  return () => {
    box.off(null, null, model);
    stop?.();
  };
};
