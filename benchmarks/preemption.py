"""Completion time and fairness with suspension, simulated; and the sampled time left, measured.

Takes about 27 minutes, and exits non-zero if a target is missed. The sampling needs a quiet machine.
"""

import argparse
import sys
import tempfile
import time

import numpy as np
import pandas as pd
from targets import check
from threadpoolctl import threadpool_limits

import tensorshare as ts

TRACES = ("b436b2", "ed69ec", "0e4a51")
LOADS, HEAVY = (0.7, 1.0, 1.5), 1.0
POLICIES = ("dedicated", "shortest-first", "shortest-remaining", "fine-grained", "least-attained", "themis")
SAMPLED, LENGTH_S = 0.05, 60.0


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
            "utilisation": figures.utilisation,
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


def steadiness() -> float:
    """How often 5% of a loop of equal steps on a core tells the rest within 10%. If quiet, always."""
    ticks, sample = 10 * int(LENGTH_S), round(10 * LENGTH_S * SAMPLED)
    matrix, done = np.ones((256, 256), np.float32), np.zeros(2 * ticks)
    with threadpool_limits(1):
        began = time.monotonic()
        while (tick := int(10 * (time.monotonic() - began))) < len(done):
            np.matmul(matrix, matrix)
            done[tick] += 1
    runs = np.lib.stride_tricks.sliding_window_view(done, ticks)
    return float((abs(runs[:, sample:].mean(1) / runs[:, :sample].mean(1) - 1) <= 0.1).mean())


def sampled() -> bool:
    """Each bundled workload runs with no profile. Its last estimate within 5% of its steps is scored."""
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        sizing, lab = ts.Lab(f"{folder}/sizing"), ts.Lab(f"{folder}/lab")
        size = 1 if lab.devices[0].startswith("cpu") else ts.workloads.GPU_SIZE
        for name in ts.workloads.NAMES:
            trial = sizing.profile(ts.workloads.job(name, steps=10**9, size=size), seconds=1, progress=False)
            steps = round(LENGTH_S / trial.to_frame().step_s[0])
            run, early = lab.run(ts.workloads.job(name, steps=steps, size=size), "dedicated"), None
            while (now := run.to_frame().iloc[0]).steps_done <= SAMPLED * steps and not run.finished:
                early = now
                time.sleep(0.5)
            end = run.wait().to_frame().iloc[0]
            assert early is not None
            rows.append(
                (name, early.steps_done / steps, early.left_s, early.left_error_s, end.end_s - early.end_s)
            )
            print(".", end="", flush=True)
    found = pd.DataFrame(rows, columns=["workload", "sampled", "left_s", "either way", "real_s"])
    found["error"] = found.left_s / found.real_s - 1
    print(f"\nTime left, measured on {end.device}\n{found.round(3).to_string(index=False)}")
    covered = (found.left_s - found.real_s).abs() <= found["either way"]
    print(f"The stated uncertainty covers {covered.sum()} of {len(found)}.")
    print(f"The control, a loop of equal steps timed directly, is within 10% in {steadiness():.0%} of cases.")
    return check("workloads within 10%", 100 * (found.error.abs() <= 0.1).mean(), "%", None, 90)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=(*TRACES, "sampling"), default=(*TRACES, "sampling"))
    met = [sampled() if part == "sampling" else simulated(part) for part in parser.parse_args().only]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
