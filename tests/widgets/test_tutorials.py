"""What nbval cannot see: that the exercises tell right from wrong, and what the notebooks store."""

import importlib
import inspect
import re

import nbformat
import pandas as pd
import pytest
from helpers import TESTS

import tensorshare as ts
from tensorshare.prediction.queueing import queueing_slowdown

NOTEBOOKS = sorted((TESTS.parent / "notebooks").glob("*.ipynb"))

LENGTH = "view.length_s(view.devices[0], job)"
SAFE = "estimate.upper and estimate.upper <= task.max_slowdown"
OUT_OF_SLACK = "poorer.budget.slack_s() <= 0"
CHECKS = {
    "shortest_first": "check.shortest_first(shortest_first)",
    "within_bounds": "check.within_bounds(sharing(within_bounds))",
    "guard": "check.guard(guard)",
}
# Each wrong answer is an edit of a solution. With it are the size of its hint's case, and the hint's words.
WRONG = {
    "by steps": ("shortest_first", LENGTH, "job.steps", 2, "which is shorter"),
    "longest first": ("shortest_first", LENGTH, f"-{LENGTH}", 2, "which is shorter"),
    "newest first": ("shortest_first", LENGTH, "-job.id", 2, "which is shorter"),
    "one device only": ("shortest_first", "in view.devices if", "in view.devices[:1] if", 2, "stood idle"),
    "busy devices too": ("shortest_first", " if not device.jobs", "", 2, "shared a device"),
    "unknown is safe": ("within_bounds", SAFE, "(estimate.upper or 1) <= task.max_slowdown", 2, "unknown"),
    **{
        f"unknown is safe for the {side}": (
            "within_bounds",
            SAFE,
            f"(estimate.upper or (1 if task is {side} else 99)) <= task.max_slowdown",
            2,
            "unknown",
        )
        for side in ("host", "job")
    },
    "the estimate if there is no bound": (
        "within_bounds",
        SAFE,
        "(estimate.upper or estimate.slowdown or 99) <= task.max_slowdown",
        2,
        "unknown",
    ),
    "unknown is forgotten": ("within_bounds", "estimate.upper and ", "", 2, "TypeError"),
    "swapped limits": ("within_bounds", "(host, job), strict", "(job, host), strict", 2, "bound is"),
    "fixed threshold": ("within_bounds", SAFE, "(estimate.slowdown or 9) < 1.15", 2, "bound is"),
    "fixed limit": ("within_bounds", "task.max_slowdown", "1.3", 2, "bound is"),
    "estimate for bound": ("within_bounds", "upper <=", "slowdown <=", 2, "joined"),
    "either job": ("within_bounds", "all(", "any(", 2, "joined"),
    "never share": ("within_bounds", SAFE, "False", 2, "not let in"),
    "the tighter limit for both": (
        "within_bounds",
        "task.max_slowdown",
        "min(host.max_slowdown, job.max_slowdown)",
        2,
        "not let in",
    ),
    "reversed test": ("guard", "<= 0", "> 0", 2, "still had"),
    "pause always": ("guard", OUT_OF_SLACK, "True", 2, "still had"),
    "no guard": ("guard", OUT_OF_SLACK, "False", 2, "over its limit"),
    "pause the poorer": ("guard", "plan[richer", "plan[poorer", 2, "was paused"),
    "watch the richer": ("guard", "if poorer", "if richer", 2, "over its limit"),
    "too late": ("guard", "<= 0", "<= -30", 2, "over its limit"),
    "pause both": (
        "guard",
        "plan[richer.task.id]",
        "plan[poorer.task.id] = plan[richer.task.id]",
        2,
        "left the device idle",
    ),
    "no plan": ("guard", "return plan", "return", 1, "must return"),
}
ALSO_RIGHT = {
    "steps times step time": (
        "shortest_first",
        LENGTH,
        "job.steps * view.predictor.profile(view.devices[0].info.kind, job.workload).step_s",
    ),
    "a little early": ("guard", "<= 0", "< 2"),
    "only a partner with slack": ("guard", "<= 0", "<= 0 < richer.budget.slack_s()"),
}


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_tutorial_is_small_and_shows_its_aim_and_a_picture_on_github(path):
    book, text = nbformat.read(path, 4), path.read_text(encoding="utf-8")
    assert "You will learn" in book.cells[0].source
    assert re.search(r"image/png|!\[", str(book.cells[:7]))
    assert any("nbval-check-output" in cell.metadata.get("tags", ()) for cell in book.cells)
    assert len(text) < 250_000
    assert not re.search(r"jupyter\.widget|\"stderr\"|\"error\"", text)


def sources(prefix):
    (path,) = (path for path in NOTEBOOKS if path.name.startswith(prefix))
    return [cell.source for cell in nbformat.read(path, 4).cells]


@pytest.fixture(scope="module")
def lesson():
    """The names that lesson 4 defines, with its exercises unsolved."""
    names = {}
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(NOTEBOOKS[0].parent)
        names["solutions"] = importlib.import_module("policy_solutions")
        for source in sources("04"):
            if source.startswith(("import", "def")):
                exec(re.sub(r"(?m)^(check\.|race\(|result = |ts\.widgets).*", "", source), names)
    return names


