"""Calls vl-convert in a process of its own.

vl-convert holds Python's interpreter lock for as long as it draws, which can be seconds. In the kernel that
would stall every click, and the user's own cells.
"""

import atexit
import pickle
import subprocess
import sys
import threading
from contextlib import suppress
from typing import Any

import altair as alt

_VEGA_LITE = "_".join(alt.SCHEMA_VERSION.split(".")[:2])
# The process ends when its input does, and so with the kernel. Only the answers go to its real output.
_SERVE = """import os, pickle, sys
sys.path[:] = sys.argv[1:]
answers = os.fdopen(os.dup(1), "wb")
os.dup2(2, 1)
import vl_convert
while sys.stdin.buffer.peek(1):
    function, text, options = pickle.load(sys.stdin.buffer)
    try:
        answer = getattr(vl_convert, function)(text, **options)
    except ValueError as error:
        answer = error
    pickle.dump(answer, answers)
    answers.flush()
"""
_lock = threading.Lock()
_running: list["subprocess.Popen[bytes]"] = []


def convert(function: str, text: str, **options: Any) -> Any:
    """Return what this function of vl-convert makes of the text, or raise `ValueError` if it fails."""
    with _lock:
        if not _running or _running[0].poll() is not None:
            _end()
            pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            command = [sys.executable, "-c", _SERVE, *map(str, sys.path)]
            # A session of its own keeps the kernel's interrupts from it.
            _running.append(
                subprocess.Popen(command, stderr=subprocess.DEVNULL, start_new_session=True, **pipes)
            )
        process: Any = _running[0]
        try:
            pickle.dump((function, text, {"vl_version": _VEGA_LITE, **options}), process.stdin)
            process.stdin.flush()
            answer = pickle.load(process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            _end()
            raise ValueError("The process that draws charts has ended unexpectedly.") from error
        except BaseException:  # After an interrupt, the next caller would get this one's answer.
            _end()
            raise
    if isinstance(answer, ValueError):
        raise answer
    return answer


@atexit.register
def _end() -> None:
    while _running:
        with suppress(OSError), _running.pop() as process:
            process.kill()
