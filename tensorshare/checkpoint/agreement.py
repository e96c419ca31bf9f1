"""How the ranks of one job come to save the same step. Each must go through its loops as often."""

import os
import sys
import time
from typing import Any

from tensorshare.core.errors import InputError

MEET_EVERY_S = 0.25


class Ranks:
    """Of a script that has called `init_process_group`. They talk in a group of their own, on the CPU."""

    def __init__(self, distributed: Any) -> None:
        self._distributed, self._group = distributed, distributed.new_group(backend="gloo")
        self._left, self._stride, self._met_at = 1, 1, time.monotonic()

    def most(self, *values: int) -> list[int]:
        """The largest that any rank gives, of each."""
        found = sys.modules["torch"].tensor(values, dtype=sys.modules["torch"].int64, device="cpu")
        self._distributed.all_reduce(found, self._distributed.ReduceOp.MAX, self._group)
        return list(found.tolist())

    def any(self, *wishes: bool) -> list[bool]:
        """Called after each iteration. They meet only every so many, and say no in between."""
        self._left -= 1
        if self._left:
            return [False] * len(wishes)
        now = time.monotonic()
        stride = min(2 * self._stride, int(self._stride * MEET_EVERY_S / max(now - self._met_at, 1e-6)))
        least, *wished = self.most(-max(1, stride), *wishes)
        self._left = self._stride = -least
        self._met_at = now
        return [bool(wish) for wish in wished]


def find_ranks() -> tuple[int, Ranks | None]:
    """This process's rank, and the others if there are any."""
    distributed: Any = sys.modules.get("torch.distributed")
    if hasattr(distributed, "is_initialized") and distributed.is_initialized():
        return distributed.get_rank(), Ranks(distributed) if distributed.get_world_size() > 1 else None
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise InputError(
            "With several ranks, make the Checkpoint after init_process_group: they save together."
        )
    return 0, None
