"""Batches with nothing declared, each in a fresh lab on one CPU core, beside `xargs -P` at its best width.

It takes about 50 minutes on a quiet machine, and exits non-zero if a target is missed. Slowdowns are judged
from what the jobs log for themselves, as wall / (CPU time + input wait).

Time put back is left out only as far as a job's own log shows such gaps within its first 10 s of work. A
slowdown may pass the limit by 3%, for noise.
"""

import argparse
import json
import math
import os
import random
import statistics
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from unittest import mock

import psutil
from sweep_functions import functions
from sweep_runs import Batch, in_fresh_lab, on_a_core, overhead, xargs
from targets import check

import tensorshare as ts
from tensorshare.api.run import Run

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
        return Batch(**json.loads(file.read_text()))

    def shown(self, name: str, run: Callable[[], Batch]) -> Batch:
        batch = self.get(name, run)
        print(
            f"  {name}: {len(batch.accounts)} jobs in {batch.seconds:.0f} s, worst {batch.worst:.3f}",
            flush=True,
        )
        return batch

    def ours(
        self, name: str, jobs: Sequence[ts.Job], start: Callable[[str, Sequence[ts.Job]], Run] = on_a_core
    ) -> Batch:
        batch = self.shown(f"{name}, tensorshare", lambda: in_fresh_lab(jobs, self.folder, start))
        mean, put_back = (
            statistics.fmean(batch.slowdowns),
            sum(each["put_back_s"] > 0 for each in batch.accounts),
        )
        print(
            f"    Mean slowdown {mean:.3f}, reported to within {batch.misreported:.1%}; {put_back} put back."
        )
        if start is on_a_core:
            print(f"    The core spent {batch.foreign_share:.1%} of the time on start-ups and the like.")
        print(*(f"    {note}" for note in batch.notes[:3]), sep="\n", flush=True)
        return batch

    def xargs(self, name: str, jobs: Sequence[ts.Job], width: int, limit: float = LIMIT) -> Batch:
        return self.shown(f"{name}, {len(jobs)} under xargs -P {width}", lambda: xargs(jobs, width, limit))

    def best_xargs(self, name: str, jobs: Jobs, guess: int) -> tuple[int, Batch]:
        """Return the largest width that breaks no limit, and its batch of six waves."""
        width = guess
        while self.xargs(name, jobs(width + 1), width + 1).worst <= LIMIT:  # One wave is enough to fail.
            width += 1
        while (batch := self.xargs(name, jobs(WAVES * width), width)).worst > LIMIT and width > 1:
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


def saving(results: Results) -> list[bool]:
    """The sweep of 25% busy jobs, as it is and with every job saving to one path."""
    command = [*JOB, "--busy", 0.25, "--seconds", 20, "--save", results.folder / "model.pt"]
    plain = results.ours("not saving", light_jobs(0.25, 3 * WAVES))
    ours = results.ours("saving", ts.sweep(command, {"seed": range(3 * WAVES)}, max_slowdown=LIMIT))
    lost = 100 * (ours.seconds / plain.seconds - 1)
    return [check("every job saves to model.pt, time lost", lost, "%", at_most=5), within_limits(ours)]


def no_limit(results: Results) -> list[bool]:
    """The core is the bottleneck from nine jobs on, so the best width is one that leaves no ragged end."""
    jobs = light_jobs(0.12, 60, limit=math.inf)
    best_s = min(results.xargs("no limit", jobs, width, math.inf).seconds for width in (15, 60))
    share = 100 * best_s / results.ours("no limit", jobs).seconds
    return [check("12% busy with no limit, of the best width", share, "%", at_least=88)]


def mixed(results: Results) -> list[bool]:
    draw = random.Random(0)
    shares = [draw.uniform(0.1, 0.3) for _ in range(12)] + [draw.uniform(0.6, 0.9) for _ in range(4)]
    draw.shuffle(shares)
    jobs = [ts.Job([*JOB, "--busy", f"{busy:.3f}", "--seconds", 60], f"{busy:.1%}") for busy in shares]
    ours = results.ours("mixed", jobs)
    best_s = in_turn_s = ours.in_turn_s
    width = 2
    while (theirs := results.xargs("mixed", jobs, width)).worst <= LIMIT:
        best_s, width = min(best_s, theirs.seconds), width + 1
    return [
        check("16 different commands, sooner than in turn", in_turn_s / ours.seconds, "x", at_least=2),
        check(f"  sooner than xargs -P {width - 1}", best_s / ours.seconds, "x", at_least=1),
        within_limits(ours),
    ]


