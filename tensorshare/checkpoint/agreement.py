"""How the ranks of one job agree on the step at which to save.

Every rank must go through its loops the same number of times.
"""

import os
import sys
import time
from typing import Any

from tensorshare.core.errors import InputError

MEET_EVERY_S = 0.25


class Ranks:
    """The ranks of a script that has called `init_process_group`.

    They communicate in a process group of their own, on the CPU.
    """

    def __init__(self, distributed: Any) -> None:
        self._distributed, self._group = distributed, distributed.new_group(backend="gloo")
        self._until_meeting, self._stride, self._met_at = 1, 1, time.monotonic()

    def most(self, *values: int) -> list[int]:
        """Return, for each value, the largest that any rank gives. Block until every rank has called."""
        found = sys.modules["torch"].tensor(values, dtype=sys.modules["torch"].int64, device="cpu")
        self._distributed.all_reduce(found, self._distributed.ReduceOp.MAX, self._group)
        return list(found.tolist())

    def any(self, *requests: bool) -> list[bool]:
        """Tell, for each request, whether any rank makes it. Every rank calls this after each iteration.

        The ranks meet only every so many iterations, which they adjust to last about `MEET_EVERY_S`.
        Between meetings, every answer is False.
        """
        self._until_meeting -= 1
        if self._until_meeting:
            return [False] * len(requests)
        now = time.monotonic()
        stride = min(2 * self._stride, int(self._stride * MEET_EVERY_S / max(now - self._met_at, 1e-6)))
        least, *requested = self.most(-max(1, stride), *requests)
        self._until_meeting = self._stride = -least
        self._met_at = now
        return [bool(request) for request in requested]


def find_ranks() -> tuple[int, Ranks | None]:
    """Return this process's rank, and a `Ranks` if the job has others or else None.

    Raises:
        InputError: If the job has several ranks and has not yet called `init_process_group`.
    """
    distributed: Any = sys.modules.get("torch.distributed")
    if hasattr(distributed, "is_initialized") and distributed.is_initialized():
        return distributed.get_rank(), Ranks(distributed) if distributed.get_world_size() > 1 else None
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise InputError(
            "With several ranks, make the Checkpoint after init_process_group: they save together."
        )
    return 0, None
