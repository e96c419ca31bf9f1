"""A search's space: the distribution of each parameter, in a form that JSON can hold and needs no Optuna."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from tensorshare.core.arguments import listed
from tensorshare.core.errors import InputError

_CALL = re.compile(
    r"\s*(?P<kind>(log_?)?uniform|(rand|log)?int|normal|choice|range|interval)\s*\((?P<ends>.*)\)\s*"
)
WHOLE_NUMBERS = re.compile(r"(-?\d{1,18})\.\.(-?\d{1,18})")  # An example is 0..2, which has both of its ends.
_MOST_CHOICES = 1000
_KINDS = {"uniform": ("float", False), "loguniform": ("float", True), "int": ("int", False)}


class Range(NamedTuple):
    """The values of one parameter, from `low` to `high`. Those of a choice are the positions in its list."""

    kind: str  # It is "float", "int" or "choice".
    low: float
    high: float
    log: bool = False
    step: float | None = None

    def sample(self, trial: Any, name: str) -> Any:
        """Ask one of Optuna's trials for a value."""
        if self.kind == "choice":
            return trial.suggest_categorical(name, list(range(int(self.high) + 1)))
        if self.kind == "int":
            return trial.suggest_int(name, int(self.low), int(self.high), step=self.step or 1, log=self.log)
        return trial.suggest_float(name, self.low, self.high, step=self.step, log=self.log)


def is_distribution(value: object) -> bool:
    """Tell whether a value is one of Optuna's distributions, or text such as "uniform(0, 1)"."""
    if isinstance(value, str):
        return bool((call := _CALL.fullmatch(value)) and call["kind"] in _KINDS and "," in call["ends"])
    return type(value).__module__ == "optuna.distributions"


def is_range(text: str) -> bool:
    """Tell whether text in a search's space is meant as a distribution, even if it is misspelt."""
    return bool(_CALL.fullmatch(text) or WHOLE_NUMBERS.fullmatch(text))


def read_space(space: object) -> tuple[dict[str, Range], dict[str, list[Any]]]:
    """Return each parameter's range, and the values of those that are choices.

    Raises:
        InputError: The space or one of its distributions cannot be used.
    """
    if not (isinstance(space, Mapping) and space and all(isinstance(key, str) and key for key in space)):
        raise InputError(
            "space must map names to distributions or lists, such as {'lr': 'loguniform(1e-4, 1)', "
            f"'model': ['a', 'b']}}, not {space!r:.200}."
        )
    if "trial" in space:
        raise InputError("A search numbers its jobs under the name 'trial'. Call that parameter otherwise.")
    ranges, choices = {}, {}
    for name, given in space.items():
        if isinstance(given, str) and is_range(given):
            ranges[name] = _of_text(name, given)
        elif is_distribution(given) and not hasattr(given, "choices"):
            kind, step = type(given).__name__, getattr(given, "step", getattr(given, "q", None))
            is_log = getattr(given, "log", "Log" in kind)
            ranges[name] = Range("int" if "Int" in kind else "float", given.low, given.high, is_log, step)
        else:
            choices[name] = listed(f"The space's {name}", given.choices if is_distribution(given) else given)
            if len(choices[name]) > _MOST_CHOICES:
                raise InputError(
                    f"{name} has over {_MOST_CHOICES:,} choices. For numbers, write 'int(a, b)'."
                )
            ranges[name] = Range("choice", 0, len(choices[name]) - 1)
    return ranges, choices


def _of_text(name: str, text: str) -> Range:
    call = _CALL.fullmatch(WHOLE_NUMBERS.sub(r"int(\1,\2)", text) if WHOLE_NUMBERS.fullmatch(text) else text)
    with suppress(KeyError, ValueError):
        assert call is not None
        (kind, is_log), (low, high) = _KINDS[call["kind"]], map(float, call["ends"].split(","))
        is_whole = kind == "float" or (low.is_integer() and high.is_integer())
        if math.isfinite(high - low) and low <= high and is_whole and (low > 0 or not is_log):
            return Range(kind, low, high, is_log)
    raise InputError(
        f"{name} cannot be {text!r}. A distribution is uniform(a, b), loguniform(a, b) with a above 0, or "
        "int(a, b) with whole numbers. Each needs a <= b."
    )
