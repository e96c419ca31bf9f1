"""Finds out whether a job has done its work, where a shell around its scripts would hide a failure."""

import contextlib
from pathlib import Path

from tensorshare.core.files import read_log
from tensorshare.runtime.keeper import journal
from tensorshare.runtime.keeper.command import Command
from tensorshare.runtime.keeper.folder import QUOTED_LINES, JobFolder, ran_out_of_memory
from tensorshare.runtime.keeper.journal import Journal, Script

LINGER_S = 1.0  # Helper processes have this long to exit by themselves after the command has ended.
_CUT_SHORT = "ended while {} still ran in the background, so that was ended too. End the line with `wait`"


class Verdict:
    """Judges one job by its journal. Make it before the job starts, if it is to quote redirected output."""

    def __init__(self, folder: JobFolder, command: Command) -> None:
        self._folder, self._command, self._journal = folder, command, Journal(folder)
        self._before = {path: _state(path) for path in command.error_files()}

    def of(self, code: int | None) -> tuple[int | None, str]:
        """Return the job's exit code and error, given its command's code, and note why if they differ.

        Call this before ending what the command has left running.
        """
        if code != 0:
            return code, ""
        if failure := self.hidden_failure():
            name, code = failure
            self._folder.note(f"failed since {_ending(name, code)}, though its shell went on and gave 0")
            return code, "" if code else "was killed by a signal"
        scripts = self._journal.scripts()
        left = [script for script in scripts if script.process.is_alive()]
        main_work = not any(script.code == 0 for script in scripts) and any(each.stepped for each in left)
        if main_work or not all(self._command.background()):
            return None, _CUT_SHORT.format(_label(left[-1]) if left else "a script")
        for script in scripts:
            if script.code or script.killed:
                self._folder.note(f"is done, though {_ending(_label(script), script.code)}")
            elif script in left:
                self._folder.note(f"left {_label(script)} running, so that was ended")
        return 0, ""

    def hidden_failure(self) -> tuple[str, int | None] | None:
        """Return the name and exit code of a program whose failure the shell has ignored, if there is one."""
        for _, _, *codes in self._journal.read(journal.SHELL):
            if failure := self._command.failure_in_pipe(codes):
                return f"`{failure[0][:100]}`" if failure[0] else "a command in its pipe", failure[1]
        scripts = self._journal.scripts()
        for at, script in enumerate(scripts):
            failed = (script.code or script.killed) and not _made_good(script, scripts[at + 1 :])
            if failed and self._command.ignores_failure_of(script.name, script.killed):
                return _label(script), script.code
        return None

    def quote_errors(self) -> None:
        """Add to a failed job's log the errors that went elsewhere, or that later output has buried."""
        failed = [script for script in self._journal.scripts() if script.code != 0]
        # Of several files, the one that was written last is quoted.
        files = {path: was[1] for path, was in self._before.items() if _state(path) != was}
        files |= dict(script.stderr for script in failed if script.stderr)
        with contextlib.suppress(OSError):
            files = {p: size for p, size in files.items() if p.is_file() and not p.samefile(self._folder.log)}
            for path in sorted(files, key=_state)[-1:]:
                # A file that has not grown was overwritten, so all of it is new.
                since = files[path] if self._appends(path, files[path]) else 0
                if tail := read_log(path, QUOTED_LINES - 3, since):
                    self._folder.say(f"tensorshare: the end of {path}:\n{tail}")
            raised = next((script.raised for script in reversed(failed) if script.raised), [])
            for error in [*filter(ran_out_of_memory, raised), *raised[-1:]][:1]:
                if error.partition(" ... ")[0] not in read_log(self._folder.log, QUOTED_LINES):
                    self._folder.say(f"tensorshare: the script raised {error}")

    def _appends(self, path: Path, size: int) -> bool:
        return _state(path)[1] >= size and any(">>" in text for text in self._command.texts)


def _made_good(failed: Script, later: list[Script]) -> bool:
    """Tell whether a script was tried again with success, or was only a check before the real work."""
    for script in (script for script in later if script.code == 0):
        check = not failed.stepped and script.name != failed.name and (script.stepped or failed.name == "-c")
        if check or script.command == failed.command:
            return True
    return False


def _label(script: Script) -> str:
    return "its Python code" if script.name in ("-c", "-", "") else Path(script.name).name


def _ending(name: str, code: int | None) -> str:
    return f"{name} exited with code {code}" if code and code > 0 else f"{name} was killed"


def _state(path: Path) -> tuple[int, int]:
    """Return when a file was last written and its size, which are both 0 if there is no such file."""
    try:
        return (found := path.stat()).st_mtime_ns, found.st_size
    except OSError:
        return 0, 0
