"""How soon `lab.search` reaches a validation loss, beside Optuna's own `study.optimize`.

Both have one core, TPE with the same seed, the median pruner, and up to 30 trials of search_script.py, whose
steps wait 75% of the time. Optuna calls the script's function in its own process, so it imports torch once,
and each of our trials does so anew. Each clock starts before its side's imports, and stops when any epoch
first reaches the loss. A search that never does counts with its whole time.

The loss is the median of what searches of other seeds had reached after half of their trials, which `--pilot`
finds again. It takes about 25 minutes, and exits non-zero if the target is missed.
"""

import argparse
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from targets import check

TRIALS, SEEDS, PILOT_SEEDS = 30, range(5), range(100, 103)
LOSS = 0.0424
SPACE = {"lr": "loguniform(1e-4, 1)", "momentum": "uniform(0, 0.99)", "activation": ["relu", "tanh"]}


def with_optuna(seed: int, loss: float, trials: int = TRIALS, wait: float = 3.0) -> tuple[float, int]:
    """Search until an epoch reaches `loss`. Return the least loss, and how many trials have begun."""
    import optuna
    from search_script import train

    least = math.inf

    def objective(trial: optuna.Trial) -> float:
        nonlocal least
        lr, momentum = trial.suggest_float("lr", 1e-4, 1, log=True), trial.suggest_float("momentum", 0, 0.99)
        activation = trial.suggest_categorical("activation", ["relu", "tanh"])
        for epoch, value in enumerate(train(lr, momentum, activation, wait)):
            trial.report(value, epoch)
            if (least := min(least, value)) <= loss:
                study.stop()
            if least <= loss or trial.should_prune():
                raise optuna.TrialPruned
        return value

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    sampler = optuna.samplers.TPESampler(seed=seed, constant_liar=True)
    study = optuna.create_study(sampler=sampler, pruner=optuna.pruners.MedianPruner())
    study.optimize(objective, trials)
    return least, len(study.trials)


def with_tensorshare(seed: int, loss: float, lab: str) -> tuple[float, int]:
    """Do the same through `lab.search`, with default arguments."""
    import tensorshare as ts

    command = [sys.executable, str(Path(__file__).with_name("search_script.py"))]
    run = ts.Lab(lab, "cpu:0").search(command, SPACE, "val_loss", trials=TRIALS, prune=True, seed=seed)
    least = math.inf
    while least > loss:
        time.sleep(0.5)
        has_ended, values = run.finished, run.metrics().query("metric == 'val_loss'")
        least = min(least, values.value.min())
        if has_ended:
            break
    return least, values.name.nunique()


def timed(side: str, seed: int) -> float:
    """Run one search in a fresh process, and return its seconds."""
    import tensorshare as ts

    with tempfile.TemporaryDirectory() as lab:
        began = time.monotonic()
        command = [sys.executable, __file__, "--side", side, "--seed", str(seed), "--lab", lab]
        ended_at, least, trials = subprocess.check_output(command, text=True).split()
        for run in ts.Lab(lab, "cpu:0").runs():
            run.cancel()
        time.sleep(2)  # The supervisor and the agent leave.
    seconds, reached = float(ended_at) - began, "reached" if float(least) <= LOSS else "NEVER reached"
    print(f"seed {seed}, {side}: {reached} {LOSS} in {seconds:.1f} s, with {trials} trials begun", flush=True)
    return seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pilot", action="store_true", help="only find the loss that is to be reached")
    for hidden in ("--side", "--seed", "--lab"):
        parser.add_argument(hidden, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.pilot:
        print(statistics.median(with_optuna(seed, 0, TRIALS // 2, wait=0)[0] for seed in PILOT_SEEDS))
    elif args.side:
        if args.side == "optuna":
            os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
            found = with_optuna(int(args.seed), LOSS)
        else:
            found = with_tensorshare(int(args.seed), LOSS, args.lab)
        print(time.monotonic(), *found)
    else:
        ratios = [timed("optuna", seed) / timed("tensorshare", seed) for seed in SEEDS]
        print("Sooner, by seed:", ", ".join(f"{ratio:.2f}x" for ratio in ratios))
        return not check("the median of those", statistics.median(ratios), "x", at_least=2)
    return 0


if __name__ == "__main__":
    sys.exit(main())
