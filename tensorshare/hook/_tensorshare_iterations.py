"""Decides which optimizer calls are training iterations.

An iteration may make many calls: one for each network of a GAN, for each parameter group under DeepSpeed
ZeRO, or for each parameter. So calls are told apart by the parameters that they update, and only one kind
of call, the leader, is counted. When training goes on without the leader, another kind takes over.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Hashable
    from typing import Any

_PATIENCE = 50  # A kind of call that may only be an inner loop takes over after this many calls.
_MOST_KINDS = 20_000
# Each surprise adds 1 to the irregularity, and each iteration takes a little away.
_DECAY_PER_ITERATION, _MOST_IRREGULARITY = 0.02, 6.0


def kind_of_call(optimizer: Any) -> Hashable:
    """Identify the parameters that an optimizer is updating, by the first and the last of them.

    Only their ids are kept. A reference would hold memory, and a weak one breaks `swap_tensors`.
    """
    groups = [group["params"] for group in optimizer.param_groups if group["params"]]
    return (id(groups[0][0]), id(groups[-1][-1])) if groups else id(optimizer)


class IterationCounter:
    """Turns a sequence of optimizer calls into a number of iterations."""

    def __init__(self) -> None:
        self._leader: Hashable = None
        self._leaders_optimizer: Callable[[], Any] = lambda: None
        self._settled = False  # True once the leader has come round again, so the usual calls are known.
        # This counts the calls of each kind since the leader's last call.
        self._calls: dict[Hashable, int] = {}
        # This holds each kind's count from the last round in which it was called at all.
        self._usual: dict[Hashable, int] = {}
        self._newcomer: Hashable = None  # This is the first kind in `_calls` that has no usual count.
        self._irregularity = 0.0

    @property
    def trustworthy(self) -> bool:
        """Whether the calls follow a pattern. They do not if each iteration picks an optimizer at random."""
        return self._irregularity < _MOST_IRREGULARITY

    def add(self, kind: Hashable, optimizer: Callable[[], Any]) -> int:
        """Return how many iterations this call adds. `optimizer` is a weak reference to the caller."""
        alive = self._leaders_optimizer() is not None
        if kind == self._leader or not alive:
            # New parameters can have the ids of freed ones, so only a live leader has come round again.
            return self._count(1, kind, optimizer, settled=alive)
        calls = self._calls[kind] = self._calls.get(kind, 0) + 1
        usual = self._usual.get(kind, 0)
        if not usual and self._newcomer is None:
            self._newcomer = kind
        if len(self._calls) > _MOST_KINDS:
            self._calls, self._irregularity = {}, _MOST_IRREGULARITY
        replaces_leader = self._settled and (usual == 1 or kind == self._newcomer)
        if calls < (2 if replaces_leader else usual + _PATIENCE):
            return 0
        del self._calls[kind]
        self._usual.pop(kind, None)
        self._irregularity += bool(usual)
        return self._count(calls - usual, kind, optimizer, settled=True)

    def _count(self, iterations: int, leader: Hashable, optimizer: Callable[[], Any], settled: bool) -> int:
        calls, self._calls, self._newcomer = self._calls, {}, None
        if calls:
            usual = self._usual if len(self._usual) < _MOST_KINDS else {}
            self._irregularity += any(usual.get(kind, count) != count for kind, count in calls.items())
            usual.update(calls)
            self._usual = usual
        self._leader, self._leaders_optimizer, self._settled = leader, optimizer, settled
        self._irregularity = max(0.0, self._irregularity - _DECAY_PER_ITERATION * iterations)
        return iterations
