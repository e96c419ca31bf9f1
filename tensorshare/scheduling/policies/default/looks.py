"""Decides when a verdict is old enough to be reached again: a group's look at the queue, and a timing."""

import math
from typing import NamedTuple

from tensorshare.core.records import Refusal
from tensorshare.scheduling.policies.default.filters import Trial
from tensorshare.scheduling.policies.default.group import Group

LOOK_AGAIN_S = 0.2  # A group that has stayed the same looks again after half of that time, or after this.
# A timing that keeps jobs apart is taken again after this long, and then after this many times as long.
STALE_S, STALE_GROWTH = 60.0, 10.0


class _Look(NamedTuple):
    """A group's state at its last look, since when it has been that, and when to look again."""

    state: object
    since: float
    at: float
    again_at: float


class Looks:
    """Spares the filters from judging the same jobs for the same group at every poll."""

    def __init__(self) -> None:
        self._looks: dict[str, _Look] = {}  # This is keyed by a group's first address.

    def is_due(self, group: Group) -> bool:
        """Tell whether a group is to look at the queue now. If so, its earlier refusals are dropped."""
        look, view = self._looks.get(group.addresses[0]), group.view
        if look and look.at == view.now:  # Another priority is being served.
            return True
        if look and view.now < look.again_at and not view.arrived and look.state == _state(group):
            return False
        view.refusals.update({address: {} for address in group.addresses})
        return True

    def note(self, group: Group) -> None:
        """Take note that a group has just looked at the queue."""
        address, now, state = group.addresses[0], group.view.now, _state(group)
        look = self._looks.get(address)
        since = look.since if look and look.state == state else now
        soon = any(refusal.passing for refusal in group.view.refusals.get(address, {}).values())
        wait_s = 0.0 if soon else min([now - since, *(member.left_s for member in group.members)]) / 2
        self._looks[address] = _Look(state, since, now, now + max(LOOK_AGAIN_S, wait_s))


def _state(group: Group) -> object:
    """Return all of a group that changes by leaps, and could then let a job in."""
    jobs = [(member.task, member.profile) for member in (*group.members, *group.put_back)]
    memory = [mib and mib < math.inf and mib // 256 for device in group.devices for mib in device.free]
    neighbours = any(member.profile and member.profile.host_share for member in group.members) and [
        len(device.jobs) for device in group.view.by_address.values()
    ]
    return jobs, memory, neighbours, [address in group.view.closed for address in group.addresses]


class StaleTimings:
    """Has a group tried again in time, since its timing may have been disturbed or its jobs changed."""

    def __init__(self) -> None:
        # By the kind of device and the group's workloads, this has when a timing is stale, and its age then.
        self._stale_at: dict[tuple[str, ...], tuple[float, float]] = {}

    def is_due(self, trial: Trial, refusal: Refusal) -> bool:
        """Tell whether a refusal rests on a stale timing. It is retaken only if no other job is put back."""
        group, now = trial.after, trial.view.now
        if refusal.cause not in ("limit", "full") or refusal.passing or group.put_back:
            return False
        if not (trial.newcomer.triable and any(each.measured for each in group.slowdowns)):
            return False
        return now >= self._stale_at.setdefault(_key(group), (now + STALE_S, STALE_S))[0]

    def on_retaken(self, group: Group) -> None:
        """Take note that a group is being timed again."""
        age_s = STALE_GROWTH * self._stale_at[_key(group)][1]
        self._stale_at[_key(group)] = (group.view.now + age_s, age_s)


def _key(group: Group) -> tuple[str, ...]:
    return (group.kind, *sorted(member.task.workload for member in group.members))
