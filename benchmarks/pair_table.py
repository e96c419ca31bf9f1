"""Measures every pair of the bundled workloads on the first GPU, or else a CPU core.

It writes solo.csv, pairs.csv and about.json to FOLDER, as the package bundles them, and keeps a lab
there. If the time budget runs out, the same command carries on. Run it on a quiet machine.
"""

import argparse
import json
import math
import platform
import random
import statistics
import sys
import time
from importlib.metadata import version
from itertools import combinations_with_replacement
from pathlib import Path

from targets import UNFINISHED

import tensorshare as ts
from tensorshare.runtime.hardware import nvml
from tensorshare.workloads import GPU_SIZE, NAMES, probes

# On a core, what a job leaves idle is what matters. Input waits in ms, for busy shares from about 0.1 to 1.
CPU_WAITS = {
    "cnn": (0, 70),
    "resnet": (8, 120),
    "transformer": (0, 20),
    "lstm": (4, 50),
    "embedding": (10, 90),
    "gan": (0, 30),
    "vae": (5, 50),
    "gnn": (2, 25),
    "mlp": (12, 70),
    "loader": (0, 20),
    "gpt": (0, 60),
    "lora": (15, 110),
}
LAUNCH_BOUND = ("cnn", "lstm", "transformer", "lora")  # on a GPU, also at size 1
REPEATS = 16  # pairs that are timed twice, to state the noise


def configurations(on_gpu: bool) -> list[ts.Job]:
    if on_gpu:
        sizes = [*((model, GPU_SIZE) for model in NAMES), *((model, 1) for model in LAUNCH_BOUND)]
        return [ts.workloads.job(m, steps=10**9, size=size, name=f"{m} size {size}") for m, size in sizes]
    return [
        ts.workloads.job(model, steps=10**9, input_wait_s=ms / 1000, name=f"{model} wait {ms} ms")
        for model, waits in CPU_WAITS.items()
        for ms in waits
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--budget-s", type=float, default=math.inf)
    args = parser.parse_args()
    deadline = time.monotonic() + args.budget_s
    lab = ts.Lab(args.folder / "lab", ts.Lab(args.folder / "lab").devices[:1])
    on_gpu = lab.devices[0].startswith("cuda")
    seconds = 1.0 if on_gpu else 2.0
    jobs = [*configurations(on_gpu), *probes(on_gpu)]
    print(lab.profile(jobs, seconds=2 * seconds), flush=True)

    # Shuffled, so that drift in the machine's speed is not taken for a workload's character.
    pairs = list(combinations_with_replacement(jobs, 2))
    random.Random(0).shuffle(pairs)
    pairs += [(a, b) for a, b in pairs if a is not b][:REPEATS]
    journal = args.folder / "timed.json"
    timed: dict[str, list[float]] = json.loads(journal.read_text()) if journal.exists() else {}
    while left := still_to_time(pairs, timed):
        budget_s = deadline - time.monotonic()
        result = lab.measure_pairs(left, seconds=seconds, budget_s=max(budget_s, 1e-3))
        frame = result.to_frame()
        for row in frame.itertuples():
            timed.setdefault(f"{row.job} | {row.partner}", []).append(row.slowdown)
        journal.write_text(json.dumps(timed))
        if frame.empty:
            print(result)
            if math.isinf(budget_s) or budget_s > 60:  # the rest cannot be timed, and the notes say why
                break
            return UNFINISHED

    table = lab.measurements()
    table.to_csv(args.folder / "solo.csv", args.folder / "pairs.csv")
    twice = [times for key, times in timed.items() if len(times) == 2 and len(set(key.split(" | "))) == 2]
    about = {
        "device": table.device,
        "driver": nvml.query("SystemGetDriverVersion") if on_gpu else None,
        "python": platform.python_version(),
        "torch": version("torch"),
        "command": "python benchmarks/pair_table.py FOLDER",
        "seconds_together": seconds,
        "slowdowns_timed_twice": len(twice),
        "mean_difference_pct": round(100 * statistics.fmean(abs(a / b - 1) for a, b in twice), 1),
    }
    (args.folder / "about.json").write_text(json.dumps(about, indent=1) + "\n")
    print(table, about, sep="\n")
    return 0


def still_to_time(
    pairs: list[tuple[ts.Job, ts.Job]], timed: dict[str, list[float]]
) -> list[tuple[ts.Job, ts.Job]]:
    done, left = {key: len(times) for key, times in timed.items()}, []
    for a, b in pairs:
        key = f"{a.name} | {b.name}"
        done[key] = done.get(key, 0) - 1
        if done[key] < 0:
            left.append((a, b))
    return left


if __name__ == "__main__":
    sys.exit(main())
