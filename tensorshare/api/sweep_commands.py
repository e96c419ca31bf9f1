"""Writes a sweep's values into its command, in the style that the script expects."""

import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

from tensorshare.api.script_options import Option, read_script
from tensorshare.api.shell_places import HOLE, Place, drops_arguments, places_in
from tensorshare.api.sweep_values import hydra_text, is_list, text_of, truth_of, word_of
from tensorshare.core.errors import InputError, warn_caller
from tensorshare.core.job import Job
from tensorshare.hook._tensorshare_files import MARKS, OUT_MARK
from tensorshare.runtime.keeper.launch import QUOTED

STYLES = SPACED, JOINED, HYDRA = "--name value", "--name=value", "name=value"
_OPEN_F_STRING = re.compile(r"""\bf\\?["']+[^"']*$""")
_MARK = re.compile(f"({'|'.join(map(re.escape, MARKS))})")
_LOOKS_LIKE_OPTION = re.compile(r"-(?!\d*\.?\d+\Z).", re.DOTALL)
# This matches what may lead up to a value: an option, or the key of one of Hydra's overrides.
_LEAD = (
    r"(?<!\S)(?:(?P<option>--?[A-Za-z][\w.-]*)(?P<gap>=|[ \t]+)"
    r"""|(?P<setting>[+~]*[a-z_][\w./@]*=|["'][+~]*[a-z_][\w./@]*=(?!["'])))"""
    r"""(?P<quote>["']?)(?=\{[^{}]*\}(?P=quote)(?![^\s;&|)'"]))"""
)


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
        snapshot: str = "",
    ) -> None:
        self._script = read_script(template, snapshot)
        self._style = HYDRA if style == "hydra" else style or (HYDRA if self._script.uses_hydra else SPACED)
        if self._style not in STYLES:
            raise InputError(f"style must be one of {', '.join(map(repr, STYLES))}, not {style!r}.")
        if self._style == HYDRA and (flags or lists):
            raise InputError(
                "flags and lists are not for Hydra's style, which writes amp=true and layers=[8,8]."
            )
        self._flags, self._lists, self._warned = flags, lists, set[str]()
        keys = dict.fromkeys(key for each in configurations for key in each)
        # ${name} is left to the shell.
        self._slot = re.compile(rf"(?<!\$)\{{(?P<key>{'|'.join(map(re.escape, [*keys, 'out']))})\}}")
        self._led_slot = re.compile(rf"(?:{_LEAD})?{self._slot.pattern}(?(quote)(?P=quote))")
        # A list of words is handled as the line that would give those words.
        self._in_shell, bare = isinstance(template.cmd, str), rf"([\w.+/@-]+=)?{self._slot.pattern}"
        if isinstance(template.cmd, str):
            self._line = template.cmd.rstrip()
        else:
            self._line = " ".join(w if re.fullmatch(bare, w) else shlex.quote(w) for w in template.cmd)
        self._placed = keys.keys() & self._slot.findall(HOLE.join([self._line, *template.env.values()]))
        for key in [key for key in keys if key not in self._placed][:1]:
            self._check_end(key)

    def _check_end(self, key: str) -> None:
        """Raise `InputError` unless words that are added at the command's end would reach its script."""
        last = re.sub(QUOTED, "", self._line).rpartition("&&")[2]
        is_safe = not re.search(r"[|;&#<>]", last)
        with suppress(ValueError):  # The shell reports a quote that is not closed.
            words = shlex.split(self._line)
            start = max((at for at, word in enumerate(words) if word == "&&"), default=0)
            is_safe &= not drops_arguments(words[start:])
        if not is_safe:
            raise InputError(f"Write {{{key}}} where it belongs in the command: its end is not a safe place.")

    def command(self, chosen: Mapping[str, Any]) -> str | list[str]:
        """Return the command with each `{name}` replaced by its value, and the other values added."""
        for key in self._placed - chosen.keys():
            raise InputError(f"The command has {{{key}}}, and the configuration {dict(chosen)} has no {key}.")
        holes: list[tuple[str, list[str]]] = []  # This has each hole's parameter and words.

        def mark(found: re.Match[str]) -> str:
            key = found["key"]
            value = chosen[key] if key in self._placed else OUT_MARK
            if isinstance(value, str) and value in MARKS and is_in_f_string(found):
                return found[0]
            text, words = self._at_slot(found, value)
            holes.extend([(key, words)] * text.count(HOLE))
            return text

        line = self._led_slot.sub(mark, self._line)
        for key in chosen:
            if key not in self._placed and (words := self._added(key, chosen[key])):
                line += f" {HOLE}"
                holes.append((key, words))
        texts = [self._written(*hole, place) for hole, place in zip(holes, places_in(line), strict=True)]
        line = "".join(part + text for part, text in zip(line.split(HOLE), [*texts, ""], strict=True))
        return line if self._in_shell else shlex.split(line)

    def _written(self, key: str, words: list[str], place: Place) -> str:
        """Return the text that gives these words at a place, or refuse them if none does."""
        for word in words:
            if place.allowed and not place.allowed.fullmatch(_MARK.sub("out", word)):
                raise InputError(
                    f"The value {key}={word!r:.200} would be read as code where the command puts it. "
                    f"Make {{{key}}} an argument of the script itself, or pass it in a variable, as in "
                    f"VALUE={{{key}}} python -c '...'."
                )
        for depth, quote in reversed(list(enumerate(place.quotes))):
            quoted = _quoted if self._in_shell and not depth else shlex.quote
            # Within quotes, close them, give the value, and open them again.
            words = [quote + quoted(" ".join(words)) + quote if quote else " ".join(map(quoted, words))]
        return " ".join(words)

    def _at_slot(self, found: re.Match[str], value: Any) -> tuple[str, list[str]]:
        """Return what replaces a `{name}` and its lead, with a hole for the value, and the value's words."""
        key, name = found["key"], found["option"]
        marked = found[0].replace(f"{{{key}}}", HOLE)
        if key in (self._flags or ()):
            return marked, self._added(key, value)
        if self._style == HYDRA and (found["setting"] or is_list(value)):
            return marked, [hydra_text(value)]
        option = self._script.options.get(name)
        if name and key in self._placed and _takes(name, option, key, value):
            words = self._with_option(key, option, name, value, found["gap"] == "=")
            is_pair = len(words) == 2 and words[0] == name
            return (marked, words[1:]) if is_pair else (HOLE, words)
        if key in (self._lists or ()):
            return marked, list(map(word_of, value if is_list(value) else [value]))
        start = found.start("key") - 1
        is_whole = found.string[start - 1 : start].isspace() and not found.string[found.end() :][:1].strip()
        return marked, [word_of(value) if is_whole else text_of(value)]

    def _added(self, key: str, value: Any) -> list[str]:
        """Return the words that add a parameter at the end of the command."""
        if self._style == HYDRA:
            return [f"{key}={hydra_text(value)}"]
        option = self._script.option(key)
        name = option.name if option else f"--{key}"
        if key in (self._flags or ()):
            return _switched(key, {True: [name], False: []}, value)
        if self._flags is None and option and option.kind == "flag":
            return _switched(key, option.switches, value)
        if not (option and option.kind):
            self._warn_of_guess(key, value)
        return self._with_option(key, option, name, value, self._style == JOINED)

    def _with_option(self, key: str, option: Option | None, name: str, value: Any, joined: bool) -> list[str]:
        """Return an option's name and its value, as the words from which the script reads that value."""
        kind = option.kind if option else None
        if value is None and self._is_left_out(key, option, name):
            return []
        if key in (self._lists or ()) or (self._lists is None and kind == "list" and is_list(value)):
            return [name, *map(word_of, value if is_list(value) else [value])]
        if self._lists is None and kind == "repeated" and is_list(value):
            return [word for each in value for word in self._with_option(key, None, name, each, joined)]
        as_json = bool(option and re.search("json|yaml", option.reader))
        # argparse's type=bool takes any text as true, but for the empty one.
        text = "" if kind == "bool" and truth_of(value) is False else text_of(value, as_json)
        word = text if joined or not text else word_of(value, as_json)
        # A shell script reads its own options, and seldom knows the joined form.
        if joined or (_LOOKS_LIKE_OPTION.match(word) and not re.search(r"\.sh\b", self._line)):
            return [f"{name}={text}" if joined or len(name) > 2 else name + text]
        return [name, word]

    def _is_left_out(self, key: str, option: Option | None, name: str) -> bool:
        """Tell whether None is passed by leaving its option out, and not as the word None."""
        if option and option.default == "None":
            return True
        if self._script.reads_none(option):
            return False
        if option:
            raise InputError(
                f"{key} cannot be None: the script's {name} is {option.default} when it is left out, and "
                "does not read the word None. Make None its default, or give the text 'None' instead."
            )
        self._warn(f"Where {key} is None, the sweep leaves {name} out. For the word, give the text 'None'.")
        return True

    def _warn_of_guess(self, key: str, value: Any) -> None:
        if self._flags is None and truth_of(value) is not None:
            self._warn(
                f"The sweep passes --{key} True or False. If the script takes a bare --{key}, give "
                f"flags={key!r} or --flags {key}. If it takes the word, give flags=() or --flags ''."
            )
        if self._lists is None and is_list(value):
            self._warn(
                f"The sweep passes each list for --{key} as one word. If the script takes --{key} 1 2, give "
                f"lists={key!r} or --lists {key}. If it takes one word, give lists=() or --lists ''."
            )

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warn_caller(message)


