"""Checks for the exercises in 04-writing-a-policy.ipynb. Each simulates a policy and says what it found."""

import functools
from collections.abc import Callable
from typing import Any

import pandas as pd

import tensorshare as ts

BUSY = "gpt wait 0 ms"  # a bundled workload that never leaves its device idle
truth = ts.datasets.bundled(llms=True)
model = ts.fit(truth.hold_out(["gpt", "lora", "gan"]), model="completion")
trace = ts.synthetic_trace(60, load=3, median_s=1800, seed=1)


def _verdict(find_fault: Callable[[Any], str | None]) -> Callable[[Any], None]:
    @functools.wraps(find_fault)
    def check(policy: Any) -> None:
        try:
            fault = find_fault(policy)
        except ts.PolicyError as error:
            fault = str(error)
        print(f"Not yet. {fault}" if fault else "Correct.")

    return check


def _play(jobs: Any, policy: Any, devices: int) -> pd.DataFrame:
    # Estimates, since a model would be fitted again as the simulation goes.
    return ts.simulate(jobs, truth, model.predict(), devices, policy, progress=False).to_frame()


@_verdict
def shortest_first(policy: Any) -> str | None:
    lengths_s = [900, 300, 1500, 100, 700, 1100]
    batch = pd.DataFrame({"arrival_s": 0, "job": BUSY, "duration_s": lengths_s})
    for devices in (1, 2):
        jobs = _play(batch, policy, devices).assign(length_s=lengths_s)
        if jobs.partners.map(bool).any():
            return "Two jobs shared a device."
        if (order := jobs.sort_values(["launch_s", "length_s"]).length_s.tolist()) != sorted(lengths_s):
            return f"Jobs of these lengths started in this order: {order}."
        if (jobs.launch_s == 0).sum() < devices:
            return "A device stood idle while jobs waited."
    return None


@_verdict
def within_bounds(policy: Any) -> str | None:
    jobs, estimates = _play(trace, policy, 2), model.predict().to_frame().set_index(["job", "partner"])
    workloads = dict(zip(jobs.name, jobs.job, strict=True))
    pairs = [(job.job, workloads[name]) for job in jobs.itertuples() for name in job.partners]
    if not pairs:
        return "No two jobs shared a device."
    for job, partner in pairs:
        if not (upper := estimates.upper[job, partner]) <= 1.3:
            return f"{job} ran beside {partner}, where its bound is {upper:.2f} and its limit 1.3."
    return None


@_verdict
def guarded(policy: Any) -> str | None:
    for lengths_s in ([20_000, 1000], [1000, 20_000]):
        jobs = _play(pd.DataFrame({"arrival_s": 0, "job": BUSY, "duration_s": lengths_s}), policy, 1)
        if not jobs.partners.map(bool).all():
            return "The two jobs never shared the device."
        for job, length_s in zip(jobs.itertuples(), lengths_s, strict=True):
            if job.slowdown > job.max_slowdown:
                return f"A job of {length_s:,} s ended {job.slowdown:.1f}x slower, with a limit of 1.3."
    return None
