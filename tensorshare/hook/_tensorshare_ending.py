"""Records how a script ends, since a shell around it may hide that.

A script is a Python process of a job that no other Python process of that job has started. Each has a file
`scripts/<pid>` in the job's folder. That begins with `RUNNING`, whose first two bytes both become the exit
code. Lines follow, each with a kind, a space, and some text. runtime/isolation/processes.c does the same
for a script that ends through `os._exit`, or that becomes another program.
"""

from __future__ import annotations

import atexit
import os
import stat
import sys
import time

from . import _tensorshare_reinstalling as reinstalling
from . import _tensorshare_remarks as remarks

RUNNING = b"01--\n"  # A forked child writes its own exit code over the dashes.
STARTED = "started"  # The text is the process's start time, as in /proc/<pid>/stat, and the monotonic time.
NAME = "name"  # The text is the script's file or module, or "-c".
COMMAND = "command"  # The text is the whole command line.
STDERR = "stderr"  # The text is the size that a file had when it became the script's stderr, and its path.
RAISED = "raised"  # The text is an exception that ended the script, or a Python process that it started.
UNSEEN = "unseen"  # The script's exit code cannot be recorded.
UNHEARD = "unheard"  # The script runs in a pipe or in the background, where a shell drops exit codes.
_RECORD_VARIABLE = "TENSORSHARE_SCRIPT"
_PROT_READ_WRITE, _MAP_SHARED = 3, 1


def install(scripts: str) -> None:
    """Begin this process's record if it is a script, and arrange for an uncaught exception to be noted."""
    reinstalling.install()
    record = os.environ.get(_RECORD_VARIABLE, "")
    own = os.path.join(scripts, str(os.getpid()))
    if record == own or os.path.dirname(record) != scripts:  # The first holds after an `exec`.
        try:
            _begin(own)
        except OSError:  # A full disk or a deleted lab is no fault of the hook.
            return
        os.environ[_RECORD_VARIABLE] = record = own
    atexit.register(_note_exception, record)


def is_script() -> bool:
    """Tell whether no other Python process of the job has started or forked this one."""
    return os.path.basename(os.environ.get(_RECORD_VARIABLE, "")) == str(os.getpid())


def _begin(record: str) -> None:
    with open("/proc/self/stat", "rb") as file:
        started = int(file.read().rpartition(b")")[2].split()[19])
    with open("/proc/self/cmdline", "rb") as file:
        words = os.fsdecode(file.read()).split("\0")
    name = getattr(sys, "argv", [""])[0]
    if name == "-m" and name in words:
        name = words[words.index(name) + 1]
    lines = [(STARTED, f"{started} {time.monotonic()}"), (NAME, name), (COMMAND, " ".join(words))]
    if _is_unheard():
        lines.append((UNHEARD, ""))
    stderr = os.fstat(2)
    if stat.S_ISREG(stderr.st_mode):
        lines.append((STDERR, f"{stderr.st_size} {os.readlink('/proc/self/fd/2')}"))
    descriptor = os.open(record, os.O_RDWR | os.O_CREAT | os.O_TRUNC, 0o600)
    try:
        os.write(descriptor, RUNNING + b"".join(_line(*line) for line in lines))
        try:
            _record_exit_code(descriptor)
        except (ImportError, AttributeError, OSError):  # Only glibc has `on_exit`.
            os.write(descriptor, _line(UNSEEN, ""))
    finally:
        os.close(descriptor)


def _is_unheard() -> bool:
    """Tell whether the output goes to a pipe that is not the parent's, or SIGINT is ignored, as after `&`."""
    signals = sys.modules["_signal"]  # Python has loaded this already, unlike `signal`.
    try:
        output = os.fstat(1)
        if stat.S_ISFIFO(output.st_mode) and output.st_ino != os.stat(f"/proc/{os.getppid()}/fd/1").st_ino:
            return True
    except OSError:
        pass
    return bool(signals.getsignal(signals.SIGINT) == signals.SIG_IGN)


def _record_exit_code(descriptor: int) -> None:
    """Have the C library write the exit code into the record, since Python tells no handler what it is.

    `on_exit` calls a function with the code and a pointer, which is just what `fputc` takes. The stream is
    the record mapped into memory, so the script cannot close it, and no disk space is needed at the end.
    """
    import ctypes

    libc, pointer = ctypes.CDLL(None), ctypes.c_void_p
    on_exit, size = libc.on_exit, ctypes.c_size_t(len(RUNNING))
    libc.mmap.restype = libc.fmemopen.restype = pointer
    memory = pointer(libc.mmap(None, size, _PROT_READ_WRITE, _MAP_SHARED, descriptor, ctypes.c_long(0)))
    stream = pointer((memory.value != pointer(-1).value and libc.fmemopen(memory, size, b"r+")) or None)
    if not stream:
        raise OSError("the record cannot be mapped")
    on_exit(libc.fputc, stream)
    on_exit(libc.fputc, stream)
    os.register_at_fork(after_in_child=lambda: libc.fseek(stream, ctypes.c_long(2), os.SEEK_SET))


@remarks.harmless
def _note_exception(record: str) -> None:
    error = getattr(sys, "last_value", None)
    if error is None:
        return
    try:
        rows = str(error).strip().splitlines()
    except Exception:  # The script's own class has failed to describe itself.
        rows = []
    # A loader's or a rank's error quotes a traceback, which has the cause in its last line.
    text = " ... ".join(rows[:1] + rows[1:][-1:])
    with remarks.ignoring(OSError), open(os.open(record, os.O_WRONLY | os.O_APPEND), "wb") as file:
        file.write(_line(RAISED, type(error).__name__ + (": " + text if text else "")))


def _line(kind: str, text: str) -> bytes:
    return (kind + " " + text.replace("\n", " ") + "\n").encode(errors="replace")
