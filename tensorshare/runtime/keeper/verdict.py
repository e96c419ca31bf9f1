"""Decides from exit codes whether a job has done its work, where a shell would hide a script's failure."""

import contextlib
import signal
from pathlib import Path

from tensorshare.core.files import read_log
from tensorshare.runtime.isolation.versions import own_version
from tensorshare.runtime.keeper import journal
from tensorshare.runtime.keeper.command import Command
from tensorshare.runtime.keeper.folder import QUOTED_LINES, Ending, JobFolder, ran_out_of_memory
from tensorshare.runtime.keeper.journal import Journal, Script
from tensorshare.runtime.keeper.process_tree import Process
from tensorshare.runtime.keeper.room import note_unsaved

LINGER_S = 1.0  # Helper processes have this long to exit by themselves after the command has ended.
# A script that has run in the background for longer than this, and has taken no step, is only a helper.
_JUST_STARTED_S = 3.0
_BY_SIGNAL = 128  # A shell adds this to the number of the signal that has killed a program.


class Verdict:
    """Judges one job by its journal. Make it before the job starts, if it is to quote redirected output."""

    def __init__(self, folder: JobFolder, command: Command) -> None:
        self._folder, self._command, self._journal = folder, command, Journal(folder)
        self._before = {path: _state(path) for path in command.error_files()}

    def goes_on(self, ended_at: float, left: list[Process]) -> bool:
        """Tell whether a command that ended at this time has left its work running, as `train &` does.

        Args:
            left: The job's processes that still run.
        """
        if self._command.line.rstrip().endswith("&"):
            return True
        for last in self._journal.scripts()[-1:]:
            return last.process in left and (last.stepped or last.began_at > ended_at - _JUST_STARTED_S)
        return any(process.name().startswith("python") for process in left)  # It has yet to load the hook.

    def of(self, code: int | None) -> Ending:
        """Return how the job has ended, given its command's exit code, and note why if the two differ.

        Call this before ending what the command has left running.
        """
        if code != 0:
            return Ending(code)
        if failure := self.hidden_failure():
            name, code = failure
            self._folder.note(f"failed since {_ending(name, code)}, though its shell went on and gave 0")
            return Ending(code)
        for script in self._journal.scripts():
            if script.code or script.killed:
                self._folder.note(f"is done, though {_ending(script.label, script.code)}")
            elif script.process.is_alive():
                self._folder.note(f"left {script.label} running, so that was ended")
        return Ending(0)

    def final(self, ending: Ending) -> Ending:
        """Return how the job has ended, once its processes are gone. A function that has returned is done."""
        note_unsaved(self._folder)
        if ending == Ending(0) or not self._journal.has_returned:
            return ending
        self._folder.note("is done, since its function returned, though its process then did not exit well")
        return Ending(0)

    def hidden_failure(self) -> tuple[str, int] | None:
        """Return the name and exit code of a program whose failure no shell has tested, if there is one."""
        scripts, untested = self._journal.scripts(), [code for [code] in self._journal.read(journal.UNTESTED)]
        by_signal = next((code for code in untested if code > _BY_SIGNAL), None)
        for at, script in enumerate(scripts):
            # Only its shell knows the exit code of a script that was killed.
            code = by_signal if script.killed and not script.unheard else script.code
            if code and (script.unheard or code in untested) and not _made_good(script, scripts[at + 1 :]):
                return script.label, code
        for _, _, *earlier, last in self._journal.read(journal.SHELL):
            for place, code in enumerate(earlier if last == 0 else ()):
                # A writer gets SIGPIPE once its reader has had enough. A filter gives 1 if it finds nothing.
                if code not in (0, _BY_SIGNAL + signal.SIGPIPE) and (place == 0 or code != 1):
                    return f"command {place + 1} of its last pipe", code
        return None

    def quote_errors(self, root: Path = Path("/")) -> None:
        """Add to a failed job's log the errors that went elsewhere, or that later output has buried.

        Args:
            root: The folder that the job saw as its root.
        """

        def seen(path: Path) -> Path:
            return own_version(self._folder, path) or root / str(path).lstrip("/")

        failed, log = [script for script in self._journal.scripts() if script.code != 0], self._folder.log
        # Of several files, the one that was written last is quoted.
        files = {path: was[1] for path, was in self._before.items() if _state(seen(path)) != was}
        files |= dict(script.stderr for script in failed if script.stderr)
        with contextlib.suppress(OSError):
            written = [path for path in files if seen(path).is_file() and not seen(path).samefile(log)]
            for path in sorted(written, key=lambda path: _state(seen(path)))[-1:]:
                # A file that has not grown was overwritten, so all of it is new.
                since = files[path] if self._appends(seen(path), files[path]) else 0
                if tail := read_log(seen(path), QUOTED_LINES - 3, since):
                    self._folder.say(f"the end of {path}:\n{tail}")
            raised = next((script.raised for script in reversed(failed) if script.raised), [])
            for error in [*filter(ran_out_of_memory, raised), *raised[-1:]][:1]:
                if error.partition(" ... ")[0] not in read_log(self._folder.log, QUOTED_LINES):
                    self._folder.say(f"the script raised {error}")

    def _appends(self, path: Path, size: int) -> bool:
        return _state(path)[1] >= size and any(">>" in text for text in self._command.texts)


def _made_good(failed: Script, later: list[Script]) -> bool:
    """Tell whether a script was tried again with success, or was only a check before the real work."""
    for script in (script for script in later if script.code == 0):
        check = not failed.stepped and script.name != failed.name and (script.stepped or failed.name == "-c")
        if check or script.command == failed.command:
            return True
    return False


def _ending(name: str, code: int | None) -> str:
    if code is None:
        return f"{name} left no exit code, and may have been killed"
    return f"{name} exited with code {code}" if code > 0 else f"{name} was killed"


def _state(path: Path) -> tuple[int, int]:
    """Return when a file was last written and its size, which are both 0 if there is no such file."""
    try:
        return (found := path.stat()).st_mtime_ns, found.st_size
    except OSError:
        return 0, 0
