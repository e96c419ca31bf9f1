"""Sweeps of a few long seeds on simulated GPUs, with no profile, prediction or length given in advance.

Takes about a minute, and exits non-zero if a target is missed. It downloads Lucid's measurements, unless
TENSORSHARE_DATA names a local copy.

A workload of Lucid's pairs well if its own pair is within 1.24, and badly if that is over 1.3. Each figure
for the made-up seeds of an hour is the mean of 24 simulations.
"""

import statistics
import sys
from itertools import product

import pandas as pd
from targets import check

import tensorshare as ts
from tensorshare.datasets.tables.measurements import Measurements, Solo

LIMIT = 1.3
WORST = 1.03 * LIMIT
UTILISATIONS, SEEDS = (55, 70, 90), range(8)
FLAWS = {
    "a warm-up of 30 s": {"warm_up_s": 30},
    "30 s without steps after every 120 s": {"gap_s": 30, "gap_every_s": 120, "gap_load": 0.5},
    "utilisation off by half": {"utilisation_error": 0.5},
    "each job needs 30% of the host's cores": {"host_share": 0.3},
    "each job needs 80% of the host's cores": {"host_share": 0.8},
}


def sweep(truth: Measurements, job: str, jobs: int, seconds: float, devices: int, **options: object) -> dict:
    trace = pd.DataFrame({"job": [job] * jobs, "arrival_s": 0, "duration_s": seconds})
    return ts.simulate(
        trace, truth, None, devices, max_slowdown=LIMIT, hide_lengths=True, progress=False, **options
    ).summary()


def lucid() -> list[bool]:
    """Four seeds of half an hour of each workload. The table has only pairs, so only pairs are played."""
    truth = ts.datasets.lucid()
    print("Speeds:", truth.credit)
    of_xargs, of_in_turn, worst = [], [], 1.0
    for job in truth.jobs:
        if (slowdown := truth.slowdowns.get((job, job))) is None:
            continue
        ours, xargs, in_turn = (
            sweep(truth, job, 4, 1800, 1, policy=policy, max_jobs_per_device=2)
            for policy in ("tensorshare", "blind", "dedicated")
        )
        worst = max(worst, ours["worst_slowdown"])
        if slowdown <= 1.24:
            of_xargs.append(100 * xargs["makespan_s"] / ours["makespan_s"])
        elif slowdown > LIMIT:
            of_in_turn.append(100 * (ours["makespan_s"] / in_turn["makespan_s"] - 1))
    print(f"{len(of_xargs)} have a pair within 1.24. The least is {min(of_xargs):.1f}% of xargs -P 2.")
    print(f"{len(of_in_turn)} have a pair over {LIMIT}.")
    return [
        check("within 1.24, of xargs -P 2 on average", statistics.fmean(of_xargs), "%", at_least=95),
        check(f"over {LIMIT}, the most longer than in turn", max(of_in_turn), "%", at_most=2),
        check("worst slowdown", worst, "x", at_most=WORST),
    ]


def hours(jobs: int, devices: int, **options: object) -> tuple[list[float], float]:
    """Return the speed-ups over running in turn, and the worst slowdown, of seeds whose pair is at 1.08."""
    sooner, worst = [], 1.0
    for utilisation, seed in product(UTILISATIONS, SEEDS):
        name = f"model {seed}"  # The simulator draws the error of larger groups from a workload's name.
        solo = Solo(name, name, {"steps_per_s": 10, "gpu_util_pct": utilisation})
        truth = Measurements("made-up GPU", [solo], {(name, name): 1.08})
        ours, in_turn = (
            sweep(truth, name, jobs, 3600, devices, policy=policy, seed=seed, **options)
            for policy in ("tensorshare", "dedicated")
        )
        sooner.append(in_turn["makespan_s"] / ours["makespan_s"])
        worst = max(worst, ours["worst_slowdown"])
    return sooner, worst


def judged(name: str, sooner: list[float], worst: float, at_least: float) -> list[bool]:
    print(f"{name}: {min(sooner):.2f}x to {max(sooner):.2f}x")
    return [
        check("  sooner than in turn, on average", statistics.fmean(sooner), "x", at_least=at_least),
        check("  worst slowdown", worst, "x", at_most=WORST),
    ]


def main() -> int:
    print("Simulated, on imperfect devices.")
    checks = lucid()
    print(f"\nSeeds of an hour, at utilisations of {UTILISATIONS}% and with {len(SEEDS)} random seeds each.")
    checks += judged("2 on one GPU", *hours(2, 1), at_least=1.76)
    checks += judged("16 on four, in pairs", *hours(16, 4, max_jobs_per_device=2), at_least=1.76)
    checks += judged("16 on four, in any groups", *hours(16, 4), at_least=1.76)
    print("\n2 on one GPU, with one more flaw. These have no target for speed but to cost under 2%.")
    for name, flaws in FLAWS.items():
        checks += judged(name, *hours(2, 1, imperfect=ts.Imperfections(**flaws)), at_least=0.98)
    return 0 if all(checks) else 1


if __name__ == "__main__":
    sys.exit(main())
