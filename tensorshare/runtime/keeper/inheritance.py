"""What a command inherits from its submitter's process, other than the folder and the environment.

A job descends from the supervisor, so without this it would inherit from whoever happened to start that.
"""

import contextlib
import os
import signal
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

# These are the limits that `ulimit` sets, each with its flag.
_LIMITS = {
    "CORE": "c",
    "DATA": "d",
    "FSIZE": "f",
    "MEMLOCK": "l",
    "NOFILE": "n",
    "STACK": "s",
    "CPU": "t",
    "NPROC": "u",
    "AS": "v",
}
_SHORT = (
    "ran without its submitter's {}, which the lab's supervisor could not give it. "
    "Once the queue is empty, the next submission starts a supervisor that can"
)


def own_settings() -> dict[str, Any]:
    """Return this process's umask, limits, niceness, CPU cores and groups, as JSON data."""
    if sys.platform != "linux":
        return {}
    import resource

    # `os.umask` would change the mask for a moment, for all threads.
    mask = Path("/proc/self/status").read_bytes().partition(b"\nUmask:")[2].split()[:1]
    return {
        "umask": int(mask[0], 8) if mask else 0o022,
        "limits": {name: resource.getrlimit(getattr(resource, f"RLIMIT_{name}")) for name in _LIMITS},
        "nice": os.getpriority(os.PRIO_PROCESS, 0),
        "cores": sorted(os.sched_getaffinity(0)),
        "groups": [os.getgid(), *os.getgroups()],
    }


def take_on(settings: Mapping[str, Any]) -> str:
    """Give this process those of `own_settings` that are given, just before it becomes a command.

    Returns:
        A note on any that only a privileged process could have taken on, or "".
    """
    import resource

    # `nohup` and `&` make a process ignore signals, and all of its descendants too.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    missed = []
    if "umask" in settings:
        os.umask(settings["umask"])
    with contextlib.suppress(KeyError, OSError):  # The cores may be another control group's.
        os.sched_setaffinity(0, settings["cores"])
    try:
        if "nice" in settings:
            os.setpriority(os.PRIO_PROCESS, 0, settings["nice"])
    except OSError:
        missed.append(f"niceness of {settings['nice']}")
    first, *others = settings.get("groups", [os.getgid()])
    if first != os.getgid() or not set(others) <= {first, *os.getgroups()}:
        missed.append("groups")
    for name, (soft, hard) in settings.get("limits", {}).items():
        kind = getattr(resource, f"RLIMIT_{name}")
        try:
            resource.setrlimit(kind, (soft, hard))
        except (OSError, ValueError):
            most = resource.getrlimit(kind)[1]
            fits = soft != resource.RLIM_INFINITY and soft <= most
            resource.setrlimit(kind, (soft if fits else most, most))
            missed += [f"`ulimit -{_LIMITS[name]}`"] * (not fits)
    return _SHORT.format(" and ".join(missed)) if missed else ""
