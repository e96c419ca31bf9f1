"""A service and a trainer on one device, under four controls and two loads. Takes about 11 minutes.

Latency and training are judged from what the two log for themselves, never from the scheduler's accounts.
Run it on a quiet machine. It exits non-zero if a target is missed.

The core's speed drifts, so the latency alone is that of the same run's queue, replayed with each request's
own CPU time. The trainer's work is the lower of two counts: its steps, and its CPU time. The bursts are four
minutes of Azure's LLM trace, squeezed into the run.
"""

import argparse
import json
import math
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
from targets import check

import tensorshare as ts
from tensorshare.api.run import Run
from tensorshare.workloads import GPU_SIZE, load

BUSY, HEADROOM, WINDOW_S, SPLIT, TRAINER_LIMIT = 0.3, 1.5, 4.0, 0.5, 3.0
STATISTICS = {"mean": None, "p95": 95}
TARGETS_PCT, KEPT_PCT = {"mean": 99, "p95": 95}, 70
# Each control's policy, and the steady load before the judged stretch. In that time the service is watched
# alone, the trainer starts up, and the paper's law sweeps its plant.
CONTROLS = {
    "no control": ("blind", 8.0),
    "fixed split": ("tensorshare", 16.0),
    "GPUColo": ("gpucolo", 28.0),
    "ours": ("tensorshare", 12.0),
}


@dataclass
class Outcome:
    """Times count from the start of the judged stretch."""

    requests: pd.DataFrame
    steps: np.ndarray  # rows of time, steps and CPU seconds
    core: np.ndarray  # rows of time, and the seconds for which the core has been busy


