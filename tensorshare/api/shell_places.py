"""Finds how a value must be written at each place of a shell line, so that it stays text.

A place is quoted once for each shell that reads it. In code that no shell of ours reads, such as that of
`ssh` or `python -c`, only characters that are harmless in any language may go.

shlex does not serve here: it knows no substitutions or here-documents, and drops which quotes were open.
"""

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

HOLE = "\0"  # This marks a place in a line. No command can hold it.
# These match the harmless text outside quotes, inside quotes, and where Python expects an expression.
PLAIN = re.compile(r"[\w@%+=:,./-]+")
PHRASE = re.compile(r"[\w@%+=:,./ ?!#~^*()\[\]-]*")
EXPRESSION = re.compile(r"[\w@%+=:,./-]+|[\[({]([\d.e+\-, :\[\](){}]|True|False|None|'[\w ./-]*')*[\])}]")

# These patterns are matched against a command's words so far, each followed by a space.
_AFTER_SCRIPT = re.compile(r"\.(py|sh) |python\S* (-\S+ )*-m ")
_SHELL_OPTION = re.compile(r"(^|[ /])(ba|da|z|k)?sh (-\S+ |pipefail )*-[a-z]*c[a-z]* (-\S+ )*$")
_PYTHON_OPTION = re.compile(r"python\S* (-\S+ )*-[A-Za-z]*c $")
_CODE_OPTION = re.compile(r" (-[a-z]*[ceS]|--(command|eval|wrap)|<<<) $")
# Nothing in its arguments shows that a program joins them into a line, and so these are known by name.
_JOINS_ARGUMENTS = re.compile(
    r"(\w+=\S* |(then|else|do|if|time|command|builtin|[!{]) )*(eval|let|trap|\[\[(?=.* -(eq|ne|[lg][te]) )) "
    r"|((?!\S+\.(py|sh) |\S*python)\S* )*?(\S*/)?(ssh|watch|parallel) "
)
_RUNS_INPUT = re.compile(r"(\S*/)?(((ba|da|z|k)?sh|python[\d.]*|sbatch)( -\S*)* $|(xargs|parallel|ssh|at) )")
_LOOKS_LIKE_COMMAND = re.compile(r"^(\S*[/=])?python[\d.]*\s|\.(py|sh)\s|\S\s+--\w")
_UNREAD = r"\$\{(?:[^{}]|\{[^{}]*\})*\}|\$\(\((?:[^()]|\([^()]*\))*\)\)|\$\[[^\]]*\]|\$\0"


class Place(NamedTuple):
    """How to write a value at one place.

    Attributes:
        quotes: The quote that is open, or "", for each shell that reads the place, from the outermost.
        allowed: What the value must match, or None if any text stays text here.
        substituted: True if the place is in a command whose output becomes part of a word.
    """

    quotes: tuple[str, ...] = ()
    allowed: re.Pattern[str] | None = None
    substituted: bool = False


class _Word(NamedTuple):
    """A word as the program gets it, with a `HOLE` for each of its places."""

    text: str
    places: list[Place]


@functools.lru_cache(maxsize=256)
def places_in(line: str) -> Sequence[Place]:
    """Return a place for each `HOLE` of a shell line, in order."""
    return _Reader(line).places()


def drops_arguments(words: Sequence[str]) -> bool:
    """Tell whether a command gives a shell a line that would never see any further arguments."""
    return any(
        _SHELL_OPTION.search(_spaced(words[:at])) and not re.search(r"^-|\$\{?[\d@*]", word)
        for at, word in enumerate(words)
    )


