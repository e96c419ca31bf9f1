"""Reads a job's command, and the shell scripts that it names, for what they do around its programs.

This is no parser of the shell's language. It only finds patterns, and never changes what a line does.
"""

import contextlib
import functools
import os
import re
from pathlib import Path

from tensorshare.hook._tensorshare_remarks import FOLDER_VARIABLE
from tensorshare.runtime.keeper.journal import SHELL

LARGEST_SOURCE = 2**20  # A larger file is data, and is not read.
_SHELL_NAME = r"(?:ba|da|z|k)?sh"
_INERT = r"""'[^']*'|"(?:\\.|[^"\\])*"|\\.|(?P<comment>(?<![^\s;])#[^\n]*)"""
_SUBSTITUTION = r"[$<>]\([^()]*\)|`[^`]*`"
_STATEMENT_END = r"(;|(?<![|&])\n|(?<![&|<>])&(?![&>]))"
_WORD = r"""'([^']*)'|"([^"]*)"|([^\s;&|<>()='"]+)"""
_WRAPPER = r"\.(sh|bash|sbatch|slurm)$|^(?!/).*/[\w-]+$"
_OPENERS = r"[\s({]*(?:(?:do|then|else|time)\s+)*"
_TRIVIAL = _OPENERS + r"(?:(?:echo|printf|disown|exit|sleep|done|fi)\b.*|\w+=\$!|[)}])?\s*"
_TRAINS = r"(?<![\w.-])(python[\d.]*|torchrun|accelerate|deepspeed)\s|\.(py|sh)\b"
_FINDS_NOTHING = r"\s*([ef]?grep|rg|diff|cmp)\b"  # For these programs, exit code 1 is an answer.
_BROKEN_PIPE = 141
_TRAILER = f"""

{{ _ts=("$?" "${{PIPESTATUS[@]}}")
echo "{SHELL} $$ ${{_ts[*]}}" >>"${FOLDER_VARIABLE}/began" || :; }} 2>/dev/null
exit "$_ts"
"""


