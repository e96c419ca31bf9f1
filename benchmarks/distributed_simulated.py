"""Jobs of several workers on simulated devices: whole traces, and one very large decision."""

import time

import pandas as pd
from scheduler import LIMITS, inputs
from targets import check

import tensorshare as ts
from tensorshare.core.scheduling import ClusterView, Plan
from tensorshare.scheduling.policies import POLICIES

TRACES = {"b436b2": 64, "ed69ec": 16, "0e4a51": 32}  # GPUs
GPUS, WAITING = 1024, 5000


def philly() -> list[bool]:
    truth, model = inputs()
    checks = []
    for name, devices in TRACES.items():
        trace = ts.datasets.philly(name)
        policies = ["blind", "tensorshare"]
        found = ts.compare(trace, truth, model, devices, policies, LIMITS, processes=2, progress=False)
        table = found.to_frame()
        large = [r.to_frame().query("workers > 1").partners.map(bool).mean() for r in found.results]
        print(
            f"\n{name}: {len(trace):,} jobs, {(trace.workers > 1).sum():,} of several workers,",
            f"on {devices} GPUs",
        )
        shown = table[["policy", "max_slowdown", "violations", "violation_rate", "gpu_hours_saved"]]
        print(shown.assign(large_shared=large).round(4).to_string(index=False), flush=True)
        worst = table.violation_rate[table.policy == "tensorshare"].max()
        checks.append(check("violations", 100 * worst, "%", at_most=0.3))
    return checks


class _Timed:
    """Ends the simulation after its first few decisions."""

    def __init__(self) -> None:
        self.policy, self.rows = POLICIES["tensorshare"](), []

    def decide(self, view: ClusterView) -> Plan:
        began = time.perf_counter()
        plan = self.policy.decide(view)
        self.rows.append((len(view.waiting), len(plan), time.perf_counter() - began))
        if len(self.rows) == 20:
            raise StopIteration
        return plan


def decision() -> list[bool]:
    """All GPUs are idle and all jobs new; and then, with the GPUs full, another 5,000 arrive."""
    truth, model = inputs()
    checks = []
    for label, jobs in {"all sizes": "workers > 0", "one worker each": "workers == 1"}.items():
        drawn = ts.datasets.philly("b436b2").query(jobs).sample(2 * WAITING, replace=True, random_state=0)
        trace, timed = drawn.assign(arrival_s=[0.0] * WAITING + [0.5] * WAITING), _Timed()
        try:
            ts.simulate(trace, truth, model, GPUS, timed, 1.5, progress=False)
        except ts.PolicyError as error:
            if not isinstance(error.__cause__, StopIteration):
                raise
        rows = pd.DataFrame(timed.rows, columns=["waiting", "placed", "seconds"])
        print(f"\nThe slowest decisions for {GPUS:,} GPUs, {label}\n{rows.nlargest(2, 'seconds').round(2)}")
        checks.append(check("slowest decision", rows.seconds.max(), " s", at_most=1))
    return checks
