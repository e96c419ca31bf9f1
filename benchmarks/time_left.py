"""How often the stated range of a job's time left holds, and how wide it is, on real runs in a new lab.

Takes about 10 minutes, and exits non-zero if a target is missed.

Four bundled models run in four shapes. No two runs share a workload, so only the machine's drift carries
over. The method was designed on made-up step times.
"""

import argparse
import os
import sys
import tempfile
import time
from itertools import product
from pathlib import Path

import pandas as pd
from targets import check
from time_left_trainer import SHAPES

import tensorshare as ts

MODELS = ("mlp", "gan", "gnn", "gpt")
LOOKS = (
    0.05,
    0.1,
    0.25,
    0.5,
    0.75,
    0.9,
)  # The first report past each of these shares of the steps is scored.
STEPPING_SHARE = {"steady": 1.0, "validation": 0.8, "warm-up": 0.9, "bursts": 0.55}  # This only sizes a run.
TRAINER = Path(__file__).with_name("time_left_trainer.py")


def watched(lab: ts.Lab, job: ts.Job) -> pd.DataFrame:
    """Run a job, and return what its report said at each look beside the time that it really had left."""
    run, seen = lab.run(job, "dedicated"), {}
    while not run.finished:
        now = run.to_frame().iloc[0]
        for look in LOOKS:
            if now.state == "running" and now.steps_done >= look * now.steps:
                seen.setdefault(look, now[["left_s", "left_error_s", "end_s"]].astype(float))
        time.sleep(0.5)
    end = run.wait().to_frame().iloc[0]
    if end.state != "done":
        sys.exit(str(run.status()))
    looks = pd.DataFrame(seen).T.reindex(LOOKS).rename_axis("look").reset_index()
    return looks.assign(real_s=end.end_s - looks.end_s, device=end.device)


def measured(models: list[str], length_s: float, seed: int) -> pd.DataFrame:
    """Run each model in each shape. No two runs share a workload, so only the drift carries over."""
    found = []
    with tempfile.TemporaryDirectory() as folder:
        device = ts.Lab(folder).devices[:1]
        sizing, lab = ts.Lab(f"{folder}/sizing", device), ts.Lab(f"{folder}/lab", device)
        size = 1 if device[0].startswith("cpu") else ts.workloads.GPU_SIZE
        trials = [ts.workloads.job(model, steps=10**9, size=size) for model in models]
        step_s = sizing.profile(trials, seconds=1, progress=False).to_frame().set_index("name").step_s
        for at, (model, shape) in enumerate(product(models, SHAPES)):
            steps = round(length_s * STEPPING_SHARE[shape] / step_s[model])
            words = [model, shape, "--steps", steps, "--size", size, "--seed", seed + at]
            job = ts.Job([sys.executable, TRAINER, *words], f"{model} {shape}", steps=steps)
            found.append(watched(lab, job).assign(model=model, shape=shape, run=at))
            print(".", end="", flush=True)
    return pd.concat(found, ignore_index=True)


def summary(looks: pd.DataFrame) -> pd.Series:
    """The share of looks within the range, and the medians of the rest. A missing range does not cover."""
    off_s = (looks.left_s - looks.real_s).abs()
    return pd.Series(
        {
            "looks": len(looks),
            "covered, %": 100 * (off_s <= looks.left_error_s).mean(),
            "range either way, s": looks.left_error_s.median(),
            "range, % of real": 100 * (looks.left_error_s / looks.real_s).median(),
            "error, % of real": 100 * (off_s / looks.real_s).median(),
            "within 10%, %": 100 * (off_s <= 0.1 * looks.real_s).mean(),
        }
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=ts.workloads.NAMES, default=list(MODELS))
    parser.add_argument("--job-s", type=float, default=22.0, help="about how long each run takes")
    parser.add_argument("--seed", type=int, default=100)
    parser.add_argument("--csv", help="a file in which to keep every look")
    args = parser.parse_args()
    looks = measured(args.models, args.job_s, args.seed)
    if args.csv:
        looks.to_csv(args.csv, index=False)
    print(f"\nMeasured on {looks.device[0]}. The machine's load average is {os.getloadavg()[2]:.1f}.")
    halves = (2 * looks.run > looks.run.max()).map({False: "first half", True: "second half"})
    by_look, by_shape, by_half = (looks.groupby(by).apply(summary) for by in ("look", "shape", halves))
    for table in (by_look, by_shape, by_half):
        print(table.round(1).to_string(), end="\n\n")
    widths_s, steady = (
        by_look["range either way, s"],
        summary(looks.query("shape == 'steady' and look == 0.05")),
    )
    checks = [
        check("runs covered, at the worst look", by_look["covered, %"].min(), "%", at_least=80),
        check("looks covered, in the worst shape", by_shape["covered, %"].min(), "%", at_least=80),
        check("range over that at the look before, at worst", (widths_s / widths_s.shift()).max(), "x", 1),
        check("steady runs within 10% at the first look", steady["within 10%, %"], "%", at_least=90),
    ]
    return int(not all(checks))


if __name__ == "__main__":
    sys.exit(main())
