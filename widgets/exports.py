"""The row of buttons that save files into the notebook's folder."""

import threading
from collections.abc import Callable, Mapping
from functools import partial
from itertools import count
from pathlib import Path

import ipywidgets
from markupsafe import Markup

from tensorshare.core.files import replace_files
from tensorshare.widgets import markup
from tensorshare.widgets.panel import Panel, row

SHOWN_S = 20.0

Export = Callable[[], Mapping[str, bytes]]  # It returns the contents of each file, by its name.


class Exports(ipywidgets.VBox):
    """A button for each export, by its label, and for a while the names of the files that were saved."""

    def __init__(self, host: Panel, exports: Mapping[str, Export]) -> None:
        self._saved = ipywidgets.HTML()
        self._timer: threading.Timer | None = None
        buttons = [
            host._button(label, partial(self._save, export), icon="download")
            for label, export in exports.items()
        ]
        super().__init__([row(*buttons), self._saved])

    def forget(self, *_: object) -> None:
        """Remove the message, as when the files no longer hold what is on the screen."""
        if self._timer:
            self._timer.cancel()
        self._saved.value = ""

    def as_html(self) -> Markup:
        """Return nothing, since a saved notebook would keep the message for ever."""
        return Markup()

    def _save(self, export: Export) -> None:
        self.forget()
        self._saved.value = markup.note("Saving…")
        try:
            files = {_unused(Path.cwd() / name): data for name, data in export().items()}
            replace_files(list(files.items()))
        finally:
            self.forget()
        self._saved.value = markup.words(f"Saved {' and '.join(path.name for path in files)} in {Path.cwd()}")
        self._timer = threading.Timer(SHOWN_S, self.forget)
        self._timer.daemon = True
        self._timer.start()


def _unused(path: Path) -> Path:
    paths = (path.with_stem(f"{path.stem}-{number}") if number > 1 else path for number in count(1))
    return next(each for each in paths if not each.exists())
