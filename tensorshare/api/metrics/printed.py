"""Finds the named numbers in a line that a script has printed, with no pattern.

A line's *shape* is its text without the numbers. A log has few shapes, so each is parsed only once.
A *label* is a word such as "Test" that stands apart from a name, and tells two kinds of line apart.
"""

import functools
import re
from collections import Counter
from itertools import pairwise
from typing import NamedTuple

from tensorshare.api.metrics.names import SPLITS, is_well_known, words_of
from tensorshare.api.metrics.numbers import CALL, NUMBER, OPENING, number
from tensorshare.core.secrets import is_secret

_LONGEST_LINE, _LONGEST_LEAD, _MOST_WORDS = 20_000, 120, 4
# Digits that are a part of a name, as in "top1", "acc@5", "top-1" and "top 5", are no number.
_NUMBER = re.compile(rf"(?=[-+\u2212.\dnNiI])(?<![\w@.])(?<!\w-)(?<![Tt]op )({NUMBER})")
_WORD = r"[^\W\d](?:[\w@./+-]*\w)?"
# This matches what leads up to a value: a name, a remark such as "(%)", and the link between name and value.
_LEAD = re.compile(
    r"""(?:(?P<quote>["'])(?P<key>[^"']{1,60})(?P=quote)"""
    rf"|(?<![\w@./])(?P<words>{_WORD}(?: (?!{CALL})\w[\w@./+-]*)*))?"
    rf"(?P<remark> ?\([^()]{{1,12}}\))?(?P<link>\s*(?:[:=]|-?->|=>|\u2192)\s*|\s+)"
    rf"(?P<bracket>\[\s*)?{OPENING}\Z"
)
_ONE_ROW = re.compile(r"\s*[|\u2502][^|\u2502]+[|\u2502]\s*")  # An example is "| reward | 21.5 |".
_SEPARATOR = re.compile(r"[,;|\t\]}]| - ")
# What follows a number shows it to be no value if it is a bar, a line of a file, or a word such as "7b".
_NO_VALUE = re.compile(r"%\s*\||:\S|(?!(?:[mu]?s|sec|min|h|x|dB|[MG]i?B)\b)[^\W\d]")
_NO_METRICS = re.compile(r"""\w(?:Warning|Error|Exception):|^tensorshare: |^\s*File ["']""")
_IN_CALL = re.compile(r"\b[A-Z]\w\w+\((?:[^()]|\([^()]*\))*\Z")  # Examples are Namespace( and Linear(.
_STEPS = ("step", "iter", "iteration", "it", "update", "episode", "round", "epoch", "ep", "batch")
_LABELS = (*SPLITS, "class", "fold", "task")
_VERBS = {"is", "was", "of", "reached", "equals"}
_PREPOSITIONS = {"on", "of", "at", "for", "in", "after", "over", "across"}
# A name begins after the last of these words.
_STOP_WORDS = {*_VERBS, *_PREPOSITIONS, "the", "an", "and", "with", "has", "got", "to", "from", "by", "than"}
_STOP_WORDS |= {"info", "debug", "warning", "done", "finished", "took"}
_UNITS = {"s", "ms", "sec", "seconds", "batches", "steps", "epochs", "iterations"}  # So it does after these.
_FILLERS = {"set", "data", "dataset", "split", "images", "samples", "examples", "model", "network", "end"}


class _Field(NamedTuple):
    """A named number of a shape.

    Attributes:
        at: Which of the line's numbers it is.
        key: Its label and its name, with a tab between them.
        is_fraction: True if a slash and a further number follow it.
        is_doubtful: True if it could be a number in a sentence, as in "Using 4", unless it has decimals.
    """

    at: int
    key: str
    is_fraction: bool
    is_doubtful: bool


def values_in(line: str) -> list[tuple[str, float | None, float]]:
    """Return the key, the step if the line has one, and the value of each named number in a line."""
    parts = _NUMBER.split(line) if len(line) <= _LONGEST_LINE else ()
    if len(parts) < 2:
        return []
    step_at, fields = _parsed(tuple(parts[::2]))
    step, found = None if step_at is None else number(parts[2 * step_at + 1]), []
    for at, key, is_fraction, is_doubtful in fields:
        text = parts[2 * at + 1]
        if is_doubtful and "." not in text and "e" not in text and "n" not in text:
            continue
        value = number(text)
        if is_fraction and text.isdigit() and (whole := number(parts[2 * at + 3])) >= max(value, 1):
            value /= whole
        found.append((key, step, value))
    return found


@functools.lru_cache(maxsize=8192)
def _parsed(shape: tuple[str, ...]) -> tuple[int | None, list[_Field]]:
    """Return which number of a shape is its step, if any, and the shape's fields."""
    if _NO_METRICS.search("0".join(shape)):
        return None, []
    if len(shape) == 2 and _ONE_ROW.fullmatch(shape[0]):
        shape = (re.sub(r"\s*[|\u2502]\s*\Z", "=", shape[0]), shape[1])
    line = _Line()
    for at, (before, after) in enumerate(pairwise(shape)):
        line.read(at, re.sub(r"^[\w/%]+", "", before) if at else before, after)  # That drops a number's unit.
    # A line's only label also holds for the values before it, as in {"loss": 0.3, "split": "val"}.
    labels = {*line.loose_labels, *_labels_in(shape[-1])}
    whole_line = labels.pop() if len(labels) == 1 else ""
    fields, seen = [], Counter[str]()
    for at, label, name, is_doubtful in line.named:
        key = f"{'' if label is None else label or whole_line}\t{name}"
        seen[key] += 1
        key += f" {seen[key]}" * (seen[key] > 1)
        fields.append(_Field(at, key, shape[at + 1] == "/" and at + 2 < len(shape), is_doubtful))
    return next((line.steps[kind] for kind in _STEPS if kind in line.steps), None), fields


