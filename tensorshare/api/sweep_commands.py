"""Writes a sweep's values into its command, in the style that the script expects."""

import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from tensorshare.api.script_options import declared_options
from tensorshare.core.errors import InputError, warn_caller
from tensorshare.core.job import Job
from tensorshare.hook._tensorshare_files import OUT_MARK, OUT_VARIABLE
from tensorshare.runtime.keeper.launch import QUOTED

OUT = "{out}"
STYLES = SPACED, JOINED, HYDRA = "--name value", "--name=value", "name=value"
_OPEN_F_STRING = re.compile(r"""\bf\\?["'][^"']*$""")
# Hydra reads these as they are: a plain word, an interpolation, or what is already a list, dict or quoted.
_HYDRA_LITERAL = re.compile(r"""([\w/:+.$%*@?|-]|\$\{[^{}]*\})+|\[.*\]|\{.*\}|'.*'|".*\"""", re.ASCII)


class CommandWriter:
    """Makes the command of each configuration of a sweep.

    A truth value or a list is passed as one word, such as `--amp True`, unless `flags`, `lists` or the script
    says otherwise. Where none of them says anything, a warning tells how to choose.
    """

    def __init__(
        self,
        template: Job,
        configurations: Sequence[Mapping[str, Any]],
        style: str | None,
        flags: Collection[str] | None,
        lists: Collection[str] | None,
    ) -> None:
        self._cmd, self._style = template.cmd, HYDRA if style == "hydra" else style or SPACED
        if self._style not in STYLES:
            raise InputError(f"style must be one of {', '.join(map(repr, STYLES))}, not {style!r}.")
        keys = dict.fromkeys(key for each in configurations for key in each)
        # ${name} is left to the shell.
        self._slot = re.compile(rf"(?<!\$)\{{(?P<key>{'|'.join(map(re.escape, [*keys, 'out']))})\}}")
        text = self._cmd if isinstance(self._cmd, str) else "\0".join(self._cmd)
        self._placed = keys.keys() & self._slot.findall(text)
        self._kinds = dict.fromkeys(flags or (), "flag") | dict.fromkeys(lists or (), "list")
        if self._style == HYDRA and self._kinds:
            raise InputError(
                "flags and lists are not for Hydra's style, which writes amp=true and layers=[8,8]."
            )
        if self._style != HYDRA:
            added = [
                (key, value)
                for each in configurations
                for key, value in each.items()
                if key not in self._placed and key not in self._kinds
            ]
            switches = {key: None for key, value in added if flags is None and _is_switch(value)}
            sequences = {key: None for key, value in added if lists is None and _is_list(value)}
            if switches or sequences:
                self._ask_script(template, switches, sequences)

    def _ask_script(self, template: Job, switches: Collection[str], sequences: Collection[str]) -> None:
        declared = declared_options(template)
        self._kinds |= {key: declared[key] for key in switches if declared.get(key) in ("flag", "negatable")}
        self._kinds |= {key: "list" for key in sequences if declared.get(key) == "list"}
        for key in switches:
            if declared.get(key) == "bool":
                warn_caller(f"The script reads --{key} with type=bool, which takes the word False as true.")
            elif key not in declared:
                warn_caller(
                    f"The sweep passes --{key} True or False. If the script takes a bare --{key}, give "
                    f"flags={key!r} or --flags {key}. If it takes the word, give flags=() or --flags ''."
                )
        for key in (key for key in sequences if key not in declared):
            warn_caller(
                f"The sweep passes each list for --{key} as one word. If the script takes --{key} 1 2, give "
                f"lists={key!r} or --lists {key}. If it takes one word, give lists=() or --lists ''."
            )

    def command(self, chosen: Mapping[str, Any]) -> str | list[str]:
        """Return the command with each `{name}` replaced by its value, and the other values added."""
        for key in self._placed - chosen.keys():
            raise InputError(f"The command has {{{key}}}, and the configuration {dict(chosen)} has no {key}.")
        added = [key for key in chosen if key not in self._placed]
        words = [word for key in added for word in self._added(key, chosen[key])]
        values = {key: self._placed_words(key, chosen[key]) for key in self._placed}
        if not isinstance(self._cmd, str):
            return [*(each for word in self._cmd for each in self._fill_word(word, values)), *words]
        if added and re.search(r"[|;&#<>]", re.sub(QUOTED, "", self._cmd.rpartition("&&")[2])):
            raise InputError(
                f"Write {{{added[0]}}} where it belongs in the command: its end is not a safe place."
            )

        def fill(found: re.Match[str]) -> str:
            if found["key"]:
                return (
                    " ".join(map(_quoted, _words_for(found, values) or []))
                    if _is_slot(found, values)
                    else found[0]
                )
            quote = found[0][0]  # Within quotes, close them, give the value, and open them again.
            return self._slot.sub(
                lambda m: (
                    f"{quote}{_quoted(' '.join(_words_for(m, values)))}{quote}"
                    if _is_slot(m, values)
                    else m[0]
                ),
                found[0],
            )

        line = re.sub(f"{QUOTED}|{self._slot.pattern}", fill, self._cmd)
        return " ".join([line.rstrip(), *map(_quoted, words)])

    def _fill_word(self, word: str, values: Mapping[str, list[str]]) -> list[str]:
        if (whole := self._slot.fullmatch(word)) and _is_slot(whole, values):
            return _words_for(whole, values)
        return [
            self._slot.sub(lambda m: " ".join(_words_for(m, values)) if _is_slot(m, values) else m[0], word)
        ]

    def _placed_words(self, key: str, value: Any) -> list[str]:
        """Return the words that take the place of `{key}`."""
        if self._kinds.get(key) == "flag":
            return self._added(key, value)
        if self._kinds.get(key) == "list":
            return list(map(_text, value if _is_list(value) else [value]))
        return [_hydra_text(value) if self._style == HYDRA and _is_list(value) else _text(value)]

    def _added(self, key: str, value: Any) -> list[str]:
        """Return the words that add a parameter at the end of the command."""
        kind = self._kinds.get(key)
        if kind in ("flag", "negatable"):
            if (truth := str(value).lower()) not in ("true", "false", "1", "0", "none"):
                raise InputError(f"{key} is a flag, so its values must be True or False, not {value!r}.")
            is_off = truth in ("false", "0")
            return [f"--{key}"] if truth in ("true", "1") else [f"--no-{key}"] * (is_off and kind != "flag")
        if kind == "list":
            return [] if value is None else [f"--{key}", *self._placed_words(key, value)]
        if self._style == HYDRA:
            return [f"{key}={_hydra_text(value)}"]
        return [f"--{key}", _text(value)] if self._style == SPACED else [f"--{key}={_text(value)}"]