class Command:
    """A job's words, and the folder in which they run.

    Attributes:
        line: The line that a shell is to run, or "" if the command is not of that form.
    """

    def __init__(self, argv: list[str], cwd: str) -> None:
        self.argv, self.cwd = argv, Path(cwd)
        is_line = len(argv) > 2 and re.fullmatch(rf"(.*/)?{_SHELL_NAME} -\w*c", " ".join(argv[:2]))
        self.line = argv[2] if is_line else ""

    def watched(self) -> list[str]:
        """Return the words to run. A line that ends in a pipe or a redirection then records its exit codes.

        Other lines stay as they are, since bash replaces itself with their last program. `pipefail` is not
        set, since it would change what `yes | a && b` runs.
        """
        plain = _plain(self.line, substitutions=True).rstrip()
        finished = "<<" not in plain and not re.search(r"([|&<>\\]|['\"].*)$", re.sub(_INERT, "_", plain))
        if Path(self.argv[0]).name == "bash" and finished and re.search("[|<>]", self._last_pipe()):
            return [*self.argv[:2], self.line + _TRAILER, *self.argv[3:]]
        return self.argv

    def _last_pipe(self) -> str:
        statements = _statements(_plain(self.line, substitutions=True))
        texts = [text for text, _ in statements if not re.fullmatch(r"\s*(done|fi|[)}])?\s*", text)]
        return re.split(r"&&|\|\|", texts[-1])[-1] if texts else ""

    def failure_in_pipe(self, codes: list[int]) -> tuple[str, int] | None:
        """Given the exit codes of the line's last pipe, return the first command that failed and its code."""
        stages = [""] * len(codes) + re.split(r"\|&?", self._last_pipe())
        for stage, code in zip(stages[len(stages) - len(codes) :], codes[:-1], strict=False):
            if code not in (0, _BROKEN_PIPE) and not (code == 1 and re.match(_FINDS_NOTHING, stage)):
                return " ".join(stage.split()), code
        return None

    def ignores_failure_of(self, script: str, killed: bool) -> bool:
        """Tell whether a shell runs this script, and then neither tests its exit code nor ends it by design.

        Args:
            script: The script's file or module, or "-c" or "-" for code that is given in the line.
            killed: Whether a signal ended the script.
        """
        inline = r"python[\d.]*\s+(-\w+\s+)*(-c\b|-\s|<)"
        named = rf"(?<![\w.-]){re.escape(Path(script).name)}(?![\w.-])"
        mention, found = inline if script in ("-c", "-", "") else named + r"|python[\d.]*\s+\"?\$", False
        for plain in map(_plain, self.texts):
            statements = [text for text, _ in _statements(plain) if text.strip()]
            for text, following in zip(statements, [*statements[1:], ""], strict=False):
                if match := re.search(mention, text):
                    found = True
                    if (
                        re.search(r"\|\||&&\s*(break|continue|exit)\b", text[match.end() :])
                        or re.match(_OPENERS + r"(if|elif|while|until|!)\s", text)
                        or re.search(r"(?<![\w-])timeout\s", text[: match.start()])
                        or re.match(r"(?!\s*(echo|printf)\b).*(\$\?|PIPESTATUS)", following)
                        or re.search(r"([)}]|\bdone)\s*\|\|", plain)
                        or (killed and re.search(r"\bp?kill\b", plain))
                    ):
                        return False
        return found

    def background(self) -> list[bool]:
        """If the last thing that a shell does is to start training with `&`, list all that it starts so.

        Each item tells whether that is training too, or else a helper that may never end.
        """
        for text in self.texts:
            statements = _statements(_plain(text, substitutions=True))
            work = [(each, end) for each, end in statements if not re.fullmatch(_TRIVIAL, each)]
            if work and work[-1][1] == "&" and re.search(_TRAINS, work[-1][0]):
                return [bool(re.search(_TRAINS, each)) for each, end in statements if end == "&"]
        return []

    def error_files(self) -> list[Path]:
        """Return the files to which the line redirects errors, as far as it spells their names out."""
        plain, target = _plain(self.line), r""">>?\s*['"]?([^\s;&|<>()'"$]+)['"]?(?![^\s;&|)])"""
        names = [*re.findall(rf"[2&]{target}", plain), *re.findall(rf"{target}\s*2>&1", plain)]
        return [folder / name for name in names for folder in self._folders]

    @functools.cached_property
    def texts(self) -> list[str]:
        """All that shells run: the line, any that it gives to another shell, and the files that it names."""
        inner = re.findall(rf"""\b{_SHELL_NAME}\s+-\w*c\s+(?:'([^']*)'|"([^"]*)")""", self.line)
        texts = [self.line, *map("".join, inner)]
        for path in self.paths([word for word in self._own_words if re.search(_WRAPPER, word)]):
            text = source_of(path).decode(errors="replace")
            texts += [text] if path.suffix or re.match(rf"#!.*\b{_SHELL_NAME}\b", text) else []
        return texts

    @property
    def words(self) -> list[str]:
        """The words of the command, and of all else that its shells run. An equals sign parts two words."""
        return self._own_words + [word for text in self.texts[1:] for word in _words(text)]

    @functools.cached_property
    def _own_words(self) -> list[str]:
        return _words(self.line) if self.line else [part for word in self.argv for part in word.split("=")]

    def paths(self, words: list[str]) -> list[Path]:
        """Return the paths that these words could name, whether or not they exist."""
        names = (os.path.expanduser(word) for word in words if 0 < len(word) < 1024)  # noqa: PTH111
        return list(dict.fromkeys(folder / name for name in names for folder in self._folders))

    @functools.cached_property
    def _folders(self) -> list[Path]:
        names = re.findall(r"""(?<![^\s;&(])cd\s+['"]?([^\s;&|'"]+)""", self.line)
        return [self.cwd, *(self.cwd / os.path.expanduser(name) for name in names)]  # noqa: PTH111


def source_of(path: Path) -> bytes:
    """Return a file's contents, or nothing unless it is a regular file that is small enough to be code."""
    with contextlib.suppress(OSError, ValueError):
        if path.is_file() and path.stat().st_size <= LARGEST_SOURCE:
            return path.read_bytes()
    return b""


def _words(text: str) -> list[str]:
    return list(map("".join, re.findall(_WORD, text)))


def _plain(text: str, substitutions: bool = False) -> str:
    """Return a shell's text without comments, and without the operators that quotes make harmless."""

    def defused(match: re.Match[str]) -> str:
        return "" if match.lastgroup else re.sub(r"[|&;<>()`\n]", " ", match[0])

    text, count = re.sub(_INERT, defused, text, flags=re.DOTALL), int(substitutions)
    while count:
        text, count = re.subn(_SUBSTITUTION, defused, text)
    return text


def _statements(plain: str) -> list[tuple[str, str]]:
    """Split plain text into its statements, each with the character that ends it."""
    parts = [*re.split(_STATEMENT_END, plain), ""]
    return list(zip(parts[::2], parts[1::2], strict=True))
