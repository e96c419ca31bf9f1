"""Reads how long a job has waited for a CPU core, from the kernel's count for each thread."""

import contextlib
import os
from collections.abc import Iterable, Sequence

import psutil

from tensorshare.core.device import CoreUse

_NS = 1e-9
_TICK_S = 0.01  # The kernel counts a core's time in these units.


class CoreWaits:
    """Follows the thread of one job that most wants a core. Any wait of that one holds the whole job up.

    Reading every thread takes too long for each poll, so `survey` finds that thread now and then.
    """

    def __init__(self) -> None:
        self._times: dict[str, tuple[float, float]] = {}  # By path, this has each thread's last reading.
        self._busiest: str | None = None
        self._its_wait_s = 0.0
        self._use = CoreUse(0.0, 0.0, 0.0, 0.0)

    def survey(self, pids: Iterable[int], seconds: float, cores: float, all_cores: float) -> None:
        """Find the busiest thread of the last `seconds`, in which the job used so many of `all_cores`."""
        self.read()
        before, self._times = self._times, {}
        for pid in pids:
            with contextlib.suppress(OSError):
                paths = (f"/proc/{pid}/task/{thread}/schedstat" for thread in os.listdir(f"/proc/{pid}/task"))  # noqa: PTH208
                self._times |= {path: times for path in paths if (times := _run_and_wait_s(path))}
        self._busiest = max(
            self._times, key=lambda path: sum(self._times[path]) - sum(before.get(path, ())), default=None
        )
        if self._busiest:
            ran_s, self._its_wait_s = self._times[self._busiest]
            own = (ran_s - before.get(self._busiest, (0.0, 0.0))[0]) / seconds
            self._use = CoreUse(self._use.waited_s, cores, max(0.0, cores - own), all_cores)

    def read(self) -> CoreUse | None:
        """Return the job's use of the cores, or None if the kernel does not count it."""
        if self._busiest is None:
            return None
        if times := _run_and_wait_s(self._busiest):
            self._use = self._use._replace(
                waited_s=self._use.waited_s + max(0.0, times[1] - self._its_wait_s)
            )
            self._its_wait_s = times[1]
        return self._use


class BusyCores:
    """Counts how many of some CPU cores are busy, with any program's work.

    Attributes:
        steal_ratio: The time that a hypervisor took from them between the last two calls, per busy second.
    """

    def __init__(self, cores: Sequence[int]) -> None:
        self._cores, self.steal_ratio = set(cores), 0.0
        self._last: tuple[float, float, float] | None = None

    def since_last(self, now: float) -> float | None:
        """Return the mean number of busy cores since the last call, or None at the first."""
        ours = [times for core, times in enumerate(psutil.cpu_times(percpu=True)) if core in self._cores]
        busy_s = sum(times.user + times.nice + times.system for times in ours)
        stolen_s = sum(getattr(times, "steal", 0.0) for times in ours)  # Only Linux counts this.
        then, busy_before_s, stolen_before_s = self._last or (now, 0.0, 0.0)
        self._last = (now, busy_s, stolen_s)
        self.steal_ratio = (stolen_s - stolen_before_s) / max(_TICK_S, busy_s - busy_before_s)
        return (busy_s - busy_before_s) / (now - then) if now > then else None


def _run_and_wait_s(path: str) -> tuple[float, float] | None:
    """Return for how long a thread has run and has waited to run, or None if it has ended."""
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            ran_ns, waited_ns, _ = file.read().split()
    except (OSError, ValueError):
        return None
    return int(ran_ns) * _NS, int(waited_ns) * _NS