class _Reader:
    """Reads a line from left to right, as bash does."""

    def __init__(self, line: str) -> None:
        self._line, self._at = line, 0
        self._is_lost = False

    def places(self, in_substitution: bool = False) -> list[Place]:
        """Read to the end of the line, or of the substitution, and return the places on the way."""
        found: list[Place] = []
        pipeline: list[list[_Word]] = [[]]
        delimiters, depth = [], 0
        while self._at < len(self._line) and (depth >= 0 or not in_substitution):
            if self._take(r"([ \t]|\\\n)+"):
                continue
            if text := self._take(r"#[^\n]*|\(\(.*?\)\)"):
                pipeline[-1].append(_unread(text))
            elif self._take(r"<<(?!<)-?[ \t]*"):
                delimiters.append((delimiter := self._word()).text)
                pipeline[-1].append(_unread(delimiter.text))
            elif text := self._take(r"&?[<>]+[&|]?"):
                pipeline[-1].append(_Word(text, []))
            elif self._take(r"\|(?!\|)&?"):
                pipeline.append([])
            elif text := self._take(r"\|\||[;&()\n]"):
                found += _in_pipeline(pipeline)
                pipeline, depth = [[]], depth + (text == "(") - (text == ")")
                while text == "\n" and delimiters:
                    end = re.escape(delimiters.pop(0))
                    found += _unread(self._take(rf"([^\n]*\n)*?\t*{end}(\n|\Z)|.*")).places
            else:
                pipeline[-1].append(word := self._word())
                # The lone parentheses of a `case` hide where a substitution ends.
                self._is_lost |= in_substitution and word.text == "case"
        found += _in_pipeline(pipeline)
        return [Place(allowed=PLAIN)] * len(found) if self._is_lost else found

    def _word(self) -> _Word:
        parts, quote = [], ""
        while self._at < len(self._line) and (quote or self._line[self._at] not in " \t\n;&|()<>"):
            if self._take(HOLE):
                parts.append(_Word(HOLE, [Place((quote,))]))
            elif sign := self._take(quote or "['\"]"):
                quote = "" if quote else sign
            elif quote != "'" and (part := self._expansion(quote)):
                parts.append(part)
            else:
                parts.append(_Word(self._take("."), []))
        return _Word("".join(part.text for part in parts), [place for part in parts for place in part.places])

    def _expansion(self, quote: str) -> _Word | None:
        """Read an escape or an expansion, if one begins here."""
        if text := self._take(r'\\[$`"\\\n\0]' if quote else r"\\."):
            return _unread(text[1].strip("\n"))
        if text := self._take(_UNREAD if quote else rf"{_UNREAD}|\$'(\\.|[^'\\])*'"):
            return _unread(text)
        if self._take(r"\$\("):
            inner = self.places(in_substitution=True)
        elif text := self._take(r"`(\\.|[^`\\])*`"):
            inner = [place._replace(allowed=place.allowed or PHRASE) for place in places_in(text[1:-1])]
        else:
            return None
        return _Word("_" + HOLE * len(inner), [place._replace(substituted=True) for place in inner])

    def _take(self, pattern: str) -> str:
        """Return the text that matches here, if any, and move past it."""
        if found := re.compile(pattern, re.DOTALL).match(self._line, self._at):
            self._at = found.end()
        return found[0] if found else ""


def _unread(text: str) -> _Word:
    """Return a word for text in which quotes do not work as usual."""
    return _Word(
        "_" + HOLE * text.count(HOLE) if len(text) > 1 else text, [Place((), PLAIN)] * text.count(HOLE)
    )


def _spaced(words: Sequence[str]) -> str:
    return "".join(re.sub(r"\s", "_", word) + " " for word in words)


def _in_pipeline(commands: list[list[_Word]]) -> list[Place]:
    """Return the places of a pipeline's commands, allowing for those that are read again as code."""
    found, lines = [], [_spaced([word.text for word in words]) for words in commands]
    for at, words in enumerate(commands):
        joins = _JOINS_ARGUMENTS.match(lines[at])
        is_run = any(map(_RUNS_INPUT.match, lines[at + 1 :]))
        first = joins[0].count(" ") if joins else 1 if is_run else len(words)
        for count, word in enumerate(words[:first]):
            found += _in_argument(word, _spaced([earlier.text for earlier in words[:count]]))
        if joined := words[first:]:
            places = [place for word in joined for place in word.places]
            found += _in_code(_Word(" ".join(word.text for word in joined), places), PLAIN)
    return found


def _in_argument(word: _Word, before: str) -> list[Place]:
    # A value that is a whole argument arrives as it is, even if the program takes it as its code.
    if not word.places or word.text == HOLE:
        return word.places
    if _SHELL_OPTION.search(before):
        return [
            outer._replace(allowed=PLAIN)
            if outer.substituted or outer.allowed
            else inner._replace(quotes=(*outer.quotes, *inner.quotes))
            for outer, inner in zip(word.places, places_in(word.text), strict=True)
        ]
    if _PYTHON_OPTION.search(before):
        return _in_code(word, EXPRESSION)
    is_announced = _CODE_OPTION.search(before) and not _AFTER_SCRIPT.search(before)
    return _in_code(word, PLAIN) if is_announced or _LOOKS_LIKE_COMMAND.search(word.text) else word.places


def _in_code(code: _Word, unquoted: re.Pattern[str]) -> list[Place]:
    """Return the places of some code, each allowing only what is harmless there."""
    return [
        outer._replace(
            allowed=PLAIN
            if outer.substituted or outer.allowed or inner.allowed or len(inner.quotes) != 1
            else (PHRASE if inner.quotes[0] else unquoted)
        )
        for outer, inner in zip(code.places, places_in(code.text), strict=True)
    ]
