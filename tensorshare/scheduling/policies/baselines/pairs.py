"""Finds a partner for each job that runs alone, for the policies that share devices in pairs."""

import math
from collections.abc import Callable
from itertools import islice
from typing import NamedTuple

from tensorshare.core.queue import Task
from tensorshare.core.scheduling import ClusterView, DeviceView, Plan
from tensorshare.scheduling.policies.placing import MOST_KINDS, Addresses, fill_idle, heads_for, placed_in

MOST_RIVALS = 200  # Up to this many hosts compete for partners. If there are more, they choose in turn.

# This gives the value of a pair on a device: its host, and then the partner. None forbids the pair.
Score = Callable[[DeviceView, Task, Task], float | None]


class _Host(NamedTuple):
    """A job that has its devices to itself, or is about to, and so could take a partner.

    Attributes:
        fresh: True if the job is starting or its device has just been polled. Otherwise only the jobs that
            have just arrived are new to it.
    """

    device: DeviceView
    task: Task
    fresh: bool
    addresses: Addresses


def in_pairs(view: ClusterView, score: Score = lambda device, host, task: 0.0) -> Plan:
    """Fill the idle devices, and then add partners: the highest scores first, and then the oldest.

    No job overtakes a multi-worker job.
    """
    plan = fill_idle(view)
    head = next((task for task in view.waiting if task.id not in plan), None)
    if head is None:
        return plan
    hosts, last = _hosts(view, plan), head.id if head.workers > 1 else math.inf

    def best(at: int) -> list[tuple[float, int, int, Task]]:
        host = hosts[at]
        if host.fresh or len(view.arrived) > MOST_KINDS:
            tasks = heads_for(view, host.device.address, plan)
        else:
            tasks = [task for task in view.arrived if task.id not in plan]
        tasks = [task for task in tasks if task.workers == host.task.workers and task.id <= last]
        values = ((score(host.device, host.task, task), task) for task in tasks)
        scored = [(value, -task.id, -at, task) for value, task in values if value is not None]
        return list(islice((row for row in sorted(scored, reverse=True) if _fits(view, host, row[-1])), 1))

    # Hosts that want the same job must each look again, which takes time quadratic in their number.
    rivals = len(hosts) if len(hosts) <= MOST_RIVALS else 1
    for first in range(0, len(hosts), rivals or 1):
        offers = sorted(offer for at in range(first, first + rivals) for offer in best(at))
        while offers:
            _, _, at, task = offers.pop()
            if task.id in plan:
                offers = sorted(offers + best(-at))
            else:
                plan[task.id] = placed_in(hosts[-at].addresses)
    return plan


def _hosts(view: ClusterView, plan: Plan) -> list[_Host]:
    """List the jobs that could take a partner once `plan` has filled the idle devices.

    A job that resumes may not, because its start-up, unlike the first one, counts in its slowdown.
    """
    hosts = {
        started: _Host(view.by_address[to.device], task, True, to.addresses)
        for started, to in plan.items()
        if (task := view.waiting.get(started)) and not task.resume_state
    }
    polled = {device.address for device in view.polled}
    for device in view.by_address.values() if view.arrived else view.polled:
        if len(device.jobs) != 1 or (job := device.jobs[0]).leaving or job.resuming or job.task.alone:
            continue
        if all(address in view.by_address for address in job.addresses):
            host = _Host(device, job.task, device.address in polled, job.addresses or (device.address,))
            hosts.setdefault(job.task.id, host)
    return list(hosts.values())


def _fits(view: ClusterView, host: _Host, task: Task) -> bool:
    devices = [view.by_address[address] for address in host.addresses]
    if task.spawns and len({device.info.machine for device in devices}) > 1:
        return False
    return all(view.fit(device, host.task, task) for device in devices)
