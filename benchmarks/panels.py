"""The panels at scale: results, a heatmap and a dashboard in JupyterLab, a long sweep, and a day of samples.

The profiles, metrics and samples are made up. The times and sizes are measured here. It needs Chromium.
"""

import argparse
import gc
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from random import Random
from typing import Any
from unittest import mock

import ipywidgets
import pandas as pd
from targets import check

import tensorshare as ts
from tensorshare.api.run import Run
from tensorshare.core.files import try_lock
from tensorshare.core.history import History
from tensorshare.core.records import DeviceInfo, GroupRun, Profile, Status
from tensorshare.runtime.control import LOCK
from tensorshare.runtime.keeper.folder import JobFolder
from tensorshare.runtime.store import Store
from tensorshare.widgets.drawing import message
from tensorshare.widgets.panel import Panel

sys.path.append(str(Path(__file__).parents[1] / "scripts"))
from browser import notebook

JOBS, DEVICES, HOURS = 100, 8, 24
PEAK, PEAK_AT_S = 1.777, 3 * 3600 + 17  # for one second
SETTLE_MS = 5000
PICTURES = "[...document.querySelectorAll('.vega-embed canvas, .vega-embed svg.marks')]"
SHOWN = f"{PICTURES}.some(c => c.getBoundingClientRect().width && !c.old)"
# The results are drawn once they have their curves, their parameters and the best job's own curves.
RESULTS_SHOWN = f"""{PICTURES}.filter(c => c.getBoundingClientRect().width && !c.old).length == 3
    && document.querySelector(".tensorshare-results tbody tr")"""
# From a press on a row to the frame after the one that has its job's command, log and curves.
CLICK = """async (row) => {
    await new Promise((resolve) => setTimeout(resolve, 1000))
    const frame = () => new Promise(requestAnimationFrame), last = (selector) =>
        [...document.querySelectorAll(selector)].filter((node) => node.checkVisibility()).at(-1)
    const parts = () => [last(".widget-html pre").textContent, last("svg.marks")], before = parts()
    const began = performance.now(), line = last(".tensorshare-results tbody").rows[row]
    line.dispatchEvent(new PointerEvent("pointerdown", { bubbles: true }))
    while (parts().some((part, at) => part === before[at])) await frame()
    await frame()
    return performance.now() - began
}"""
# From a move of the slider to the frame after the one that shows it.
SLIDE = """async (input, value) => {
    const canvas = input.closest(".vega-embed").querySelector("canvas"), before = canvas.toDataURL()
    const frame = () => new Promise(requestAnimationFrame)
    await frame()
    const began = performance.now()
    input.value = value
    input.dispatchEvent(new Event("input"))
    await frame(); await frame()
    const took = performance.now() - began
    if (canvas.toDataURL() === before) throw new Error("the heatmap did not change")
    return took
}"""


def results(folder: Path) -> list[bool]:
    """Time the Results tab of 1,000 ended jobs, each with 1,000 printed values of two metrics."""
    _ended_sweep(folder / "lab")
    cells = [
        "import tensorshare as ts\nlab = ts.Lab('lab', 'cpu:0')\nts.widgets.Dashboard",
        "ts.widgets.Dashboard(lab)",
    ]
    with notebook(folder, cells) as book:
        page = book.page
        page.set_default_timeout(300_000)

        def drawn_s() -> float:
            page.wait_for_timeout(SETTLE_MS)
            page.evaluate(PICTURES + ".forEach(c => { c.old = true })")
            return _seconds(lambda: (book.run_cell(1), page.wait_for_function(RESULTS_SHOWN, polling=25)))

        book.run_cell(0).get_by_text("Dashboard").wait_for()
        unread_s = drawn_s()
        book.restart_kernel()
        book.run_cell(0)
        page.wait_for_timeout(3 * SETTLE_MS)
        cold_s, *cells_s = [drawn_s() for _ in range(6)]
        page.wait_for_timeout(SETTLE_MS)
        clicks_s = [page.evaluate(CLICK, row) / 1000 for row in (3, 9, 20, 5, 41, 1, 33, 12, 27, 7)]
    print("Results of 1,000 jobs of 1,000 points each.")
    print(f"     the very first time, which reads and indexes every log: {unread_s:.1f} s")
    print(f"     a new kernel's first time, after its imports: {cold_s:.1f} s")
    print(f"     the slowest click: {max(clicks_s):.2f} s")
    return [
        check("from running its cell, median of 5", statistics.median(cells_s), " s", at_most=2),
        check("from a click on a row, median of 10", statistics.median(clicks_s), " s", at_most=0.5),
    ]


