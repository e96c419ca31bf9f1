"""Closes widgets together with all that they hold."""

from collections.abc import Sequence

import ipywidgets


def close_all(widgets: Sequence[ipywidgets.Widget]) -> None:
    """Close these widgets with their children, layouts and styles.

    ipywidgets keeps every widget, in the kernel and the browser, until it is closed.
    """
    for widget in widgets:
        close_all(getattr(widget, "children", ()))
        widget.close()
        for name in ("layout", "style"):
            if isinstance(extra := getattr(widget, name, None), ipywidgets.Widget):
                extra.close()
