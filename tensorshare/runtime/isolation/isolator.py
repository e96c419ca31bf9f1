"""A keeper's part in keeping its job's files apart from those of the other jobs."""

import os
import re
import time
from contextlib import suppress
from pathlib import Path

from tensorshare.hook._tensorshare_files import CALL_PREFIX, CLAIMS_VARIABLE
from tensorshare.runtime.isolation import claims, library, versions
from tensorshare.runtime.keeper.folder import JobFolder, Launch
from tensorshare.runtime.keeper.process_tree import Process, own_descendants

# Other jobs stop waiting for a job that does nothing for so long, since it may be waiting for them. One that
# still has the file open is more likely to have a stalled download.
IDLE_S, IDLE_WITH_OPEN_FILE_S = 15.0, 600.0
_IDLE_CPU_SHARE = 0.01
_WANTED_FOR_S = 1.0  # A job that waits renews its mark far more often than this.


def is_wanted(folder: JobFolder) -> bool:
    """Tell whether another job is waiting for this one to finish a file."""
    try:
        return time.time() < folder.wanted.lstat().st_mtime + _WANTED_FOR_S
    except OSError:
        return False


class Isolator:
    """Prepares a job's isolation, and tells those who wait for the job whether it is making progress.

    Attributes:
        environment: The variables that load the library into the job's processes.

    Raises:
        DeviceError: The library cannot be compiled.
    """

    def __init__(self, folder: JobFolder, launch: Launch) -> None:
        # The library comes last, since it passes most calls straight to the kernel.
        preload = ":".join(filter(None, [launch.env.get("LD_PRELOAD"), str(library.built())]))
        self._folder = folder
        self._own = claims.begin(folder, launch.cwd, launch.snapshot, _first_second(folder, launch))
        versions.reopen(folder)
        self.environment = {"LD_PRELOAD": preload, CLAIMS_VARIABLE: str(self._own)}
        self._last: tuple[float, float, int] | None = None  # This has a time, and `_work_done` by then.

    def watch(self, now: float) -> None:
        """Mark the job as idle if it has long done nothing while another job waited for it."""
        if self._last is None and not is_wanted(self._folder):
            return
        cpu_s, written = _work_done(processes := own_descendants())
        self._last = since, cpu_before_s, written_before = self._last or (now, cpu_s, written)
        with suppress(OSError):
            if written != written_before or abs(cpu_s - cpu_before_s) > _IDLE_CPU_SHARE * IDLE_S:
                self._last = None
                (self._own / "idle").unlink(missing_ok=True)
            elif now >= since + IDLE_S:
                is_open = _has_open(processes, claims.link_at(self._folder.wanted))
                if not is_open or now >= since + IDLE_WITH_OPEN_FILE_S:
                    (self._own / "idle").touch()


def _first_second(folder: JobFolder, launch: Launch) -> int:
    """Return the present second, or the next if the job may have been given a name that spells this one."""
    now = int(time.time())
    digits = re.sub(r"\D", "", " ".join([*launch.argv, *launch.env.values()]))
    is_given = str(now) in digits or time.strftime("%H%M%S", time.localtime(now)) in digits
    return now + (is_given or any(folder.products.glob(f"{CALL_PREFIX}*")))


def _has_open(processes: list[Process], path: str) -> bool:
    """Tell whether any of these processes has a file open, or one under it if that is a folder."""
    descriptors = (each for process in processes for each in Path(f"/proc/{process.pid}/fd").glob("*"))
    return any(f"{claims.link_at(each)}/".startswith(f"{path}/") for each in descriptors)


def _work_done(processes: list[Process]) -> tuple[float, int]:
    """Return the CPU seconds that these processes have used, and the bytes that they have written."""
    ticks = written = 0
    for process in processes:
        with suppress(OSError, IndexError):
            fields = Path(f"/proc/{process.pid}/stat").read_bytes().rpartition(b")")[2].split()
            ticks += int(fields[11]) + int(fields[12])
            written += int(Path(f"/proc/{process.pid}/io").read_bytes().split()[3])
    return ticks / os.sysconf("SC_CLK_TCK"), written
