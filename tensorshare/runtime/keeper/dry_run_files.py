"""Remembers the files that dry runs have made, and tells of them if they may have upset a later job.

None is deleted, since it may be a cache, or in use by another job.
"""

import contextlib
import json
import os
import re
from pathlib import Path
from typing import NamedTuple

from tensorshare.core.files import read_log
from tensorshare.hook._tensorshare_files import DRY_RUN_VARIABLE
from tensorshare.hook._tensorshare_remarks import MADE
from tensorshare.runtime import control
from tensorshare.runtime.keeper.command import Command
from tensorshare.runtime.keeper.folder import QUOTED_LINES, JobFolder, Launch, ran_out_of_memory

_LIST = "dry-run-files"  # This file of the lab has one `MadeFile` on each line.
_LATEST = 2000  # A job looks at only this many.
_MOST_NAMED = 3


class MadeFile(NamedTuple):
    """A file or folder that a dry run made.

    Attributes:
        digest: The `Job.digest` of the dry run's job, or "" if the file is none of its output, like a cache.
        stepped: Whether the dry run took steps.
    """

    path: str
    inode: int
    cwd: str
    digest: str
    stepped: bool


class DryRunFiles:
    """One job's dealings with what dry runs leave. Make it before the job starts."""

    def __init__(self, folder: JobFolder, launch: Launch, command: Command) -> None:
        self._folder, self._launch = folder, launch
        # The jobs that a meter times have their folders within its own.
        labs = (path for path in folder.path.parents if (path / control.LOCK).exists())
        self._lab = next(labs, folder.path.parents[1])
        self._dry_run = DRY_RUN_VARIABLE in launch.env
        named = command.paths(command.words) if self._dry_run else []
        self._absent = [os.path.normpath(path) for path in named if _inode(path) is None]
        self._found = []
        for line in read_log(self._lab / _LIST, _LATEST).split("\n"):
            with contextlib.suppress(ValueError):  # The file is empty, or a full disk has cut a line short.
                each = MadeFile(*json.loads(line))
                self._found += [each] * (each.cwd == launch.cwd and _inode(each.path) == each.inode)

    def on_end(self, failed: bool, done: bool) -> None:
        """Tell what the job found, if it has failed or has skipped its work. Record what a dry run made."""
        with contextlib.suppress(OSError):
            stepped = any(self._folder.steps.iterdir())
            own = [each for each in self._found if each.digest == self._launch.digest != ""]
            if failed and self._found:
                self._explain(own)
            elif done and not stepped and (skipped := [each.path for each in own if each.stepped]):
                self._folder.note(f"took no step, unlike its dry run. It {_found(skipped)}")
            if self._dry_run:
                self._record(stepped)

    def _explain(self, own: list[MadeFile]) -> None:
        tail = read_log(self._folder.log, QUOTED_LINES)
        if ran_out_of_memory(tail):
            return
        names = {each.path: re.escape(Path(each.path).name) for each in self._found}
        blamed = [path for path, name in names.items() if re.search(rf"(?<![\w.-]){name}(?![\w-])", tail)]
        if paths := blamed or [each.path for each in own]:
            self._folder.note(_found(paths))
            self._folder.say(f"the job {_found(paths)}.")

    def _record(self, stepped: bool) -> None:
        launch, remarks = self._launch, map(str.split, read_log(self._folder.remarks).split("\n"))
        seen = [" ".join(words[1:]) for words in remarks if words[:1] == [MADE]]
        paths = {path: inode for path in (*seen, *self._absent) if (inode := _inode(path)) is not None}
        made = []
        for path, inode in paths.items():
            if {*map(str, Path(path).parents)}.isdisjoint([*paths, str(self._lab)]):
                named = any(Path(each).is_relative_to(path) for each in self._absent)
                output = named or Path(path).is_relative_to(launch.cwd)
                made.append(MadeFile(path, inode, launch.cwd, launch.digest * output, stepped))
        if outputs := [each.path for each in made if each.digest]:
            self._folder.note(
                f"made {_listed(outputs)} in its dry run, and its real run will find that there"
            )
        if made:
            (self._lab / _LIST).touch(0o600)
            with (self._lab / _LIST).open("a") as file:
                file.write("".join(json.dumps(each) + "\n" for each in made))


def _found(paths: list[str]) -> str:
    return f"found {_listed(paths)}, which a dry run made. If that is in its way, delete it and try again"


def _listed(paths: list[str]) -> str:
    paths = list(dict.fromkeys(paths))
    return ", ".join(paths[:_MOST_NAMED]) + " and more" * (len(paths) > _MOST_NAMED)


def _inode(path: str | Path) -> int | None:
    try:
        return os.lstat(path).st_ino
    except (OSError, ValueError):
        return None