def _is_truth_value(value: Any) -> bool:
    return isinstance(value, bool) or (type(value).__name__ == "bool" and hasattr(value, "item"))


def _is_switch(value: Any) -> bool:
    return _is_truth_value(value) or (isinstance(value, str) and value.lower() in ("true", "false"))


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) == 1


def _is_slot(found: re.Match[str], values: Mapping[str, list[str]]) -> bool:
    """Tell whether to fill a `{name}`. An `{out}` in an f-string of `python -c` is that code's own."""
    return found["key"] in values or not _OPEN_F_STRING.search(found.string, 0, found.start())


def _words_for(found: re.Match[str], values: Mapping[str, list[str]]) -> list[str]:
    return values.get(found["key"], [OUT_MARK])


def _text(value: Any) -> str:
    return str(value).replace(OUT, OUT_MARK)


def _quoted(word: str) -> str:
    """Quote a word for the shell, which is left to fill in the output folder."""
    if OUT_MARK not in word:
        return shlex.quote(word)
    return f'"${OUT_VARIABLE}"'.join(part and shlex.quote(part) for part in word.split(OUT_MARK))


def _hydra_text(value: Any) -> str:
    """Write a value in the grammar of Hydra's overrides."""
    if value is None or _is_truth_value(value):
        return "null" if value is None else str(value).lower()
    if _is_list(value):
        return f"[{','.join(map(_hydra_text, value))}]"
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_hydra_text(each)}" for key, each in value.items()) + "}"
    text = _text(value)
    if OUT_MARK not in text and _HYDRA_LITERAL.fullmatch(text):
        return text
    # Within quotes, backslashes are doubled only before a quote.
    return "'" + re.sub(r"(\\*)('|\Z)", lambda m: 2 * m[1] + "\\'" * len(m[2]), text) + "'"
