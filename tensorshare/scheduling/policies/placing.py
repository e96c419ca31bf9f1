"""Helps the policies to fill idle devices, and to find partners for jobs that run alone."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from tensorshare.core.queue import Task
from tensorshare.core.scheduling import ClusterView, DeviceView, Placement, Plan, RunningJob
from tensorshare.scheduling.policies.device_sets import Addresses, cheapest_devices, placed_in

MOST_KINDS = 48  # At most this many kinds of waiting job are considered as partners.
MOST_RIVALS = 200  # Up to this many hosts compete for partners. If there are more, they choose in turn.


class Host(NamedTuple):
    """A job that has `device` to itself, or is about to, and so could take a partner.

    Attributes:
        fresh: True if the job is starting or its device has just been polled. Otherwise only the jobs that
            have just arrived are new to it.
        addresses: All of the job's devices.
        guests: The jobs that already share its other devices.
    """

    device: DeviceView
    task: Task
    fresh: bool
    addresses: Addresses
    guests: tuple[RunningJob, ...] = ()


def idle_devices(view: ClusterView) -> list[DeviceView]:
    """List the devices with no job, by the whole GiB that other programs hold of each, the fewest first.

    The list is empty if no job is waiting.
    """
    idle = [device for device in view.by_address.values() if not device.all_jobs] if view.waiting else []
    return sorted(idle, key=lambda device: (device.others_mib or 0.0) // 1024)


def fill_idle(view: ClusterView, reason: str = "", placed: Plan | None = None) -> Plan:
    """Return `placed` with the oldest job added for each idle device.

    Only one job of a pinned pair is placed. No job overtakes a multi-worker job, since that one might
    otherwise never find enough devices free.
    """
    plan = dict(placed or {})
    idle = idle_devices(view)
    for task in view.waiting if idle else ():
        if task.id in plan or task.pinned in plan:
            continue
        if (partner := None if task.pinned is None else view.waiting.get(task.pinned)) is not None:
            task = max(task, partner, key=lambda job: job.workers)  # The smaller job will join the larger.
        if task.workers > 1:
            addresses = cheapest_devices(view, task, {device.address: 0.0 for device in idle})
            if addresses is None:
                break
            plan[task.id], idle = (
                placed_in(addresses, reason),
                [d for d in idle if d.address not in addresses],
            )
        elif device := next((d for d in idle if view.may_take(d.address, task)), None):
            plan[task.id] = Placement(device.address, reason=reason)
            idle = [other for other in idle if other is not device]
        if not idle:
            break
    return plan


def hosts(view: ClusterView, plan: Plan) -> list[Host]:
    """List the jobs that could take a partner once `plan` has filled the idle devices.

    The list is empty if no job is left waiting.
    """
    if len(view.waiting) <= len(plan):
        return []
    found: dict[int, Host] = {}
    polled = {device.address for device in view.polled}
    for device in view.by_address.values() if view.arrived else view.polled:
        if len(device.jobs) != 1 or not _may_host(job := device.jobs[0]) or job.task.id in found:
            continue
        if all(address in view.by_address for address in job.addresses):
            guests = tuple(
                g for a in job.addresses for g in view.by_address[a].jobs if g.task.id != job.task.id
            )
            addresses = job.addresses or (device.address,)
            found[job.task.id] = Host(device, job.task, device.address in polled, addresses, guests)
    starting = ((view.by_address.get(to.device), view.waiting.get(job), to) for job, to in plan.items())
    new = [
        Host(d, task, True, to.addresses) for d, task, to in starting if d and task and not task.resume_state
    ]
    return new + list(found.values())


def _may_host(job: RunningJob) -> bool:
    """Tell whether a running job may take a partner.

    A resuming job may not, because its start-up, unlike the first one, counts in its slowdown.
    """
    return not (job.leaving or job.resuming or job.task.alone)


def devices_beside(view: ClusterView, host: Host, task: Task) -> Addresses | None:
    """Return the devices that a job would share with `host`: one or all of them, or None if it cannot."""
    if task.workers == 1:
        return (host.device.address,) if view.fit(host.device, host.task, task) else None
    devices = [view.by_address[address] for address in host.addresses]
    if (
        task.workers != len(devices)
        or host.guests
        or (task.spawns and len({d.info.machine for d in devices}) > 1)
    ):
        return None
    return host.addresses if all(view.fit(device, host.task, task) for device in devices) else None


class _Candidates:
    """The oldest and the shortest waiting job of each kind, less those in `taken`."""

    def __init__(self, view: ClusterView, taken: Plan) -> None:
        self._view, self._taken = view, taken
        self._heads: list[tuple[Task, Task]] = []  # This grows from `_rest` as more are needed.
        self._rest = view.waiting.heads(taken)

    def new_to(self, host: Host) -> list[Task]:
        """List the candidates that `host` may not have been offered yet."""
        if not host.fresh and len(self._view.arrived) <= MOST_KINDS:
            return [task for task in self._view.arrived if task.id not in self._taken]
        heads = (pair for pair in self._all() if host.device.address in pair[0].devices)
        return [task for a, b in islice(heads, MOST_KINDS) for task in ((a,) if a is b else (a, b))]

    def _all(self) -> Iterator[tuple[Task, Task]]:
        yield from self._heads
        for pair in self._rest:
            self._heads.append(pair)
            yield pair

    def strike(self, task: Task) -> None:
        """Replace a job that has just been added to `taken` with the next of its kind."""
        for at, (oldest, shortest) in enumerate(self._heads):
            if task is oldest or task is shortest:
                self._heads[at : at + 1] = self._view.waiting.heads(self._taken, like=task)
                return


Score = Callable[[Host, Task], float | None]


def pair_up(view: ClusterView, plan: Plan, hosts: Sequence[Host], score: Score) -> None:
    """Add partners to `plan`, the highest scores first and then the oldest. No multi-worker job is overtaken.

    Args:
        score: The value of a job as a host's partner. None forbids the pair.
    """
    candidates, last = _Candidates(view, plan), math.inf
    if hosts:
        head = next((task for task in view.waiting if task.id not in plan), None)
        last = head.id if head and head.workers > 1 else last

    def best(at: int) -> list[tuple[float, int, int]]:
        host = hosts[at]
        tasks = [
            task for task in candidates.new_to(host) if task.workers == host.task.workers and task.id <= last
        ]
        scored = ((value, -task.id, task) for task in tasks if (value := score(host, task)) is not None)
        fitting = (row for row in sorted(scored, reverse=True) if devices_beside(view, host, row[2]))
        return [(value, job, -at) for value, job, _ in islice(fitting, 1)]

    # Hosts that want the same job must each look again, which takes time quadratic in their number.
    rivals = len(hosts) if len(hosts) <= MOST_RIVALS else 1
    for first in range(0, len(hosts), rivals or 1):
        offers = sorted(offer for at in range(first, first + rivals) for offer in best(at))
        while offers:
            _, job, at = offers.pop()
            if -job in plan:
                offers = sorted(offers + best(-at))
            elif (task := view.waiting.get(-job)) and (addresses := devices_beside(view, hosts[-at], task)):
                plan[-job] = placed_in(addresses)
                candidates.strike(task)
