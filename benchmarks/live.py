"""Six real jobs on one device under "dedicated", "tensorshare" and "blind". Takes about 13 minutes.

Slowdowns are judged from what the jobs log for themselves, never from the scheduler's accounts.
Run it on a quiet machine. It exits non-zero if a target is missed.

The machine's speed can drift by 30% between batches, so the CPU time of all steps is printed too. The
simulation replays the pairs as measured afterwards, and leaves out the time that a process takes to exit. The
bundled table holds these models, so this is no test of the predictor.
"""

import argparse
import json
import math
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import pandas
import psutil
from judging import accounts_of
from targets import UNFINISHED, check

import tensorshare as ts
from tensorshare.workloads import GPU_SIZE

HERE = Path(__file__).parent
LIMIT, NOISE, JOB_S = 1.3, 1.03, 30.0
# Each model, and the share of its time alone that it spends waiting for input.
BATCH = {"transformer": 0.0, "resnet": 0.0, "lstm": 0.5, "cnn": 0.5, "gan": 0.8, "vae": 0.8}
POLICIES = ("dedicated", "tensorshare", "blind")


@dataclass
class Outcome:
    batch_s: float
    logged: dict[str, dict[str, Any]]  # each job's own account
    reported: dict[str, float]  # tensorshare's slowdowns, shown and never judged
    foreign_share: float | None
    supervisor_share: float
    supervisor_mb: float


class Stages:
    """Keeps each stage's result in the lab's folder, so that a benchmark can be run in several sittings."""

    def __init__(self, lab: ts.Lab, budget_s: float) -> None:
        self._file, self._deadline = lab.path / "benchmark.json", time.monotonic() + budget_s
        self._results = json.loads(self._file.read_text()) if self._file.exists() else {}

    def get(self, name: str, takes_s: float, compute: Callable[[], Any]) -> Any:
        if name not in self._results:
            if time.monotonic() + takes_s > self._deadline:
                print(f"No time left for {name!r} (about {takes_s:.0f} s). Run again with the same --lab.")
                sys.exit(UNFINISHED)
            self._results[name] = compute()
            self._file.write_text(json.dumps(self._results, indent=1))
        return self._results[name]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--lab", type=Path, help="a folder in which to keep logs and results, and to resume from"
    )
    parser.add_argument(
        "--budget-s", type=float, default=math.inf, help="start no stage that would end later"
    )
    parser.add_argument("--job-s", type=float, default=JOB_S, help="each job's length alone")
    parser.add_argument("--size", type=int, help=f"of the models; default: {GPU_SIZE} on a GPU, else 1")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        lab = ts.Lab(args.lab or scratch, ts.Lab(scratch).devices[:1])
        return measure(lab, Stages(lab, args.budget_s), args.job_s, args.size)