def verdict(lesson, capsys, exercise, old="", new=""):
    """Check an edit of an exercise's solution as the notebook does, and return what is printed."""
    solution = inspect.getsource(getattr(lesson["solutions"], exercise))
    assert old in solution
    exec(solution.replace(old, new) + CHECKS[exercise], dict(lesson))
    return capsys.readouterr().out


def test_the_solutions_and_checks_that_are_tested_are_those_in_the_lesson(lesson):
    text = "\n".join(sources("04"))
    functions = inspect.getmembers(lesson["solutions"], inspect.isfunction)
    not_shown = {name for name, function in functions if inspect.getsource(function) not in text}
    assert not_shown == {"one_can_wait", "bold", "guarded"}
    assert all(call in text for call in CHECKS.values())


@pytest.mark.parametrize("exercise", CHECKS)
def test_an_exercise_fails_as_given_and_passes_once_solved(lesson, capsys, exercise):
    exec(CHECKS[exercise], dict(lesson))
    assert capsys.readouterr().out.startswith("Not yet.")
    assert verdict(lesson, capsys, exercise) == "Correct, on all 40 workloads.\n"


@pytest.mark.parametrize("answer", WRONG)
def test_a_wrong_answer_is_shown_the_smallest_case(lesson, capsys, answer):
    *edit, jobs, words = WRONG[answer]
    fault, _, _, *rows = verdict(lesson, capsys, *edit).splitlines()
    assert fault.startswith("Not yet.")
    assert words in fault
    assert len(rows) == jobs


@pytest.mark.parametrize("answer", ALSO_RIGHT)
def test_another_right_answer_passes(lesson, capsys, answer):
    assert verdict(lesson, capsys, *ALSO_RIGHT[answer]).startswith("Correct")


def test_each_solution_wins_its_race_as_the_lesson_says(lesson):
    solved, sharing = lesson["solutions"], lesson["sharing"]
    rivals = [lesson["oldest_first"], sharing(lesson["anyone"]), sharing(solved.bold)]
    table = lesson["race"](*rivals, *map(lesson["check"].solution, (1, 2, 3)))
    oldest, anyone, bold, first, second, third = table.itertuples()
    assert first.mean_jct_s < 0.55 * oldest.mean_jct_s
    assert second.violations == third.violations == 0
    assert min(anyone.violations, bold.violations) >= 6
    assert third.gpu_hours_saved > second.gpu_hours_saved > 0.1


def test_lesson_3_gives_one_figure_for_blind_sharing():
    cells = nbformat.read(NOTEBOOKS[2], 4).cells
    texts = [out.get("data", {}).get("text/plain", "") for cell in cells for out in cell.get("outputs", ())]
    first, second = (row.split() for row in re.findall(r"(?m)^blind .*", "\n".join(texts)))
    assert first == second


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_tutorials_links_stay_within_what_jupyter_serves(path):
    text = "\n".join(cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "markdown")
    for link in re.findall(r"\]\((?!https?:)([^)#]+)", text):
        target = (path.parent / link).resolve()
        assert target.is_file()
        assert target.relative_to(TESTS.parent).parts[0] in ("docs", "notebooks")


def test_the_queueing_model_in_lesson_10_is_the_one_that_a_lab_uses():
    names = {}
    exec(next(source for source in sources("10") if "def slowdown" in source), names)
    for busy in (0.05, 0.5, 1.0):
        for jobs in (1, 2, 7, 16):
            assert names["slowdown"](busy, jobs) == pytest.approx(
                queueing_slowdown(busy, [busy] * (jobs - 1))
            )
    text, within = "\n".join(sources("10")), names["model"].query("slowdown <= 1.3")
    assert f"jobs.max()` is {within.jobs.max()}." in text


def test_the_busy_newcomer_of_lesson_10_is_put_back_as_the_lesson_says():
    names = {"pd": pd, "ts": ts, "LIMIT": 1.3}
    exec(next(source for source in sources("10") if "def tried" in source), names)
    light, busy = (names["trials"].loc[kind, "newcomer"] for kind in ("light", "busy"))
    assert light.put_back_s == names["tried"]("cnn wait 0 ms", first_s=600).put_back_s.newcomer == 0
    assert busy.end_s - busy.start_s > 2 * busy.solo_s
    assert busy.slowdown == pytest.approx((busy.end_s - busy.start_s - busy.put_back_s) / busy.solo_s)
    assert f"which is {busy.slowdown:.1f}." in sources("10")[-1]


def test_work_beyond_one_job_at_a_time_is_shown_as_throughput():
    trace = pd.DataFrame({"job": "lstm wait 50 ms", "arrival_s": [0, 0], "duration_s": 600})
    result = ts.simulate(trace, ts.datasets.bundled(), devices=1, policy="blind")
    summary = result.summary()
    assert (
        summary["throughput"] == summary["utilisation"] == pytest.approx(1200 / summary["makespan_s"], 0.02)
    )
    assert re.search(r"(?m)^throughput +1\.\d\d +Work per device", repr(result))
    assert "utilisation" not in repr(result)
