"""Chooses a run's best job by a metric, and says which jobs were left out of the choice."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tensorshare.core.errors import InputError
from tensorshare.core.records import ENDED, State

_MODES = dict.fromkeys("loss error err perplexity ppl mse rmse mae nll wer cer fid".split(), "min")  # noqa: SIM905
_MODES |= dict.fromkeys("accuracy acc auc auroc f1 recall precision reward bleu iou".split(), "max")  # noqa: SIM905
# Only these may follow a metric's own word. Any other could make it something else, as in "loss_scale".
_QUALIFIER = re.compile(
    r"train(ing)?|val(id(ation)?)?|test|eval|dev|best|last|final|mean|avg|average|total|ema|epoch|step"
    r"|macro|micro|weighted|score|rate|pct|percent|at|k|(top)?\d*"
)
# Any of these can turn a metric round, as in "neg_log_loss", "1-accuracy" and "drop_in_accuracy".
_REVERSES = re.compile(
    r"^-|^1(00)?\s*[-/]|(?<![a-z])(neg\w*|minus|inv(erse|erted)?|reciprocal|no[nt]?|without|delta|change|gap"
    r"|diff(erence)?|gain|drop|decrease|reduction|improvement|std|var(iance)?)(?![a-z])"
)
_DIVERGED, _NOT_ENDED = "diverged", "not ended"


class Choice(NamedTuple):
    """The best job's position, and a note on how it was chosen. `is_sound` is False if it has a flaw."""

    at: int
    note: str
    is_sound: bool


def flaw_of(state: State, last: Mapping[str, Any]) -> str:
    """Say why a job's last metrics cannot be taken for its result, or return "" if they can."""
    if any(_is_not_finite(value) and "min" in _modes_in(name) for name, value in last.items()):
        return _DIVERGED
    if state != "done":
        return state if state in ENDED else _NOT_ENDED
    return "pruned" if last.get("pruned") is True else ""


def choose(metric: str, mode: str | None, values: Sequence[Any], flaws: Sequence[str]) -> Choice:
    """Return the job with the best value, as `Run.best` describes. Each job has a value and a `flaw_of`."""
    mode = _mode_of(metric) if mode is None else mode
    if mode not in ("max", "min"):
        raise InputError(f'Say which {metric!r} is best, with mode="max" or mode="min" (or --mode).')
    usable = [at for at, v in enumerate(values) if isinstance(v, int | float) and not _is_not_finite(v)]
    ranks = {at: (flaws[at] == _DIVERGED, bool(flaws[at])) for at in usable}
    first = min(ranks.values(), default=None)
    compared = dict.fromkeys(at for at in usable if ranks[at] == first)
    reasons = Counter(
        _DIVERGED if _is_not_finite(value) else flaws[at] or "with no number for it"
        for at, value in enumerate(values)
        if at not in compared
    )
    left_out = ", ".join(f"{count:,} {reason}" for reason, count in reasons.items())
    if not compared:
        raise InputError(f"No job has a finite number for {metric!r}: {left_out}.")
    best = (max if mode == "max" else min)(compared, key=values.__getitem__)
    which = ("highest" if mode == "max" else "lowest") + f" {metric}" + " so far" * (_NOT_ENDED in flaws)
    note = f"The {which}, of {len(compared):,} of {len(values):,} jobs."
    note += f" Left out: {left_out}." * bool(reasons)
    if flaws[best]:
        note += f" No job has finished soundly with a number for it, not even this one ({flaws[best]})."
    return Choice(best, note, not flaws[best])


def _is_not_finite(value: object) -> bool:
    return isinstance(value, float) and not math.isfinite(value)


def _mode_of(metric: str) -> str | None:
    """Return "max" or "min" if a metric's name can mean nothing else, or else None."""
    name = _lowered(metric)
    own = next((word for word in reversed(re.split(r"[\W_]+", name)) if not _QUALIFIER.fullmatch(word)), "")
    return _MODES.get(own) if len(_modes_in(metric)) == 1 and not _REVERSES.search(name) else None


def _modes_in(metric: str) -> set[str]:
    """Return the direction of each well-known metric in a name, such as "min" for "loss_bbox"."""
    return {_MODES[word] for word in re.split(r"[\W_]+", _lowered(metric)) if word in _MODES}


def _lowered(metric: str) -> str:
    """Return a name in lower case, with "valLoss" as "val_loss"."""
    return re.sub(r"(?<=[a-z])(?=[A-Z][a-z]{2})", "_", metric).lower()
