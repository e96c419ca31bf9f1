"""What a metric's name says: which way is better, and which of a run's metrics a user means by it."""

import functools
import re
from collections.abc import Iterable, Mapping

from tensorshare.core.errors import InputError

_MODES = dict.fromkeys("loss error perplexity mse rmse mae nll wer cer fid".split(), "min")  # noqa: SIM905
_MODES |= dict.fromkeys("accuracy auc auroc f1 recall precision reward bleu iou".split(), "max")  # noqa: SIM905
_OTHER_METRICS = {
    "score",
    "metric",
    "return",
    "objective",
    "map",
    "miou",
    "dice",
    "psnr",
    "ssim",
    "r2",
    "bpc",
}
SPLITS = ("train", "val", "test", "eval", "dev")
_SYNONYMS = {
    **dict.fromkeys(("valid", "validation", "validating", "validate"), "val"),
    **dict.fromkeys(("evaluation", "evaluating", "evaluate"), "eval"),
    **dict.fromkeys(("avg", "average"), "mean"),
    **{"training": "train", "testing": "test", "acc": "accuracy", "err": "error", "ppl": "perplexity"},
}
# Only these may follow a metric's own word. Any other could make it something else, as in "loss_scale".
_QUALIFIER = re.compile(
    rf"{'|'.join(SPLITS)}|best|last|final|mean|total|ema|epoch|step"
    r"|macro|micro|weighted|score|rate|pct|percent|at|k|top|\d*"
)
# Any of these can turn a metric round, as in "neg_log_loss", "1-accuracy" and "drop_in_accuracy".
_REVERSES = re.compile(
    r"^-|^1(00)?\s*[-/]|(?<![a-z])(neg\w*|minus|inv(erse|erted)?|reciprocal|no[nt]?|without|delta|change|gap"
    r"|diff(erence)?|gain|drop|decrease|reduction|improvement|std|var(iance)?)(?![a-z])"
)
_MOST_LISTED = 30


@functools.lru_cache(maxsize=4096)
def words_of(name: str) -> tuple[str, ...]:
    """Return a name's words in one spelling, so that "valid Acc@1" and "val_accuracy_1" have the same."""
    parted = re.sub(r"(?<=[a-z]{3})(?=\d)", "_", _lowered(name))
    return tuple(_SYNONYMS.get(word, word) for word in re.split(r"[\W_]+", parted) if word)


def is_well_known(name: str) -> bool:
    """Tell whether a name has the word of a well-known metric in it, as "val_loss" does."""
    return any(word in _MODES or word in _OTHER_METRICS for word in words_of(name))


def modes_in(name: str) -> set[str]:
    """Return the direction of each well-known metric in a name, such as "min" for "loss_bbox"."""
    return {_MODES[word] for word in words_of(name) if word in _MODES}


def mode_of(name: str) -> str | None:
    """Return "max" or "min" if a metric's name can mean nothing else, or else None."""
    own = next((word for word in reversed(words_of(name)) if not _QUALIFIER.fullmatch(word)), "")
    return _MODES.get(own) if len(modes_in(name)) == 1 and not _REVERSES.search(_lowered(name)) else None


def by_interest(names: Iterable[str], wanted: str | None = None) -> list[str]:
    """Sort metrics by how likely a user is to compare by them. One chooses by validation, and not by test."""

    def rank(name: str) -> tuple[bool, ...]:
        words = _word_set(name, loosely=True)
        is_wanted = bool(wanted) and _word_set(wanted or "", loosely=True) <= words
        held_out = ("val" not in words, "test" not in words, "train" in words)
        return (not is_wanted, not is_well_known(name), *held_out, mode_of(name) != "max", not mode_of(name))

    return sorted(names, key=rank)


def checked_mode(name: str, mode: object) -> str:
    """Return the direction that a user gave, or else the name's own. Raise `InputError` if it has none."""
    if (mode := mode_of(name) if mode is None else mode) not in ("max", "min"):
        raise InputError(f'Say which {name!r} is best, with mode="max" or mode="min" (or --mode).')
    return str(mode)


def resolve(wanted: object, known: Mapping[str, str]) -> str:
    """Return the metric that a user means: that of this very name, or the only one that the words fit.

    Args:
        known: By each metric's name, its full name, which also has the label of the lines that printed it.

    Raises:
        InputError: No metric fits, or several do.
    """
    if not isinstance(wanted, str):
        raise InputError(
            f"Give the name of a metric, such as {next(iter(by_interest(known)), 'val_loss')!r}."
        )
    if wanted in known:
        return wanted
    for loosely in (False, True):
        words = _word_set(wanted, loosely)
        same = [name for name, full in known.items() if _word_set(full, loosely) == words]
        wider = [n for n, full in known.items() if words and words < _word_set(full, loosely)]
        found = [name for name in same or wider if _is_like(name, wanted)]
        if len(found) == 1:
            return found[0]
        if found:
            raise InputError(f"{wanted!r} could mean {' or '.join(map(repr, found))}. Name one of them.")
    listed = ", ".join(list(known)[:_MOST_LISTED]) + ", ..." * (len(known) > _MOST_LISTED)
    raise InputError(
        f"This run has no metric {wanted!r} so far. {f'It has {listed}. ' * bool(known)}"
        "If the jobs print it in an unusual way, give its pattern with metrics= (or --metrics)."
    )


def _word_set(name: str, loosely: bool) -> set[str]:
    """Return a name's words. Taken loosely, "eval" and "dev" are other words for "val"."""
    return {"val" if loosely and word in ("eval", "dev") else word for word in words_of(name)}


def _is_like(name: str, wanted: str) -> bool:
    """Tell whether a name's further words leave it the same kind of metric, unlike those of "loss_scale"."""
    return mode_of(wanted) in (None, mode_of(name))


def _lowered(name: str) -> str:
    """Return a name in lower case, with "valLoss" as "val_loss"."""
    return re.sub(r"(?<=[a-z])(?=[A-Z][a-z]{2})", "_", name).lower()