def environment(env: Mapping[str, str], chosen: Mapping[str, Any]) -> dict[str, str]:
    """Return `env` with each `{name}` replaced by its value. A variable that is None is left out."""
    values = {f"{{{key}}}": value for key, value in {"out": OUT_MARK, **chosen}.items()}
    slot = rf"(?<!\$)({'|'.join(map(re.escape, values))})"
    return {
        name: re.sub(slot, lambda found: text_of(values[found[0]]), text)
        for name, text in env.items()
        if values.get(text, "") is not None
    }


def _takes(name: str, option: Option | None, key: str, value: Any) -> bool:
    """Tell whether the option before a `{name}` takes its value, which could also be an argument apart."""
    if option:
        return option.kind != "flag"
    return value is None or name.lstrip("-").replace("-", "_") == key.replace("-", "_")


def _switched(key: str, switches: Mapping[bool, Sequence[str]], value: Any) -> list[str]:
    """Return the words that give a flag this value. None leaves it out."""
    if value is None:
        return []
    if (truth := {"1": True, "0": False, "none": False}.get(str(value).lower(), truth_of(value))) is None:
        raise InputError(f"{key} is a flag, so its values must be True or False, not {value!r}.")
    if truth not in switches:
        raise InputError(f"{key} cannot be {truth}: it is {not truth} with or without the script's flag.")
    return list(switches[truth])


def _quoted(word: str) -> str:
    """Quote a word for the shell, which is left to fill in the job's folders."""
    parts = _MARK.split(word)
    return "".join(f'"${MARKS[p]}"' if p in MARKS else shlex.quote(p) for p in filter(None, parts)) or "''"


def is_in_f_string(slot: re.Match[str]) -> bool:
    """Tell whether a slot is in an f-string of `python -c`, which makes it that code's own."""
    return bool(_OPEN_F_STRING.search(slot.string, 0, slot.start("key")))
