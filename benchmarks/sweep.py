"""Batches with nothing declared, each in a fresh lab on one CPU core, beside `xargs -P` at its best width.

It takes about an hour on a quiet machine, and exits non-zero if a target is missed. Slowdowns are judged
from what the jobs log for themselves, as wall / (CPU time + input wait).
"""

import argparse
import json
import math
import os
import random
import statistics
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path

import psutil
from sweep_functions import functions
from sweep_runs import Batch, in_fresh_lab, overhead, xargs
from targets import check

import tensorshare as ts

JOB = [sys.executable, str(Path(__file__).with_name("sweep_job.py"))]
LIMIT, NOISE, WAVES = 1.3, 1.03, 6
MOST_STOLEN = 0.03

Jobs = Callable[[int], list[ts.Job]]  # This makes a sweep of so many jobs.


class Results:
    """Keeps each batch's result in a folder, so that the benchmark can be run in several sittings."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def get(self, name: str, run: Callable[[], Batch]) -> Batch:
        if not (file := self.folder / f"{name}.json").exists():
            file.write_text(json.dumps(asdict(undisturbed(run))))
        batch = Batch(**json.loads(file.read_text()))
        print(
            f"  {name}: {len(batch.accounts)} jobs in {batch.seconds:.0f} s, worst {batch.worst:.3f}",
            flush=True,
        )
        return batch

    def ours(self, name: str, jobs: Sequence[ts.Job]) -> Batch:
        batch = self.get(f"{name}, tensorshare", lambda: in_fresh_lab(jobs, self.folder))
        off = max(abs(told / true - 1) for told, true in zip(batch.reported, batch.slowdowns, strict=True))
        print(f"    Mean slowdown {statistics.fmean(batch.slowdowns):.3f}, reported to within {off:.1%}.")
        print(f"    The core spent {batch.foreign_share:.1%} of the time on start-ups and other programs.")
        print(*(f"    {note}" for note in batch.notes[:3]), sep="\n", flush=True)
        return batch

    def xargs(self, name: str, jobs: Sequence[ts.Job], width: int, limit: float = LIMIT) -> Batch:
        return self.get(f"{name}, {len(jobs)} under xargs -P {width}", lambda: xargs(jobs, width, limit))

    def best_xargs(self, name: str, jobs: Jobs, guess: int, count: int = 0) -> tuple[int, Batch]:
        """Return the largest width that breaks no limit, and its batch of `count` jobs or of six waves."""
        width = guess
        while self.xargs(name, jobs(width + 1), width + 1).worst <= LIMIT:  # One wave is enough to fail.
            width += 1
        while (batch := self.xargs(name, jobs(count or WAVES * width), width)).worst > LIMIT and width > 1:
            width -= 1
        return width, batch


def undisturbed(run: Callable[[], Batch]) -> Batch:
    """Run a batch, and again if a hypervisor took the core away, since that would be judged as slowdown."""
    core = min(os.sched_getaffinity(0))
    for _ in range(3):
        before, batch = psutil.cpu_times(percpu=True)[core].steal, run()
        stolen = (psutil.cpu_times(percpu=True)[core].steal - before) / batch.seconds
        if stolen <= MOST_STOLEN:
            return batch
        print(f"  The hypervisor took {stolen:.0%} of the core, so that batch does not count.", flush=True)
    raise SystemExit("This machine is not quiet enough.")


def light_jobs(busy: float, count: int, seconds: float = 20, limit: float = LIMIT) -> list[ts.Job]:
    return ts.sweep([*JOB, "--busy", busy, "--seconds", seconds], {"seed": range(count)}, max_slowdown=limit)


def within_limits(batch: Batch) -> bool:
    return check("  our worst slowdown", batch.worst, "x", at_most=LIMIT * NOISE)


def sweep(results: Results, busy: float, target_pct: float) -> list[bool]:
    name, jobs = f"{busy:.0%} busy", partial(light_jobs, busy)
    width, theirs = results.best_xargs(name, jobs, max(1, int(1.2 / busy)))
    ours = results.ours(name, jobs(WAVES * width))
    share = 100 * theirs.seconds / ours.seconds
    return [check(f"{name}, of xargs -P {width}", share, "%", at_least=target_pct), within_limits(ours)]


def no_limit(results: Results) -> list[bool]:
    """The core is the bottleneck from nine jobs on, so the best width is one that leaves no ragged end."""
    jobs = light_jobs(0.12, 60, limit=math.inf)
    best_s = min(results.xargs("no limit", jobs, width, math.inf).seconds for width in (15, 60))
    share = 100 * best_s / results.ours("no limit", jobs).seconds
    return [check("12% busy with no limit, of the best width", share, "%", at_least=80)]


def mixed(results: Results) -> list[bool]:
    draw = random.Random(0)
    shares = [draw.uniform(0.1, 0.3) for _ in range(12)] + [draw.uniform(0.6, 0.9) for _ in range(4)]
    draw.shuffle(shares)
    jobs = [ts.Job([*JOB, "--busy", f"{busy:.3f}", "--seconds", 60], f"{busy:.1%}") for busy in shares]
    ours = results.ours("mixed", jobs)
    # The jobs' CPU time and waits are set, so they add up to the time in turn. That leaves start-ups out.
    best_s = in_turn_s = sum(each["cpu_s"] + each["input_wait_s"] for each in ours.accounts)
    width = 2
    while (theirs := results.xargs("mixed", jobs, width)).worst <= LIMIT:
        best_s, width = min(best_s, theirs.seconds), width + 1
    return [
        check("16 different commands, sooner than in turn", in_turn_s / ours.seconds, "x", at_least=1.6),
        check(f"  sooner than xargs -P {width - 1}", best_s / ours.seconds, "x", at_least=1),
        within_limits(ours),
    ]


def torch(results: Results) -> list[bool]:
    def jobs(count: int, steps: int, wait_s: float) -> list[ts.Job]:
        command = [sys.executable, "-m", "tensorshare.workloads", "cnn", "--steps", steps]
        return ts.sweep([*command, "--input-wait", f"{wait_s:.5f}"], {"seed": range(count)})

    [alone] = results.xargs("torch, to set its wait", jobs(1, 200, 0.03), 1, math.inf).accounts
    busy_s = alone["cpu_s"] / 200
    minute = partial(jobs, steps=round(60 / (4 * busy_s)), wait_s=3 * busy_s)
    width, theirs = results.best_xargs("torch", minute, 4, count=12)
    ours = results.ours("torch", minute(12))
    share = 100 * theirs.seconds / ours.seconds
    return [check(f"torch scripts, of xargs -P {width}", share, "%", at_least=75), within_limits(ours)]


def supervisor(results: Results) -> list[bool]:
    share, each_mb = overhead(light_jobs(0.02, 16, seconds=90), 30)
    return [
        check("supervisor and keepers with 16 jobs, CPU", 100 * share, "% of a core", at_most=5),
        check("  resident memory for each further job", each_mb, " MB", at_most=15),
    ]


CASES = {
    "12": partial(sweep, busy=0.12, target_pct=80),
    "25": partial(sweep, busy=0.25, target_pct=80),
    "40": partial(sweep, busy=0.4, target_pct=90),
    "90": partial(sweep, busy=0.9, target_pct=95),
    "no-limit": no_limit,
    "mixed": mixed,
    "torch": torch,
    "supervisor": supervisor,
    "functions": lambda _: functions(),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--keep", type=Path, help="a folder in which to keep results, and to resume from")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (folder := args.keep or Path(scratch)).mkdir(exist_ok=True)
        print("Measured on", repr(ts.Lab(Path(scratch, "lab"), ["cpu:0"])).splitlines()[-1].strip())
        checks = [met for case in args.only for met in CASES[case](Results(folder))]
    return 0 if all(checks) else 1


if __name__ == "__main__":
    sys.exit(main())
