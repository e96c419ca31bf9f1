"""Run the tutorials, and store what GitHub can show of their outputs: text, tables and pictures.

The tests compare the stored outputs only of the cells that are tagged `nbval-check-output`.
"""

import re
import sys
import time
from pathlib import Path

import nbclient
import nbformat

ROOT = Path(__file__).resolve().parents[1]
WIDGET = "application/vnd.jupyter.widget-view+json"
RULES = re.compile(r'<div class="still-[^>]*><style>.*?</style></div>', re.DOTALL)


def tidied(outputs: list[nbformat.NotebookNode]) -> list[nbformat.NotebookNode]:
    """Drop the widgets, the CSS that swaps them with their stills, and the outputs that are then blank."""
    for data in (output.data for output in outputs if "data" in output):
        data.pop(WIDGET, None)
        if "text/html" in data:
            data["text/html"] = RULES.sub("", data["text/html"])
    return [output for output in outputs if "data" not in output or any(output.data.values())]


def refresh(path: Path) -> None:
    book = nbformat.read(path, 4)
    metadata, began = dict(book.metadata), time.monotonic()
    nbclient.execute(book, cwd=str(path.parent), store_widget_state=False, record_timing=False)
    book.metadata = metadata
    for cell in (cell for cell in book.cells if cell.cell_type == "code"):
        cell.outputs = tidied(cell.outputs)
    path.write_text(nbformat.writes(book).replace(str(ROOT), "…") + "\n")  # Readers have another checkout.
    print(f"{path.name}: {time.monotonic() - began:.0f} s, {path.stat().st_size / 1000:.0f} kB")


if __name__ == "__main__":
    for name in sys.argv[1:] or sorted((ROOT / "notebooks").glob("*.ipynb")):
        refresh(Path(name))