def measure(lab: ts.Lab, stages: Stages, job_s: float, size: int | None) -> int:
    on_gpu = lab.devices[0].startswith("cuda")
    job_s, size = stages.get("settings", 0, lambda: (job_s, size or (GPU_SIZE if on_gpu else 1)))
    waits_s = stages.get("waits", 60, lambda: input_waits(lab, size))

    def batch(steps: dict[str, int]) -> list[ts.Job]:
        return [
            ts.workloads.job(m, steps=steps[m], size=size, input_wait_s=waits_s[m], max_slowdown=LIMIT)
            for m in BATCH
        ]

    endless = batch(dict.fromkeys(BATCH, 10**6))
    profile_all = timeit.Timer(lambda: lab.profile(endless, refresh=True))
    profiling_s = stages.get("profiling", 90, lambda: profile_all.timeit(1))
    profiles = lab.profile(endless)
    print(profiles, end="\n\n", flush=True)
    frame = profiles.to_frame()
    jobs = batch({row.name: round(job_s / row.step_s) for row in frame.itertuples()})

    def outcome(policy: str, again: str = "") -> Outcome:
        longest_s = 1.1 * (job_s + frame.startup_s).sum()
        return Outcome(**stages.get(policy + again, longest_s, lambda: asdict(run_batch(lab, jobs, policy))))

    predictions = lab.predict(jobs)  # as the first run will have them, unless this is a later sitting

    # Ours runs before "blind", so it has no measured pair to go by.
    outcomes = {policy: outcome(policy) for policy in POLICIES}
    solo = [outcomes["dedicated"], outcome("dedicated", " again")] if on_gpu else []
    judged = {policy: judge(outcomes[policy], solo) for policy in outcomes}
    show(
        outcomes,
        judged,
        "wall / mean of solo runs before and after" if on_gpu else "wall / (CPU + input wait)",
    )

    ours, dedicated_s = outcomes["tensorshare"], outcomes["dedicated"].batch_s
    sooner = dedicated_s / (ours.batch_s + profiling_s)
    print(f"\nSooner than dedicated with {profiling_s:.0f} s of profiling included: {sooner:.2f}x\n")
    replayed_s = stages.get(
        "replay", 150, lambda: replay(lab, endless, jobs, frame.startup_s.mean(), predictions)
    )
    print(
        "Batch time simulated from this lab's pair table:",
        *(f"{p} {s:.0f} s;" for p, s in replayed_s.items()),
        "\n",
    )
    hook_s = stages.get("hook", 40, lambda: hook_cost_s(lab))
    checks = [
        check("worst slowdown", max(judged["tensorshare"].values()), "x", at_most=LIMIT * NOISE),
        check("sooner than dedicated", dedicated_s / ours.batch_s, "x", at_least=1.25),
        *(
            check(
                f"simulated batch time is off, {p}", 100 * abs(s / outcomes[p].batch_s - 1), "%", at_most=10
            )
            for p, s in replayed_s.items()
        ),
        check("observing a 20 ms step", 100 * hook_s / 0.02, "%", at_most=0.5),
        check("supervisor and keepers, CPU", 100 * ours.supervisor_share, "% of a core", at_most=3),
        check("supervisor and keepers, memory", ours.supervisor_mb, " MB", at_most=100),
        check("import tensorshare", 1000 * import_s(), " ms", at_most=50),
    ]
    return 0 if all(checks) else 1


def input_waits(lab: ts.Lab, size: int) -> dict[str, float]:
    """The wait that gives each model its share of waiting on this device."""
    trial_s = 0.03  # a step is slower after a wait, so time it after one
    trials = [ts.workloads.job(m, steps=10**6, size=size, input_wait_s=trial_s) for m in BATCH if BATCH[m]]
    step_s = lab.profile(trials, seconds=3).to_frame().set_index("name").step_s
    return {m: share and round((step_s[m] - trial_s) * share / (1 - share), 5) for m, share in BATCH.items()}


def replay(
    lab: ts.Lab, endless: Sequence[ts.Job], jobs: Sequence[ts.Job], startup_s: float, predictions: Any
) -> dict[str, float]:
    """Each policy's batch time in the simulator, whose devices replay every pair as measured here."""
    lab.measure_pairs(endless)
    table = lab.measurements()
    keys = {job.profile_key: job.name for job in jobs}  # the trials that set the waits had these names too
    names = {row.job: keys[row.workload] for row in table.solo if row.workload in keys}
    solo, pairs = table.solo_frame(), table.to_frame()
    solo, pairs = solo[solo.job.isin(names)], pairs[pairs.job.isin(names) & pairs.partner.isin(names)]
    table = ts.read_measurements(
        solo.replace({"job": names}), pairs.replace({"job": names, "partner": names})
    )
    trace = pandas.DataFrame({"job": job.name, "steps": job.steps, "arrival_s": 0} for job in jobs)
    flaws = ts.Imperfections(startup_s=startup_s)
    results = ts.compare(trace, table, predictions, 1, POLICIES, LIMIT, imperfect=flaws).to_frame()
    return dict(zip(results.policy, results.makespan_s, strict=True))


def last_line(log: str) -> Any:
    return json.loads(log.splitlines()[-1])


def hook_cost_s(lab: ts.Lab) -> float:
    run = lab.run(ts.Job([sys.executable, HERE / "live_hook_cost.py"], name="hook"), policy="dedicated")
    report = run.wait()
    if report.to_frame().state[0] != "done":
        sys.exit(str(report))
    return float(last_line(run.logs("hook"))["hook_s"])