def _ended_sweep(folder: Path) -> None:
    store, random = Store(ts.Lab(folder, "cpu:0").path), Random(0)
    device = DeviceInfo("cuda:0", "GPU-0", "made-up GPU")
    number = store.add_run(time.time(), "tensorshare", [device], None, None)
    grid = {"lr": [10 ** (-n / 10) for n in range(50)], "width": [64, 128, 256, 512], "depth": range(5)}
    with store.transaction():
        for at, job in enumerate(ts.sweep("python train.py", grid)):
            row, rate = store.add_job(number, job, time.time(), None, ()), random.uniform(0.002, 0.02)
            store.set_status(row, Status("done", device.address, 0, 1.0, (), 1000, at, 1.0, queued_s=at))
            losses = (1 / (1 + rate * step) + 0.02 * random.random() for step in range(1000))
            (log := JobFolder.of(folder, row).log).parent.mkdir(parents=True)
            log.write_text(
                "".join(f"step={n} loss={x:.5f} val_acc={1 - x:.5f}\n" for n, x in enumerate(losses))
            )


def heatmap(folder: Path) -> list[bool]:
    kind = _profiled_lab(folder, JOBS)
    cells = [_start(JOBS), "ts.widgets.HeatmapPanel(lab, jobs)", "ts.widgets.Dashboard(lab, jobs)"]
    with notebook(folder, cells) as book:
        page, appears_s = book.page, partial(_appears_s, book.page)
        book.run_cell(0)
        cold_s, *cells_s = [appears_s(lambda: book.run_cell(1)) for _ in range(6)]
        slider = page.locator(".vega-bind input").last
        slider.evaluate("input => input.scrollIntoView()")
        page.wait_for_timeout(SETTLE_MS)
        slides_ms = [slider.evaluate(SLIDE, limit) for limit in (1.5, 1.1, 2, 1.2, 3, 1, 3, 1.3, 1.35, 1.3)]
        book.run_cell(2)
        book.text("Each job alone")
        tab_s = appears_s(lambda: book.tab("Heatmap"))
        assert not book.faults, book.faults
    print(f"Heatmap of {JOBS} jobs, with the browser, the server and the kernel on {kind}.")
    print(f"     a kernel's first panel, which loads the libraries and fits the model: {cold_s:.1f} s")
    return [
        check("from running its cell, median of 5", statistics.median(cells_s), " s", at_most=2),
        check("from a click on its tab in a dashboard", tab_s, " s", at_most=2),
        check("from a move of the slider, slowest of 10", max(slides_ms), " ms", at_most=200),
    ]


def dashboard(folder: Path) -> list[bool]:
    """Time a dashboard of 200 profiled jobs, from running its cell to its first tab's table and chart."""
    _profiled_lab(folder, 200)
    with notebook(folder, [_start(200), "ts.widgets.Dashboard(lab, jobs)"]) as book:
        book.run_cell(0)
        cold_s, *cells_s = [_appears_s(book.page, lambda: book.run_cell(1)) for _ in range(6)]
        assert not book.faults, book.faults
    print("Dashboard of 200 jobs.")
    print(f"     a kernel's first panel, which loads the libraries: {cold_s:.1f} s")
    return [check("from running its cell, median of 5", statistics.median(cells_s), " s", at_most=2)]


def _profiled_lab(folder: Path, jobs: int) -> str:
    """Make a lab with made-up profiles of so many jobs, and return its kind of device."""
    lab, random = ts.Lab(folder / "lab", "cpu:0"), Random(0)
    kind, store = lab.usage(0.01).to_frame().kind[0], Store(lab.path)
    for n in range(jobs):
        store.measurements.name_workload(f"w{n}", f"job-{n}", f"family {n % 10}")
        step_s, busy = random.uniform(0.02, 0.15), random.uniform(0.1, 1)
        store.measurements.add_profile(Profile(f"w{n}", kind, 100, step_s, 0.001, busy, None, 300.0, 1, 4.0))
    return kind


def _start(jobs: int) -> str:
    """Return a cell that opens that lab and lists its jobs."""
    job = "ts.Job(f'echo {n}', f'job-{n}', steps=2000 + 97 * n, workload=f'w{n}')"
    return f"import tensorshare as ts\nlab = ts.Lab('lab', 'cpu:0')\njobs = [{job} for n in range({jobs})]\n"


