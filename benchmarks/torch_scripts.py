"""Unedited torch scripts with loader workers and validation, in a fresh lab on one core, beside `xargs -P`.

It takes about 40 minutes on a quiet machine, and exits non-zero if a target is missed. A job's slowdown is
its own time from first step to finish, over that of a run alone.

The scripts' disk is simulated, and the language model updates its weights by hand. A sweep's time in turn is
six times that of two of its jobs.
"""

import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from sweep import LIMIT, NOISE, Results, main
from sweep_runs import Batch, in_fresh_lab, xargs
from targets import check

import tensorshare as ts

CLASSIFIER, LANGUAGE_MODEL = (
    [sys.executable, "-W", "ignore", str(Path(__file__).with_name(f"torch_scripts_{name}.py"))]
    for name in ("classifier", "language_model")
)
WIDTHS, FIRST_WIDTH = (1, 2, 3, 4, 6, 12), 4  # These divide a sweep's twelve jobs into whole waves.


def mixed() -> list[ts.Job]:
    widths = zip((32, 128, 48, 64), (128, 64, 256, 192), strict=True)
    commands = [
        (name, script, width)
        for pair in widths
        for name, script, width in zip(("cnn", "lstm"), (CLASSIFIER, LANGUAGE_MODEL), pair, strict=True)
    ]
    return [ts.Job([*script, "--width", width], f"{name} {width}") for name, script, width in commands]


CASES = {
    "classifier": lambda: ts.sweep(CLASSIFIER, {"lr": [0.001, 0.003, 0.01], "seed": range(4)}),
    "language-model": lambda: ts.sweep(LANGUAGE_MODEL, {"lr": [1, 2, 4], "seed": range(4)}),
    "mixed": mixed,
}


def compare(results: Results, name: str, jobs: Sequence[ts.Job]) -> list[bool]:
    """The jobs of a sweep all do the same work, so two of them stand for all in turn."""
    sampled = jobs if name == "mixed" else jobs[:2]
    alone = results.get(f"{name}, in turn", partial(xargs, sampled, 1))
    in_turn_s, by_command = alone.seconds * len(jobs) / len(sampled), _by_command(alone)

    def slowdowns(batch: Batch) -> list[float]:
        solo = [by_command.get(command, alone.accounts[0]) for command in _by_command(batch)]
        return [each["wall_s"] / it["wall_s"] for each, it in zip(batch.accounts, solo, strict=True)]

    print(f"{name}: {in_turn_s:.0f} s in turn")
    kept, width = {1: in_turn_s}, FIRST_WIDTH
    while width not in kept:  # The search goes up until a limit is broken, or else down.
        theirs = results.get(f"{name}, xargs -P {width}", partial(xargs, jobs, width))
        print(f"    xargs -P {width}: {theirs.seconds:.0f} s, worst slowdown {max(slowdowns(theirs)):.2f}")
        if max(slowdowns(theirs)) > LIMIT:
            width = WIDTHS[WIDTHS.index(width) - 1]
        else:
            kept[width] = theirs.seconds
            if width < FIRST_WIDTH or width >= len(jobs):
                break
            width = WIDTHS[WIDTHS.index(width) + 1]
    best = min(kept, key=kept.__getitem__)
    best_s = kept[best]
    ours = results.get(f"{name}, tensorshare", lambda: in_fresh_lab(jobs, results.folder))
    off = max(abs(told / true - 1) for told, true in zip(ours.reported, slowdowns(ours), strict=True))
    print(f"    tensorshare: {ours.seconds:.0f} s, {100 * best_s / ours.seconds:.0f}% of xargs -P {best}")
    print(*(f"    {note}" for note in ours.notes[:3]), sep="\n")
    results_of = {command: each["result"] for command, each in _by_command(ours).items()}
    differ = sum(results_of[command] != each["result"] for command, each in by_command.items())
    return [
        check("  sooner than in turn", in_turn_s / ours.seconds, "x", at_least=1),
        check("  our worst slowdown", max(slowdowns(ours)), "x", at_most=LIMIT * NOISE),
        check("  reported slowdowns are off by", 100 * off, "%", at_most=10),
        check("  results that differ from those in turn", differ, "", at_most=0),
    ]


def _by_command(batch: Batch) -> dict[tuple[str, ...], dict[str, Any]]:
    return {(Path(each["argv"][0]).name, *each["argv"][1:]): each for each in batch.accounts}


if __name__ == "__main__":
    sys.exit(main({name: partial(compare, name=name, jobs=jobs()) for name, jobs in CASES.items()}, __doc__))