def run_batch(lab: ts.Lab, jobs: Sequence[ts.Job], policy: str) -> Outcome:
    time.sleep(2)  # for the last supervisor to leave, so that this one's start-up is counted
    core = min(psutil.Process().cpu_affinity())
    before, began = psutil.cpu_times(percpu=True)[core], time.monotonic()
    run = lab.run(jobs, policy=policy)
    time.sleep(2)  # for the new one to write its process id
    supervisor = psutil.Process(int((lab.path / "supervisor.lock").read_text()))
    cpu_s: dict[psutil.Process, float] = {}
    jobs_cpu_s = peak_mb = 0.0
    try:
        while not run.finished:
            resident = 0
            for process in (supervisor, *supervisor.children()):
                try:
                    times, memory = process.cpu_times(), process.memory_info()
                except psutil.NoSuchProcess:
                    continue
                cpu_s[process], resident = times.user + times.system, resident + memory.rss
            peak_mb = max(peak_mb, resident / 1e6)
            time.sleep(0.25)
        jobs_cpu_s = sum(supervisor.cpu_times()[2:4]) - sum(s for p, s in cpu_s.items() if p != supervisor)
    finally:
        run.cancel()
    batch_s, after = time.monotonic() - began, psutil.cpu_times(percpu=True)[core]
    frame = run.to_frame()
    if (frame.state != "done").any():
        sys.exit(str(run))
    # What the core did for others: other processes, interrupts, and time that a hypervisor took.
    used_s = sum(
        getattr(after, n) - getattr(before, n) for n in ("user", "nice", "system", "irq", "softirq", "steal")
    )
    return Outcome(
        batch_s,
        {job.name: accounts_of(run, job.name)[-1] for job in jobs},
        dict(zip(frame["name"], frame.slowdown, strict=True)),
        max(0.0, used_s - jobs_cpu_s) / batch_s if lab.devices[0].startswith("cpu") else None,
        sum(cpu_s.values()) / batch_s,
        peak_mb,
    )


def judge(outcome: Outcome, solo: Sequence[Outcome]) -> dict[str, float]:
    def alone_s(name: str) -> float:
        if solo:
            return statistics.fmean(run.logged[name]["wall_s"] for run in solo)
        return float(outcome.logged[name]["cpu_s"] + outcome.logged[name]["input_wait_s"])

    return {name: logged["wall_s"] / alone_s(name) for name, logged in outcome.logged.items()}


def show(outcomes: dict[str, Outcome], judged: dict[str, dict[str, float]], method: str) -> None:
    def row(label: str, cells: Sequence[str]) -> None:
        print(f"{label:<28}" + "".join(f"{text:>14}" for text in cells))

    print(f"Slowdown as {method}, and in brackets as tensorshare reports it. Limit {LIMIT}.")
    row("", list(outcomes))
    for name, share in BATCH.items():
        row(
            f"{name}, {share:.0%} input wait",
            [f"{judged[p][name]:.2f} ({o.reported[name]:.2f})" for p, o in outcomes.items()],
        )
    row("violations", [str(sum(s > LIMIT * NOISE for s in judged[p].values())) for p in outcomes])
    row("batch time", [f"{o.batch_s:.0f} s" for o in outcomes.values()])
    row(
        "sooner than dedicated",
        [f"{outcomes['dedicated'].batch_s / o.batch_s:.2f}x" for o in outcomes.values()],
    )
    row(
        "CPU time of all steps",
        [f"{sum(j['cpu_s'] for j in o.logged.values()):.0f} s" for o in outcomes.values()],
    )
    row(
        "foreign load on the core",
        ["-" if o.foreign_share is None else f"{o.foreign_share:.1%}" for o in outcomes.values()],
    )


def import_s() -> float:
    code = "import time; t = time.perf_counter(); import tensorshare; print(time.perf_counter() - t)"
    return statistics.median(float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(7))


if __name__ == "__main__":
    sys.exit(main())
