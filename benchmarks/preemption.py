"""Completion time and fairness with suspension, simulated.

Takes about 13 minutes, and exits non-zero if a target is missed.

The speed of 126 jobs of b436b2 and 197 of 0e4a51 was not measured with their number of GPUs, and is scaled.
Throughput is the jobs' work over all GPUs' time until the last job ends. Without preemption the worst rho is
that of a short job behind a queue of days, so "least-attained" is the fair rival for "themis".
"""

import argparse
import sys

import pandas as pd
from targets import check

import tensorshare as ts

TRACES = ("b436b2", "ed69ec", "0e4a51")
LOADS, HEAVY = (0.7, 1.0, 1.5), 1.0
POLICIES = ("dedicated", "shortest-first", "shortest-remaining", "fine-grained", "least-attained", "themis")


def simulated(name: str) -> bool:
    truth, trace = ts.datasets.gavel("v100"), ts.datasets.philly(name)
    # Plain shortest-first never samples a job, so it alone is given a profile of every workload.
    profiles = ts.fit(truth, "completion").predict()
    at_once = ts.simulate(trace, truth, None, 256, "dedicated", imperfect=False, progress=False)
    offered = 3600 * at_once.summary()["gpu_hours"] / (trace.arrival_s.max() - trace.arrival_s.min())
    print(f"\n{name}: {len(trace):,} jobs that offer {offered:.1f} GPUs of work.", *at_once.notes, sep="\n")
    met = True
    for load in LOADS:
        devices = round(offered / load)
        figures = pd.DataFrame(
            ts.simulate(
                trace,
                truth,
                profiles if policy == "shortest-first" else None,
                devices,
                policy,
                progress=False,
            ).summary()
            for policy in POLICIES
        ).set_axis(POLICIES)
        jct, wait, rho = figures.mean_jct_s, figures.longest_wait_s, figures.worst_rho
        shown = {
            "mean JCT, h": jct / 3600,
            "times sooner": jct.dedicated / jct,
            "longest wait, h": wait / 3600,
            "worst rho": rho,
            "throughput": figures.throughput,
            "suspensions": figures.suspensions,
        }
        print(f"\n{name} on {devices} GPUs, offered load {offered / devices:.2f}")
        print(pd.DataFrame(shown).round(2).to_string())
        ordering = (jct.dedicated - jct["shortest-remaining"]) / (jct.dedicated - jct["fine-grained"])
        print(f"Plain preemptive shortest-first gives {ordering:.0%} of the time that fine-grained saves.")
        if load == HEAVY:
            fairest = min(rho.dedicated, rho["shortest-first"])
            met &= check(
                "mean JCT, sooner than first come", jct.dedicated / jct["fine-grained"], "x", None, 3.6
            )
            met &= check("longest wait over first come's", wait["fine-grained"] / wait.dedicated, "x", 2)
            met &= check("worst rho, better than either order", fairest / rho.themis, "x", None, 2.25)
            met &= check("worst rho over least-attained's", rho.themis / rho["least-attained"], "x", 1)
        sys.stdout.flush()
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=TRACES, default=TRACES)
    met = [simulated(name) for name in parser.parse_args().only]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
