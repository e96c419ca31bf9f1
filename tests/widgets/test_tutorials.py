"""What nbval cannot see: that the exercises tell right from wrong, and what the notebooks store."""

import re

import nbformat
import pytest
from helpers import TESTS

NOTEBOOKS = sorted((TESTS.parent / "notebooks").glob("*.ipynb"))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_tutorial_is_small_and_shows_its_aim_and_a_picture_on_github(path):
    book, text = nbformat.read(path, 4), path.read_text(encoding="utf-8")
    assert "You will learn" in book.cells[0].source
    assert re.search(r"image/png|!\[", str(book.cells[:7]))
    assert any("nbval-check-output" in cell.metadata.get("tags", ()) for cell in book.cells)
    assert len(text) < 250_000
    assert not re.search(r"jupyter\.widget|\"stderr\"|\"error\"", text)


def test_the_exercises_pass_their_solutions_and_refuse_near_misses(monkeypatch, capsys):
    monkeypatch.syspath_prepend(NOTEBOOKS[3].parent)
    names, calls, solutions = {}, [], []
    for cell in nbformat.read(NOTEBOOKS[3], 4).cells:
        if "<details>" in cell.source:
            solutions.append(cell.source.split("```")[1].removeprefix("python"))
        elif cell.cell_type == "code" and re.match("import|def", cell.source):
            code, _, last = cell.source.rpartition("\n")
            calls += [last] * last.startswith("check.")
            exec(cell.source if code.startswith("import") else code, names)

    def verdict(code, call):
        exec(f"{code}\n{call}", names)
        return capsys.readouterr().out

    slips = [
        ("key=lambda job: ", "key=lambda job: -"),
        ("return all(", "return any("),
        ("plan[richer", "plan[poorer"),
    ]
    for call, solution, slip in zip(calls, solutions, slips, strict=True):
        assert verdict("", call).startswith("Not yet.")
        assert verdict(solution.replace(*slip), call).startswith("Not yet.")
        assert verdict(solution, call) == "Correct.\n"