class _Line:
    """Reads a shape from left to right.

    Attributes:
        steps: By its word, such as "epoch", the position of each number that counts progress.
        named: For each value: its position, its label or None if it takes none, its name, and `is_doubtful`.
        loose_labels: The labels that are no part of a name.
    """

    def __init__(self) -> None:
        self.steps: dict[str, int] = {}
        self.named: list[tuple[int, str | None, str, bool]] = []
        self.loose_labels: set[str] = set()
        self._text = self._clause = ""  # The second is the text since the last value or separator.
        self._label = self._subject = ""  # The second is a metric that has been named, and awaits its value.

    def read(self, at: int, before: str, after: str) -> None:
        """Take in the number at this position, given the text on each side of it."""
        self._text = f"{self._text} {before}"[-10 * _LONGEST_LEAD :]
        *closed, self._clause = _SEPARATOR.split(f"{self._clause} {before}"[-2 * _LONGEST_LEAD :])
        lead = _LEAD.search(before[-_LONGEST_LEAD:])
        name, is_sure = _name_of(lead) if lead else ("", False)
        labels, words = _labels_in(before), words_of(name)
        self._label = (labels or [self._label])[-1]
        self.loose_labels.update(each for each in labels if each not in words)
        self._subject = _subject_of(self._clause) or self._subject
        if _is_step(name):
            self.steps.setdefault(words[-1], at)
            return
        if is_sure and (described := _described(self._clause)):
            name = described
        elif self._subject and set(words) <= set(SPLITS) and (words or (is_sure and not closed)):
            name = self._subject  # Examples are "loss: train=0.3, val=0.4" and "val acc epoch 3: 0.9".
        if name and not (lead and lead["bracket"]) and not _NO_VALUE.match(after):
            self._add(at, name, is_sure, after)

    def _add(self, at: int, name: str, is_sure: bool, after: str) -> None:
        is_known = is_well_known(name)
        if not is_known and (after == "/" or _is_no_metric(name, self._text)):
            return
        takes_label = is_known and set(words_of(name)).isdisjoint(_LABELS)
        self.named.append((at, self._label if takes_label else None, name, not (is_sure or is_known)))
        if is_sure or is_known:
            self._clause, self._subject = "", self._subject if name == self._subject else ""


def _is_step(name: str) -> bool:
    """Tell whether a name counts progress, as "global_step" does, and "best epoch" and "time/step" do not."""
    words = words_of(name)
    if not words or words[-1] not in _STEPS or {"best", "per", "time", "loss"} & {*words[-2:-1]}:
        return False
    return not re.search(r"[_/]", name) or words[0] in ("global", "train")


def _name_of(lead: re.Match[str]) -> tuple[str, bool]:
    """Return the name that leads up to a number, and whether it is surely that number's."""
    link = lead["link"]
    if lead["key"]:
        return lead["key"].strip().replace("\t", " "), bool(link.strip())
    words = (lead["words"] or "").split()
    if not words:
        return "", link.strip() in (":", "=")
    # Without a space, a colon may as well be that of "cuda:0".
    is_sure = bool(link.strip()) and link != ":"
    if words[-1].lower() in _VERBS and not link.strip():
        is_sure = words.pop().lower() != "of"
    for at in reversed(range(len(words))):
        if words[at].lower() in _STOP_WORDS or (words[at].lower() in _UNITS and words[at + 1 :]):
            words = words[at + 1 :]
            break
    remark = lead["remark"] or ""
    says_more = words and re.search(r"[^\W\d]", remark) and not _labels_in(remark)
    return " ".join(words[-_MOST_WORDS:]) + (remark if says_more else ""), is_sure


def _labels_in(text: str) -> list[str]:
    """Return the labels among a text's words. A part of a longer word, as in "train.py", is none."""
    alone = (words_of(word) for word in re.findall(_WORD, text[-4 * _LONGEST_LEAD :]))
    return [first for first, *rest in filter(None, alone) if first in _LABELS and all(map(str.isdigit, rest))]


def _subject_of(clause: str) -> str:
    """Return the last well-known metric that a clause names."""
    return next((word for word in reversed(re.findall(_WORD, clause)) if is_well_known(word)), "")


def _described(clause: str) -> str:
    """Return the name in a clause such as "Accuracy of the network on the test set:", or else ""."""
    words = re.findall(_WORD, clause)
    at = next((at for at, word in enumerate(words[:-1]) if is_well_known(word)), None)
    if at is None or words[at + 1].lower() not in _PREPOSITIONS or any(map(is_well_known, words[at + 1 :])):
        return ""
    left_out = {*_STOP_WORDS, *_FILLERS, *_STEPS, *_LABELS}
    kept = [word for word in words[max(0, at - 1) :] if not left_out.issuperset(words_of(word))]
    return " ".join(kept[:_MOST_WORDS])


def _is_no_metric(name: str, earlier: str) -> bool:
    """Tell whether a name is that of a file or a secret, or of an argument in an object's description."""
    return bool(re.search(r"\.(py|sh|cc|cpp)$", name) or _IN_CALL.search(earlier)) or is_secret(
        name, "1" * 32
    )