def resting(results: Results) -> list[bool]:
    """Each job takes steps for 4 s and then none for 4 s, for a minute in all."""
    jobs = ts.sweep([*JOB, "--busy", 0.1, "--seconds", 32, "--rest", 4], {"seed": range(6)})
    ours = results.ours("resting", jobs)
    return [
        check("six jobs that rest, sooner than in turn", ours.in_turn_s / ours.seconds, "x", at_least=4),
        check("  reported slowdowns are off by", 100 * ours.misreported, "%", at_most=8),
        within_limits(ours),
    ]


def uneven(results: Results) -> list[bool]:
    """Only its seed makes every fourth job five times as busy, so nothing tells the lab in advance."""
    jobs = ts.sweep([*JOB, "--busy", 0.12, "--seconds", 20, "--heavy-every", 4], {"seed": range(24)})
    ours = results.ours("uneven", jobs)
    print(f"    It ends {ours.in_turn_s / ours.seconds:.2f}x sooner than in turn.")
    return [within_limits(ours)]


def host_bound(results: Results) -> list[bool]:
    """Six jobs that want 2.7 cores, on two stand-in GPUs that they leave idle. It needs two cores.

    The default policy keeps the jobs to the cores that there are, so they are also run all at once, blindly.
    """
    jobs = ts.sweep([*JOB, "--busy", 0.45, "--seconds", 40], {"seed": range(6)}, env={"FAKE_GPU_MIB": "1000"})
    cards = results.folder / "cards.json"
    cards.write_text(json.dumps([{"uuid": f"GPU-{n}", "bus": n, "busy_pct": 5} for n in range(2)]))
    fakes, checks = str(Path(__file__).parents[1] / "tests" / "fakes"), []

    def all_at_once(folder: str, jobs: Sequence[ts.Job]) -> Run:
        (lab := ts.Lab(folder, max_jobs_per_device=3)).profile(jobs, progress=False)
        return lab.run(jobs, "blind")

    with (
        mock.patch.dict(os.environ, FAKE_NVML=str(cards)),
        mock.patch.object(sys, "path", [fakes, *sys.path]),
    ):
        ours = results.ours("host-bound", jobs, lambda folder, jobs: ts.Lab(folder).run(jobs))
        for label, batch in (
            ("", ours),
            (" and blind", results.ours("host-bound and blind", jobs, all_at_once)),
        ):
            checks.append(
                check(f"host-bound{label}, reports are off by", 100 * batch.misreported, "%", at_most=10)
            )
    return [*checks, within_limits(ours)]


def supervisor(results: Results) -> list[bool]:
    share, each_mb = overhead(light_jobs(0.02, 16, seconds=90), 30)
    return [
        check("supervisor and keepers with 16 jobs, CPU", 100 * share, "% of a core", at_most=5),
        check("  resident memory for each further job", each_mb, " MB", at_most=15),
    ]


CASES = {
    "12": partial(sweep, busy=0.12, target_pct=88),
    "25": partial(sweep, busy=0.25, target_pct=93.6),
    "40": partial(sweep, busy=0.4, target_pct=90.3),
    "90": partial(sweep, busy=0.9, target_pct=96.1),
    "saving": saving,
    "no-limit": no_limit,
    "mixed": mixed,
    "resting": resting,
    "uneven": uneven,
    "host-bound": host_bound,
    "supervisor": supervisor,
    "functions": lambda _: functions(),
}


def main(cases: Mapping[str, Callable[[Results], list[bool]]], description: str) -> int:
    """Run the cases that the command line asks for, and return the exit code."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--only", nargs="+", choices=cases, default=list(cases))
    parser.add_argument("--keep", type=Path, help="a folder in which to keep results, and to resume from")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (folder := args.keep or Path(scratch)).mkdir(exist_ok=True)
        print("Measured on", repr(ts.Lab(Path(scratch, "lab"), ["cpu:0"])).splitlines()[-1].strip())
        checks = [met for case in args.only for met in cases[case](Results(folder))]
    return 0 if all(checks) else 1


if __name__ == "__main__":
    sys.exit(main(CASES, __doc__))
