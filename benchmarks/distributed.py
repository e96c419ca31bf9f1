"""Jobs of several workers: live on two devices, through Ray, and simulated. Takes about 20 minutes.

Run it on a quiet machine. It exits non-zero if a target is missed.

A slowdown comes from the ranks' own logs: wall / (CPU time + input wait), shared over alone.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import distributed_simulated
import live
import pandas as pd
from judging import accounts_of
from targets import check

import tensorshare as ts
from tensorshare.workloads import GPU_SIZE

sys.path.append(str(Path(__file__).parents[1] / "scripts"))
import loopback_ray

LIMIT, WAITING = 1.4, 0.6  # the share of a job's time alone for which it waits for input
MODELS = ("cnn", "lstm")
PIPELINES = ((2, 1), (2, 2), (4, 1), (4, 2))  # microbatches and chunks, on two stages


def two_devices(folder: str) -> tuple[ts.Lab, int]:
    """And the size of model that suits them."""
    gpus = [name for name in ts.Lab(folder).devices if name.startswith("cuda")]
    return (ts.Lab(folder, gpus[:2]), GPU_SIZE) if len(gpus) > 1 else (ts.Lab(folder, ["cpu:0", "cpu:1"]), 1)


def sized(lab: ts.Lab, shares: dict[str, float], job_s: float, **options: float) -> list[ts.Job]:
    """Profiled jobs of that length, that wait for input for those shares of it."""

    def jobs(waits_s: dict[str, float], steps: dict[str, int]) -> list[ts.Job]:
        return [ts.workloads.job(m, steps=steps[m], input_wait_s=waits_s[m], **options) for m in shares]

    def step_s(waits_s: dict[str, float], seconds: float) -> pd.Series:
        endless = jobs(waits_s, dict.fromkeys(shares, 10**6))
        return lab.profile(endless, seconds=seconds, progress=False).to_frame().set_index("name").step_s

    trial_s = {m: 0.03 * bool(share) for m, share in shares.items()}  # a step is slower after a wait
    busy_s = step_s(trial_s, 2) - pd.Series(trial_s)
    waits_s = {m: round(busy_s[m] * share / (1 - share), 5) for m, share in shares.items()}
    return jobs(waits_s, (job_s / step_s(waits_s, 4)).round().astype(int).to_dict())


def stretch(ranks: Sequence[dict[str, Any]]) -> float:
    """By the ranks' own accounts. On a core it is over their CPU time, which takes out the drift."""
    own_s = max(rank["cpu_s"] + rank["input_wait_s"] for rank in ranks) if ranks[0]["device"] == "cpu" else 1
    return float(max(rank["wall_s"] for rank in ranks) / own_s)


def timed(lab: ts.Lab, jobs: Sequence[ts.Job], policy: str = "tensorshare") -> tuple[float, pd.Series]:
    time.sleep(2)  # for the last supervisor to leave, so that this one's start-up is counted
    began, run = time.monotonic(), lab.run(jobs, policy)
    report = run.wait()
    if (report.to_frame().state != "done").any():
        sys.exit(str(report))
    return time.monotonic() - began, pd.Series(
        {job.name: stretch(accounts_of(run, job.name)) for job in jobs}
    )


def pair(folder: str, job_s: float) -> list[bool]:
    loopback_ray.bring_up_loopback()  # the ranks need it too
    lab, size = two_devices(f"{folder}/pair")
    jobs = sized(lab, dict.fromkeys(MODELS, WAITING), job_s, size=size, workers=2, max_slowdown=LIMIT)
    print(lab.profiles(jobs), flush=True)
    (in_turn_s, alone), (shared_s, shared) = timed(lab, jobs, "dedicated"), timed(lab, jobs)
    print(
        f"In turn {in_turn_s:.1f} s, shared {shared_s:.1f} s. Slowdowns:", (shared / alone).round(2).to_dict()
    )
    checks = [
        check("sooner than in turn", in_turn_s / shared_s, "x", at_least=1.25),
        check("worst slowdown", (shared / alone).max(), "x", at_most=LIMIT),
    ]
    if size != 1:
        print("The Ray cluster here is of two CPU cores, so it is not compared with these GPUs.")
        return checks
    with loopback_ray.cluster() as nodes:
        loopback_ray.add_node(nodes, 1)
        on_ray = ts.Lab(lab.path, cluster=nodes.address)
        ray_s, through = timed(on_ray, jobs)
    print(
        f"Through Ray, a rank on each machine: {ray_s:.1f} s. Slowdowns:",
        (through / alone).round(2).to_dict(),
    )
    return [*checks, check("through Ray, over local", ray_s / shared_s, "x", at_most=1.1)]


