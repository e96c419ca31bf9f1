"""Finds the files that a job's command may name, so that they can be copied, and their errors reported."""

import contextlib
import functools
import os
import re
from pathlib import Path

_LARGEST_SOURCE = 2**20  # A larger file is data, and is not read.
_SHELL_NAME = r"(?:ba|da|z|k)?sh"
_WORD = r"""'([^']*)'|"([^"]*)"|([^\s;&|<>()='"]+)"""
_WRAPPER = r"\.(sh|bash|sbatch|slurm)$|^(?!/).*/[\w-]+$"


class Command:
    """A job's words, and the folder in which they run.

    Attributes:
        line: The line that a shell is to run, or "" if the command is not of that form.
    """

    def __init__(self, argv: list[str], cwd: str) -> None:
        self.argv, self.cwd = argv, Path(cwd)
        is_line = len(argv) > 2 and re.fullmatch(rf"(.*/)?{_SHELL_NAME} -\w*c", " ".join(argv[:2]))
        self.line = argv[2] if is_line else ""

    @property
    def is_bundled(self) -> bool:
        """Whether the command only trains one of the bundled workloads, which write no file."""
        return self.argv[1:3] in (["-m", "tensorshare.workloads"], ["-m", "tensorshare.workloads.pipelined"])

    def error_files(self) -> list[Path]:
        """Return the files to which the line redirects errors, as far as it spells their names out."""
        target = r""">>?\s*['"]?([^\s;&|<>()'"$]+)['"]?(?![^\s;&|)])"""
        names = [*re.findall(rf"[2&]{target}", self.line), *re.findall(rf"{target}\s*2>&1", self.line)]
        return self.paths(names)

    @functools.cached_property
    def texts(self) -> list[str]:
        """All that shells run: the line, any that it gives to another shell, and the files that it names."""
        inner = re.findall(rf"""\b{_SHELL_NAME}\s+-\w*c\s+(?:'([^']*)'|"([^"]*)")""", self.line)
        texts = [self.line, *map("".join, inner)]
        for path in self.paths([word for word in self._own_words if re.search(_WRAPPER, word)]):
            text = _source_of(path).decode(errors="replace")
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
        return list(dict.fromkeys(folder / name for name in names for folder in self.folders))

    @functools.cached_property
    def folders(self) -> list[Path]:
        """The working folder, and those that the line enters."""
        names = re.findall(r"""(?<![^\s;&(])cd\s+['"]?([^\s;&|'"]+)""", self.line)
        return [self.cwd, *(self.cwd / os.path.expanduser(name) for name in names)]  # noqa: PTH111


def _source_of(path: Path) -> bytes:
    """Return a file's contents, or nothing unless it is a regular file that is small enough to be code."""
    with contextlib.suppress(OSError, ValueError):
        if path.is_file() and path.stat().st_size <= _LARGEST_SOURCE:
            return path.read_bytes()
    return b""


def _words(text: str) -> list[str]:
    return list(map("".join, re.findall(_WORD, text)))
