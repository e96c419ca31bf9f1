"""`ts.schedule_gradients` beside DDP at its best bucket size, with two real gloo ranks on a CPU core each.

It takes about 20 minutes on a quiet machine, and exits non-zero if a target is missed. The loopback's rate
is limited with `tc`, inside a private network namespace. Where that is not allowed, it says so.

The times are medians of seven interleaved runs of five steps. One method's runs differ by 10% or more on a
small virtual machine, which favours DDP's best of five bucket sizes.
"""

import argparse
import json
import shutil
import subprocess
import sys
from pathlib import Path

from targets import check

from tensorshare.gradients.timeline import modelled

MODELS = ("linear", "transformer", "convolutional")
RANKS = [
    *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"),
    *("--master-port=29731", str(Path(__file__).with_name("gradients_rank.py"))),
]
PRIVATE = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && GLOO_SOCKET_IFNAME=lo exec "$@"', "sh"]
TRIAL = ["sh", "-c", "tc qdisc add dev lo root tbf rate 1gbit burst 256kb latency 400ms"]

Figures = dict[str, float]


def may_limit() -> bool:
    return bool(shutil.which("unshare")) and not subprocess.run([*PRIVATE, *TRIAL]).returncode


def measure(private: bool, *flags: str) -> Figures:
    command = [*PRIVATE * private, *RANKS, *flags]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=900)
    figures: Figures = json.loads(done.stdout.splitlines()[-1])
    print(" ", ", ".join(f"{name} {value:.4g}" for name, value in figures.items()), flush=True)
    return figures


def best_ddp(figures: Figures) -> float:
    return min(seconds for name, seconds in figures.items() if name.startswith("DDP"))


def slow_link(models: list[str], ratio: float, rounds: str) -> list[bool]:
    checks, gains = [], []
    for model in models:
        print(f"{model}, on a link on which transfers take about {ratio} times the compute")
        found = measure(True, model, "--ratio", str(ratio), "--rounds", rounds)
        ours, floor = found["blocks"], max(found["compute"], found["transfer"])
        gains.append(best_ddp(found) / ours)
        print(f"  Plain priority order: {best_ddp(found) / found['priority order']:.3f}x the best DDP")
        checks += [
            check("  transfers over compute", found["transfer"] / found["compute"], "x", 2, 1),
            check("  blocks, times the best DDP", gains[-1], "x", at_least=1),
            check("  over the floor", 100 * (ours / floor - 1), "%", at_most=15),
        ]
        if model == "linear":  # The lesson's model has equal layers.
            times = (found["forward"], found["compute"] - found["forward"], found["transfer"])
            for method in ("DDP", "priority order", "blocks"):
                model_s = max(span.end_s for span in modelled(method, 10, *times))
                off = abs(model_s / found.get(method, best_ddp(found)) - 1)
                checks.append(
                    check(f"  the lesson's model of {method} is off by", 100 * off, "%", at_most=15)
                )
    enough = min(2, len(models))
    return [*checks, check("models at 1.15x or more", sum(g >= 1.15 for g in gains), "", at_least=enough)]


def unlimited(models: list[str], private: bool, rounds: str) -> list[bool]:
    checks = []
    for model in models:
        print(f"{model}, on an unlimited link")
        found = measure(private, model, "--rounds", rounds)
        slower = 100 * (found["blocks"] / best_ddp(found) - 1)
        checks.append(check("  slower than the best DDP", slower, "%", at_most=3))
    return checks


def halved(rounds: str) -> list[bool]:
    print("linear, 20 steps after the link's rate was halved")
    found = measure(True, "linear", "--ratio", "1", "--halve", "--rounds", rounds)
    return [check("  slower than a fresh plan", 100 * (found["adapted"] / found["fresh"] - 1), "%", 5)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = ("slow", "unlimited", "halved")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument(
        "--ratio", type=float, default=1.5, help="of transfer time to compute, on a slow link"
    )
    parser.add_argument("--rounds", default="7", help="how many runs of each method are interleaved")
    args = parser.parse_args()
    print("Measured on two CPU cores, with gloo. NCCL is untested. Times are seconds a step.")
    if not (private := may_limit()):
        print("This machine does not allow `unshare -rn` with `tc`, so only the unlimited link is measured.")
    checks = []
    if private and "slow" in args.only:
        checks += slow_link(args.models, args.ratio, args.rounds)
    if "unlimited" in args.only:
        checks += unlimited(args.models, private, args.rounds)
    if private and "halved" in args.only:
        checks += halved(args.rounds)
    return 0 if all(checks) else 1


if __name__ == "__main__":
    sys.exit(main())
