"""Run the tutorials, and store what GitHub can show of their outputs: text, tables and pictures.

The tests compare the stored outputs only of the cells that are tagged `nbval-check-output`.
"""

import sys
import time
from pathlib import Path

import nbclient
import nbformat

WIDGET = "application/vnd.jupyter.widget-view+json"


def refresh(path: Path) -> None:
    book = nbformat.read(path, 4)
    metadata, began = dict(book.metadata), time.monotonic()
    nbclient.execute(book, cwd=str(path.parent), store_widget_state=False, record_timing=False)
    book.metadata = metadata
    for cell in (cell for cell in book.cells if cell.cell_type == "code"):
        # A panel or a chart is displayed with a second output, which has its picture and is kept.
        cell.outputs = [
            out for out in cell.outputs if out.output_type != "display_data" or WIDGET not in out.data
        ]
        for output in cell.outputs:
            output.get("data", {}).pop(WIDGET, None)
    nbformat.write(book, path)
    print(f"{path.name}: {time.monotonic() - began:.0f} s, {path.stat().st_size / 1000:.0f} kB")


if __name__ == "__main__":
    for name in sys.argv[1:] or sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb")):
        refresh(Path(name))