def _appears_s(page: Any, action: Callable[[], object]) -> float:
    page.wait_for_timeout(SETTLE_MS)
    page.evaluate(PICTURES + ".forEach(c => { c.old = c.getBoundingClientRect().width > 0 })")
    return _seconds(lambda: (action(), page.wait_for_function(SHOWN, polling=25)))


def _seconds(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def run_day(folder: Path, job_s: int) -> list[bool]:
    """Two jobs of `job_s` on each device at all times, sampled each second as the supervisor does."""
    store, random = Store(folder), Random(0)
    try_lock(folder / LOCK)  # so that no real supervisor comes to run them
    devices = [DeviceInfo(f"cuda:{n}", f"GPU-{n}", "made-up GPU") for n in range(DEVICES)]
    number, slots = store.add_run(0.0, "tensorshare", devices, None, None), 2 * DEVICES
    names = [f"python train.py --config sweep.yaml --seed {n}" for n in range(slots * HOURS * 3600 // job_s)]
    ids = [store.add_job(number, ts.Job(name, steps=job_s), 0.0, None, ()) for name in names]
    histories, paused_s = [History() for _ in ids], [0.0] * len(ids)
    peaked = PEAK_AT_S // job_s * slots

    def feed(hour: int) -> None:
        latest = {}
        for second in range(3600 * hour + 1, 3600 * (hour + 1) + 1):
            turn, age_s = divmod(second - 1, job_s)
            for at in range(turn * slots, (turn + 1) * slots):
                paused_s[at] += random.random() < 0.05
                slowdown = PEAK if (at, second) == (peaked, PEAK_AT_S) else 1 + 0.25 * age_s / job_s
                state = "done" if age_s + 1 == job_s and hour < HOURS - 1 else "running"
                where, waited_s = devices[at % slots // 2].address, float(turn * job_s)
                progress = (slowdown, (names[at ^ 1],), age_s + 1, waited_s, age_s + 1.0, paused_s[at])
                latest[at] = Status(
                    state, where, None, *progress, "", waited_s, slowdown, job_s - age_s - 1.0
                )
                histories[at].add(latest[at])
        with store.transaction():
            for at, status in latest.items():
                store.set_status(ids[at], status)
                store.set_history(ids[at], histories[at])

    print(f"Run panel, {len(ids):,} jobs of {job_s / 3600:g} h.")
    with _by_hand():
        panel = ts.widgets.RunPanel(Run(store, number))
        met = _day(panel, feed)
        panel._steering.job.value = names[peaked]
        panel._refresh()
    return [*met, check("the highest slowdown drawn", _highest(panel, "slowdown"), "", at_least=PEAK)]


def made_up_sweep(folder: Path, waves: int = 28) -> Run:
    """A sweep of 500 jobs that log a loss, 16 at a time on one device, of which `waves` have ended."""
    store, random = Store(folder), Random(0)
    try_lock(folder / LOCK)
    device = DeviceInfo("cuda:0", "GPU-0", "made-up GPU")
    number = store.add_run(0.0, "tensorshare", [device], None, None)
    jobs = ts.sweep("python train.py", {"seed": range(100), "lr": [1, 0.1, 0.01, 0.001, 0.0001]}, steps=1000)
    key = jobs[0].profile_key
    store.measurements.add_profile(Profile(key, device.kind, 100, 0.05, 0.001, 0.06, None, 300.0, 1, 4.0))
    for size, slowdown in ((4, 1.01), (8, 1.04), (16, 1.24)):
        store.measurements.set_group_run(GroupRun(device.kind, key, (key,) * (size - 1), slowdown, 60.0))
    with store.transaction():
        for at, job in enumerate(jobs):
            row, wave = store.add_job(number, job, 0.0, None, ()), at // 16
            if wave > waves:
                continue
            state, steps = ("done", 1000) if wave < waves else ("running", 500)
            start_s, history = 62.0 * wave + 3 * (at % 16), History()
            for share in (second / 60 for second in range(1, 61)):
                slowdown, run_s = 1.2 + 0.05 * random.random(), 0.062 * steps * share
                progress = (
                    slowdown,
                    (jobs[at ^ 1].name,),
                    steps,
                    start_s,
                    run_s,
                    int(3 * share) / 2,
                    "",
                    start_s,
                    slowdown,
                )
                history.add(status := Status(state, device.address, None, *progress, 0.05 * (1000 - steps)))
            store.set_status(row, status)
            store.set_history(row, history)
            (products := JobFolder.of(folder, row).path).mkdir(parents=True)
            losses = ({"loss": 0.1 * random.random() + 100 / (100 + n * (1 + at % 5))} for n in range(steps))
            (products / "metrics.jsonl").write_text("".join(f"{json.dumps([None, v])}\n" for v in losses))
    return Run(store, number)


def sweep(folder: Path) -> list[bool]:
    """Time refreshes while the running jobs' figures change, as they do between any two."""
    run, took_s = made_up_sweep(folder), []
    store = Store(folder)
    print("Run panel, a running sweep of 500 jobs.")
    with _by_hand():
        panel = ts.widgets.RunPanel(run)
        for _ in range(12):
            for job in (store.job_with_id(each.id) for each in store.running()):
                store.set_status(job.id, replace(job.status, run_s=(job.status.run_s or 0) + 1))
                with (JobFolder.of(folder, job.id).path / "metrics.jsonl").open("a") as file:
                    file.write('[null, {"loss": 0.1}]\n' * 20)
            began = time.process_time()
            panel._refresh()
            took_s.append(time.process_time() - began)
    print(f"     the first refresh, which reads every job's metrics: {took_s[0]:.1f} s")
    return [check("a later one, median CPU time", 1000 * statistics.median(took_s[1:]), " ms", at_most=200)]


def devices_day(folder: Path) -> list[bool]:
    lab, random = ts.Lab(folder, "cpu:0"), Random(0)
    reading = pd.concat([lab.usage(0.01).to_frame()] * DEVICES, ignore_index=True)
    reading["device"] = [f"cuda:{n}" for n in range(DEVICES)]

    def feed(hour: int) -> None:
        for second in range(3600 * hour, 3600 * (hour + 1)):
            reading["at"] = float(second)
            reading["busy_share"] = 0.99 if second == PEAK_AT_S else random.random() / 2
            panel._keep(reading.copy())

    print("Devices panel.")
    with _by_hand(), mock.patch.object(lab, "usage", return_value=mock.Mock(to_frame=reading.copy)):
        panel = ts.widgets.DevicesPanel(lab)
        panel._span.index = 1
        met = _day(panel, feed)
    return [*met, check("the highest utilisation drawn", _highest(panel, "utilisation"), "", at_least=0.99)]


@contextmanager
def _by_hand() -> Iterator[None]:
    """The benchmark calls each refresh, in place of the panel's thread."""
    with mock.patch.object(Panel, "_request"):
        yield


def _day(panel: Any, feed: Callable[[int], None]) -> list[bool]:
    sent, sizes, held, took_s = list[int](), [], [], []
    panel._charts.draw(message(""))  # Vega itself, sent once
    with mock.patch.object(
        ipywidgets.Widget, "_send", lambda _, msg, buffers=None: sent.append(len(json.dumps(msg)))
    ):
        for hour in range(HOURS):
            feed(hour)
            sent.clear()
            took_s.append(_seconds(panel._refresh))
            sizes.append(sum(sent))
            held.append(_held_by(panel))
    half = HOURS // 2
    print(f"     the slowest update took {max(took_s):.2f} s")
    return [
        check("the largest update", max(sizes) / 1e6, " MB", at_most=1),
        check(
            "updates, second half of the day over first",
            max(sizes[half:]) / max(sizes[:half]),
            "x",
            at_most=1.1,
        ),
        check("memory that it holds, likewise", max(held[half:]) / max(held[:half]), "x", at_most=1.1),
    ]


def _held_by(panel: Panel) -> int:
    """The bytes of all that can be reached from the panel, short of classes, modules and functions."""
    seen, stack, total = set[int](), list[object]([panel]), 0
    while stack:
        if id(item := stack.pop()) not in seen and not callable(item) and not isinstance(item, type(sys)):
            seen.add(id(item))
            total += sys.getsizeof(item)
            stack += [] if isinstance(item, pd.DataFrame) else gc.get_referents(item)
    return total


def _highest(panel: Any, figure: str) -> float:
    tables = [rows for spec in panel._charts.view.specs for rows in json.loads(spec)["datasets"].values()]
    return max(row[figure] or 0.0 for rows in tables for row in rows if figure in row)


def main() -> int:
    parts = {
        "results": results,
        "heatmap": heatmap,
        "dashboard": dashboard,
        "long-jobs": lambda folder: run_day(folder, HOURS * 3600),
        "short-jobs": lambda folder: run_day(folder, 900),
        "sweep": sweep,
        "devices": devices_day,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only, met = parser.parse_args().only, []
    for name in [only] if only else parts:
        with tempfile.TemporaryDirectory(prefix="tensorshare-panels-") as folder:
            met += parts[name](Path(folder))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