def fractions(folder: str, job_s: float) -> list[bool]:
    """The live benchmark's six jobs on one core, which Ray is told is a GPU."""
    lab = ts.Lab(f"{folder}/fractions", ["cpu:0"])
    jobs = sized(lab, live.BATCH, job_s, max_slowdown=live.LIMIT)
    with loopback_ray.cluster(gpus=1) as nodes:
        ours_s, ours = timed(ts.Lab(lab.path, cluster=nodes.address), jobs)
        import ray

        @ray.remote(num_gpus=0.5, num_cpus=0)
        def half(command: Sequence[str], core: int) -> str:
            return subprocess.check_output(
                ["env", "OMP_NUM_THREADS=1", "taskset", "-c", str(core), *command], text=True
            )

        ray.init(nodes.address, log_to_driver=False)
        began, core = time.monotonic(), min(os.sched_getaffinity(0))
        logs = ray.get([half.remote(job.cmd, core) for job in jobs])
        theirs_s = time.monotonic() - began
        ray.shutdown()
    table = pd.DataFrame(
        {"tensorshare": ours, "num_gpus=0.5": [stretch([live.last_line(log)]) for log in logs]}
    )
    violations = (table > live.LIMIT * live.NOISE).sum()
    print(f"\nSlowdowns on {lab.measurements().device}, both through Ray\n{table.round(2)}")
    print(f"Batch times: {ours_s:.0f} s and {theirs_s:.0f} s. Ray's violations: {violations.iloc[1]}.")
    return [check("our violations", violations.iloc[0], "", at_most=0)]


def bubbles(folder: str, job_s: float) -> list[bool]:
    lab, size = two_devices(f"{folder}/bubbles")
    print(f"\nEach stage's idle share of the time, measured on {lab.measurements().device}")
    for microbatches, chunks in PIPELINES:
        job = ts.workloads.pipeline(2, microbatches, chunks, steps=10**6, size=size)
        profile, formula = lab.profile(job, progress=False), ts.pipeline_schedule(2, microbatches, chunks)
        measured = " and ".join(f"{share:.1%}" for share in profile.ranks().comm_share)
        step_s = profile.to_frame().step_s[0]
        print(
            f"m = {microbatches}, v = {chunks}: {measured}; formula {formula.idle_share:.1%};",
            f"a step takes {step_s:.3f} s",
        )
    step_s = lab.profile(ts.workloads.pipeline(2, 2, size=size), progress=False).to_frame().step_s[0]
    pipeline = ts.workloads.pipeline(2, 2, steps=round(job_s / step_s), size=size, max_slowdown=1.5)
    jobs = [pipeline, *sized(lab, {"gan": 0.75}, job_s, size=size, max_slowdown=1.5)]
    (in_turn_s, alone), (shared_s, shared) = timed(lab, jobs, "dedicated"), timed(lab, jobs)
    print(
        f"With a filler: in turn {in_turn_s:.1f} s, shared {shared_s:.1f} s.",
        (shared / alone).round(2).to_dict(),
    )
    print(report := lab.runs()[-1].status())
    off = (report.to_frame().set_index("name").slowdown / (shared / alone) - 1).abs()
    return [
        check("worst slowdown with a filler", (shared / alone).max(), "x", at_most=1.5),
        check("the report is off the jobs' own clocks by", 100 * off.max(skipna=False), "%", at_most=5),
    ]


LIVE = {"pair": pair, "fractions": fractions, "bubbles": bubbles}
SIMULATED = {"philly": distributed_simulated.philly, "decision": distributed_simulated.decision}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*LIVE, *SIMULATED], default=[*LIVE, *SIMULATED])
    parser.add_argument("--job-s", type=float, default=30.0, help="each live job's length alone")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    args, met = parser.parse_args(), []
    for part in args.only:
        if part in SIMULATED:
            met += SIMULATED[part]()
        elif args.isolated or part == "bubbles":
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
                met += LIVE[part](folder, args.job_s)
        else:
            again = [sys.executable, __file__, "--isolated", "--only", part, "--job-s", str(args.job_s)]
            met.append(not subprocess.run([*loopback_ray.ISOLATED, *again], check=False).returncode)
        sys.stdout.flush()
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