class Bench:
    def __init__(self, folder: str, size: int | None) -> None:
        self.lab = ts.Lab(folder, ts.Lab(folder).devices[:1])
        self.on_gpu = self.lab.devices[0].startswith("cuda")
        self._size = size or (GPU_SIZE if self.on_gpu else 1)
        script = Path(__file__).with_name("colocation_trainer.py")
        self._trainer = ts.Job([sys.executable, script, self._size], "trainer", TRAINER_LIMIT)
        print(self.lab.profile(self._trainer, seconds=2, progress=False), end="\n\n")

    def solo_step_s(self) -> float:
        run = self.lab.run(self._trainer)
        try:
            while len(steps := _steps(run)) < 2 or steps[-1, 0] < steps[0, 0] + 5:
                if run.finished:
                    sys.exit(str(run))
                time.sleep(0.5)
        finally:
            run.cancel()
        seconds, count, _ = steps[-1] - steps[len(steps) // 5]
        return float(seconds / count)

    def serve(
        self, arrivals_s: np.ndarray, objective: ts.Objective, policy: str | None = None, lead_s: float = 0.0
    ) -> Outcome:
        """Beside the trainer, unless there is no `policy`."""
        np.savetxt(path := self.lab.path / "arrivals.csv", arrivals_s + lead_s)
        service = ts.workloads.service(objective, path, size=self._size)
        # A fixed split is a baseline: it is let in whatever that does to the trainer.
        trainer = replace(self._trainer, max_slowdown=math.inf) if objective.split else self._trainer
        run, core = self.lab.run([service, trainer], policy) if policy else self.lab.run(service), []
        try:
            due_at = time.monotonic() + arrivals_s[-1] + lead_s
            while time.monotonic() < due_at or run.to_frame().state[0] in ("queued", "running"):
                time.sleep(0.5)
                core.append((time.monotonic(), _core_busy_s()))
        finally:
            run.cancel()
        if run.to_frame().state[0] != "done":
            sys.exit(str(run))
        logged = json.loads(run.logs("service").splitlines()[-1])
        requests = pd.DataFrame(logged["requests"], columns=logged["columns"])
        requests["arrival_s"] -= lead_s
        steps = _steps(run) if policy else np.empty((0, 3))
        origin = logged["began"] + lead_s
        return Outcome(requests, steps - [origin, 0, 0], np.array(core) - [origin, 0])


def _core_busy_s() -> float:
    times = psutil.cpu_times(percpu=True)[min(psutil.Process().cpu_affinity())]
    return sum(getattr(times, name) for name in ("user", "nice", "system", "irq", "softirq", "steal"))


def _gain(rows: np.ndarray, column: int, seconds: float) -> float:
    """Of a running total, over the judged stretch."""
    return float(np.diff(np.interp([0, seconds], rows[:, 0], rows[:, column]))[0]) if len(rows) else 0.0


def _steps(run: Run) -> np.ndarray:
    rows = [line.split() for line in run.logs("trainer").splitlines()[:-1]]
    return np.array([row for row in rows if len(row) == 3 and row[1].isdecimal()], float).reshape(-1, 3)


def figure(percentile: int | None) -> Callable[[pd.Series], float]:
    return lambda seconds: float(seconds.mean() if percentile is None else np.percentile(seconds, percentile))


def by_window(requests: pd.DataFrame, percentile: int | None) -> pd.Series:
    """By each request's arrival. A window in which none came is left out."""
    return requests.latency_s.groupby(requests.arrival_s // WINDOW_S).agg(figure(percentile))


def replayed_alone(requests: pd.DataFrame) -> pd.DataFrame:
    """The same queue, had each request taken only its own CPU time: alone, at the core's speed just then."""
    free_at, latencies_s = -math.inf, []
    for arrival_s, cpu_s in zip(requests.arrival_s, requests.cpu_s, strict=True):
        free_at = max(free_at, arrival_s) + cpu_s
        latencies_s.append(free_at - arrival_s)
    return requests.assign(latency_s=latencies_s)


def met(beside: pd.DataFrame, alone: pd.DataFrame, objective: ts.Objective) -> tuple[int, int]:
    """Of the windows in which the service alone meets the objective: how many it meets here, of how many."""
    ours, possible = (by_window(r, objective.percentile) <= objective.latency_s for r in (beside, alone))
    return int((ours & possible).sum()), int(possible.sum())


def bursty(count: int, seconds: float, from_s: float) -> np.ndarray:
    """The next `count` requests of the Azure trace, squeezed into `seconds`."""
    trace = ts.datasets.azure_requests().arrival_s.to_numpy()
    stretch = trace[trace >= from_s][: count + 1]
    if len(stretch) <= count:
        sys.exit(f"The trace has under {count:,} requests after {from_s:g} s. Lower --windows or --from-s.")
    print(f"The Azure trace from {stretch[0]:,.0f} s to {stretch[-1]:,.0f} s")
    return (stretch[:-1] - stretch[0]) * seconds / (stretch[-1] - stretch[0])


def compare(
    bench: Bench, name: str, arrivals_s: np.ndarray, seconds: float, args: argparse.Namespace
) -> list[dict]:
    solo = bench.serve(arrivals_s, ts.Objective(3600)).requests
    limits_s = {key: HEADROOM * figure(p)(solo.latency_s) for key, p in STATISTICS.items()}
    print(
        f"{name}: {len(solo):,} requests in {seconds:g} s; alone {solo.service_s.sum() / seconds:.0%} busy;",
        "objectives",
        ", ".join(f"{key} {1000 * limit_s:.1f} ms" for key, limit_s in limits_s.items()),
        flush=True,
    )
    rows = []
    for control in args.only or CONTROLS:
        policy, lead_s = CONTROLS[control]
        lead_in = np.fromiter(load.steady(len(arrivals_s) / seconds, lead_s, args.seed + 1), float) - lead_s
        outcome = None
        for key, percentile in STATISTICS.items():
            split = SPLIT if control == "fixed split" else None
            objective = ts.Objective(limits_s[key], percentile, window_s=WINDOW_S, split=split)
            if outcome is None or control == "ours":  # the others ignore the objective, or know only a mean
                outcome = bench.serve(np.concatenate([lead_in, arrivals_s]), objective, policy, lead_s)
            row = {"load": name, "control": control, "objective": key}
            rows.append(row | judge(outcome, solo, objective, seconds, bench.on_gpu))
    return rows


def judge(
    outcome: Outcome, solo: pd.DataFrame, objective: ts.Objective, seconds: float, on_gpu: bool
) -> dict:
    judged = outcome.requests.arrival_s >= 0
    requests, lead_in = outcome.requests[judged], outcome.requests[~judged]
    alone = solo if on_gpu else replayed_alone(requests)
    steps, cpu_s = (_gain(outcome.steps, column, seconds) for column in (1, 2))
    in_time = requests.arrival_s + requests.latency_s <= seconds
    others_s = _gain(outcome.core, 1, seconds) - cpu_s - requests.cpu_s[in_time].sum()
    early = by_window(lead_in, objective.percentile) <= objective.latency_s
    return {
        "ms": 1000 * figure(objective.percentile)(requests.latency_s),
        "met": met(requests, alone, objective),
        "by solo run": met(requests, solo, objective),
        "lead-in": (int(early.sum()), len(early)),
        "request ms": 1000 * (requests.service_s if on_gpu else requests.cpu_s).mean(),
        "others %": math.nan if on_gpu else max(0.0, 100 * others_s / seconds),
        "steps": steps,
        "cpu_s": math.nan if on_gpu else cpu_s,
        "idle_s": seconds - (solo.service_s if on_gpu else requests.cpu_s[in_time]).sum(),
    }


def live(args: argparse.Namespace, folder: str) -> bool:
    bench, seconds = Bench(folder, args.size), args.windows * WINDOW_S
    service_s = bench.serve(np.arange(0, 4, 0.04), ts.Objective(3600)).requests.service_s.mean()
    per_s, step_s = BUSY / service_s, [bench.solo_step_s()]
    print(f"A request takes {1000 * service_s:.1f} ms alone, so {per_s:.0f} come each second.")
    loads = {
        "steady": np.fromiter(load.steady(per_s, seconds, args.seed), float),
        "bursty": bursty(round(per_s * seconds), seconds, args.from_s),
    }
    rows = [
        row for name, arrivals_s in loads.items() for row in compare(bench, name, arrivals_s, seconds, args)
    ]
    step_s.append(bench.solo_step_s())
    table = pd.DataFrame(rows)
    table["kept, steps"] = 100 * table.pop("steps") * np.mean(step_s) / table.idle_s
    table["kept, CPU"] = 100 * table.pop("cpu_s") / table.pop("idle_s")
    print(
        f"\nMeasured on {bench.lab.measurements().device}. A step alone took "
        f"{1000 * step_s[0]:.1f} ms before, and {1000 * step_s[1]:.1f} ms after.",
        "met: windows met, of those that the service alone meets. Alone is "
        + ("a solo run." if bench.on_gpu else "the same run's queue, replayed with each request's CPU time."),
        "lead-in: windows met before the judged stretch, while the trainer starts up.",
        "request ms: one request's own time, which shows drift. others: the rest of the load on the core.",
        "kept: the trainer's work as a percentage of the time that the service leaves idle.\n",
        sep="\n",
    )
    counts = dict.fromkeys(("met", "by solo run", "lead-in"), lambda count: "{} of {}".format(*count))
    print(table.to_string(index=False, formatters=counts, float_format="{:.1f}".format), end="\n\n")
    checks = []
    for row in table[table.control == "ours"].to_dict("records"):
        label, (good, possible) = f"{row['load']}, {row['objective']}", row["met"]
        kept = np.nanmin([row["kept, steps"], row["kept, CPU"]])
        checks += [
            check(
                f"{label}, windows met",
                100 * good / max(1, possible),
                "%",
                at_least=TARGETS_PCT[row["objective"]],
            ),
            check(f"{label}, idle time kept for training", kept, "%", at_least=KEPT_PCT),
        ]
    return all(checks)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--windows", type=int, default=8, help="judged in each run")
    parser.add_argument("--only", action="append", choices=CONTROLS, help="this control, and no simulation")
    parser.add_argument("--seed", type=int, default=0, help="of the steady arrivals")
    parser.add_argument("--from-s", type=float, default=1200.0, help="where in the Azure trace to begin")
    parser.add_argument("--size", type=int, help=f"of the models; default: {GPU_SIZE} on a GPU, else 1")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        missed = not live(args, folder)
    if args.only:
        return int(missed)
    import colocation_simulated

    print()
    return max(int(missed), colocation_simulated.main() or 0)


if __name__ == "__main__":
    sys.exit(main())
