"""A job's own record of its run, from its first step to its last. It needs only the standard library."""

import json
import sys
import time

EARLY_S = 10.0  # Only a job's first seconds of work can be put back, so only their stalls are logged.
STALL_S = 0.2


class Account:
    """Times a job, and logs when one of its first steps stood still for much longer than it worked."""

    def __init__(self) -> None:
        self._began = self._last = self._cpu_began = self._last_cpu = self._waited_s = 0.0
        self._stalls: list[tuple[float, float]] = []

    def step(self, waited_s: float = 0.0) -> None:
        """Take note of the end of a step, in which the job has asked to wait for so long."""
        now, cpu_s = time.time(), time.process_time()
        if not self._began:
            self._began, self._cpu_began = now, cpu_s
        else:
            worked_s = self._last_cpu - self._cpu_began + self._waited_s
            self._waited_s += waited_s
            if now - self._last > cpu_s - self._last_cpu + waited_s + STALL_S and worked_s <= EARLY_S:
                self._stalls.append((self._last, now))
        self._last, self._last_cpu = now, cpu_s

    def print(self, **more: object) -> None:
        """Print the account as one line of JSON, with the script's arguments and any more entries."""
        times = {"wall_s": time.time() - self._began, "cpu_s": time.process_time() - self._cpu_began}
        more |= {"input_wait_s": self._waited_s, "stalls": self._stalls, "argv": sys.argv}
        print(json.dumps(times | more), flush=True)
