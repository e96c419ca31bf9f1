"""The cost of functions in place of commands, and of a large run's results. `sweep.py` runs it."""

import json
import runpy
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from targets import check

import tensorshare as ts
from tensorshare.core.records import Status
from tensorshare.runtime.keeper.folder import JobFolder
from tensorshare.runtime.store import Store

SCRIPT = str(Path(__file__).with_name("sweep_job.py"))
JOBS, BUSY, SECONDS = 24, 0.12, 15
LARGE_RUN, LOGGED_STEPS = 10_000, 20


@contextmanager
def fresh_lab() -> Iterator[ts.Lab]:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        lab = ts.Lab(folder, ["cpu:0"])
        try:
            yield lab
        finally:
            for run in lab.runs():
                run.cancel()


def seconds_in_fresh_lab(work: Callable[[ts.Lab], object]) -> float:
    with fresh_lab() as lab:
        began = time.monotonic()
        work(lab)
        return time.monotonic() - began


def as_commands(lab: ts.Lab) -> None:
    command = [sys.executable, SCRIPT, "--busy", BUSY, "--seconds", SECONDS]
    report = lab.run(ts.sweep(command, {"seed": range(JOBS)})).wait()
    header, rows = report.cells()
    if any(row[header.index("state")] != "done" for row in rows):
        raise RuntimeError(str(report))


def as_functions(lab: ts.Lab) -> None:
    def light(seed: int) -> None:
        sys.argv = [SCRIPT, "--busy", str(BUSY), "--seconds", str(SECONDS), "--seed", str(seed)]
        sys.path.insert(0, str(Path(SCRIPT).parent))
        runpy.run_path(SCRIPT)

    with lab.executor() as executor:
        for future in [executor.submit(light, seed) for seed in range(JOBS)]:
            future.result()


def empty_function(lab: ts.Lab) -> None:
    with lab.executor() as executor:
        executor.submit(lambda: None).result()


def large_results_s() -> float:
    """Time the first `results()` of an ended run. Its jobs are written to the lab, and never run."""
    with fresh_lab() as lab:
        store, run = Store(lab.path), lab.run([])
        lines = [[None, {"loss": 1 / (1 + step), "accuracy": step / 100}] for step in range(LOGGED_STEPS)]
        logged = "".join(json.dumps(line) + "\n" for line in lines)
        with store.transaction():
            for job in ts.sweep("true", {"lr": range(100), "seed": range(LARGE_RUN // 100)}):
                number = store.add_job(run.id, job, time.time(), None, ())
                store.set_status(number, Status("done", "cpu:0", 0, 1.0, run_s=number / 7))
                (folder := JobFolder.of(lab.path, number)).out.mkdir(parents=True)
                (folder.path / "metrics.jsonl").write_text(logged)
        lab.run([]).results()  # This loads pandas.
        began = time.monotonic()
        results = run.results()
        seconds = time.monotonic() - began
    if results.loss.count() != LARGE_RUN:
        raise RuntimeError("Some results are missing.")
    return seconds


def functions() -> list[bool]:
    empty_s = statistics.median(seconds_in_fresh_lab(empty_function) for _ in range(5))
    results_s = large_results_s()
    commands_s, functions_s = seconds_in_fresh_lab(as_commands), seconds_in_fresh_lab(as_functions)
    print(f"  {JOBS} light jobs: {commands_s:.0f} s as commands, {functions_s:.0f} s as functions")
    return [
        check("functions through an executor, over commands", functions_s / commands_s, "x", at_most=1.1),
        check("an empty function in a fresh lab, median of 5", empty_s, " s", at_most=1.5),
        check(f"results() of {LARGE_RUN:,} jobs", results_s, " s", at_most=2),
    ]
