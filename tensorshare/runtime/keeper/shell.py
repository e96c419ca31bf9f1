"""Has bash write to a job's journal the exit codes that it would otherwise drop.

What the shell runs stays the same. That rules out `errexit` and `pipefail`, under which `mkdir out; train`
and `yes | setup && train` would never train.
"""

import shlex
from collections.abc import Mapping
from pathlib import Path

from tensorshare.hook._tensorshare_files import FOLDER_VARIABLE
from tensorshare.runtime.keeper.command import Command
from tensorshare.runtime.keeper.folder import JobFolder
from tensorshare.runtime.keeper.journal import SHELL, UNTESTED


def reporting_command(folder: JobFolder, command: Command) -> list[str]:
    """Return the words to run, in which a bash line reports untested failures and its last exit codes.

    A line with no pipe and no second statement has nothing to drop. It stays as it is, so that bash can still
    replace itself with the last program.
    """
    line = command.line
    if Path(command.argv[0]).name != "bash" or not any(sign in line for sign in "|;\n"):
        return command.argv
    codes = _report(folder, f"{SHELL} [$$,${{_codes[*]}}]")
    last = f'\n\n{{ _codes=("$?" "${{PIPESTATUS[@]}}") IFS=,; }} 2>/dev/null; {codes}; exit "$_codes"'
    if "<<" in line:  # A here-document that is left open would take in whatever follows.
        last = ""
    return [*command.argv[:2], f"{_trap(folder)}; {line}{last}", *command.argv[3:]]


def reporting_environment(folder: JobFolder, env: Mapping[str, str]) -> dict[str, str]:
    """Return the variable through which each further bash of the job reports untested failures too."""
    ours = f"${FOLDER_VARIABLE}/{folder.bash_env.name}"
    # Bash sets BASH_EXECUTION_STRING for a line, and not for a file.
    lines = [f"case ${{BASH_EXECUTION_STRING-;}} in *';'*) {_trap(folder)};; esac"]
    if env.get("BASH_ENV", "") not in ("", ours):  # Environment modules are often set up through this.
        own = '"{}"'.format(env["BASH_ENV"].replace('"', r"\""))
        lines.append(f"[ ! -e {own} ] || . {own}")
    folder.bash_env.write_text("\n".join(lines), errors="surrogateescape")
    return {"BASH_ENV": ours}


def _trap(folder: JobFolder) -> str:
    """Return a command that sets the ERR trap. Bash runs that just where `errexit` would have ended it."""
    return f"trap {shlex.quote(_report(folder, f'{UNTESTED} [$?]'))} ERR"


def _report(folder: JobFolder, event: str) -> str:
    return f'{{ echo "{event}" >>{shlex.quote(str(folder.journal))} || :; }} 2>/dev/null'
