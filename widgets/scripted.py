"""The base of every widget that has JavaScript of its own.

If a page is busy for 2 s while an anywidget loads, anywidget drops every later update of it. So the traits
live on a plain box, and the anywidget inside that box, which never changes, only runs the script.
"""

import functools
from pathlib import Path
from typing import Any, ClassVar

import anywidget
import ipywidgets
import traitlets

from tensorshare.widgets.closing import close_all


class Scripted(ipywidgets.VBox):
    """A widget whose synced traits are the `model` of a script in the browser.

    A subclass sets `_script` to an anywidget module, which wraps its hook in `onBox` from scripted.js.
    """

    _script: ClassVar[str]
    _css: ClassVar[str] = ""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.children = [_runner_class(type(self).__name__, self._script, self._css)(box=self.model_id)]

    def close(self) -> None:
        """Remove the widget, and with it the script."""
        close_all(self.children)
        super().close()


class _Runner(anywidget.AnyWidget):
    """The anywidget that runs a script for the widget whose id is `box`."""

    box = traitlets.Unicode().tag(sync=True)


@functools.cache
def _runner_class(name: str, script: str, css: str) -> type[_Runner]:
    """Return a class for each kind of widget, since anywidget keeps one style sheet for each class."""
    module = Path(__file__).with_suffix(".js").read_text(encoding="utf-8") + script
    return type(name, (_Runner,), {"_esm": module, "_css": css, "__module__": __name__})
