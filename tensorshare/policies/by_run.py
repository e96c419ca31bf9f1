"""Lets runs with different policies use one lab. Only jobs under one policy ever share a device."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from tensorshare.core.errors import PolicyError
from tensorshare.core.queue import Queue, Task
from tensorshare.core.scheduling import ClusterView, Plan, Policy

_PROFILING = ""


class ByRun:
    """Asks each policy about its own jobs.

    Attributes:
        policies: By the name that tasks give. More may be added.
        failures: Why a user's policy was given up on, by that name. It is not asked again.
    """

    def __init__(self, policies: Mapping[str, Policy]) -> None:
        self.policies = {**policies, _PROFILING: policies["dedicated"]}
        self.failures: dict[str, str] = {}

    def decide(self, view: ClusterView) -> Plan:
        # Profiles go first, since someone is waiting for them; then the policy with the oldest job.
        queues: dict[str, list[Task]] = defaultdict(list, {_PROFILING: []})
        for task in view.waiting:
            queues[_group(task)].append(task)
        for device in view.devices:
            for job in device.jobs:
                queues.setdefault(_group(job.task), [])

        plan: Plan = {}
        claimed: set[str] = set()  # wanted by an earlier queue, so left to drain
        for group, waiting in queues.items():
            if group in self.failures:
                continue
            part = self._ask(group, _part_of(view, group, waiting, claimed))
            plan |= part
            for task in waiting:
                claimed.update([part[task.id].device] if task.id in part else task.devices)
        return plan

    def _ask(self, group: str, view: ClusterView) -> Plan:
        try:
            return self.policies[group].decide(view)
        except PolicyError as error:
            self.failures[group] = str(error)
            return {}


def _part_of(view: ClusterView, group: str, waiting: list[Task], claimed: set[str]) -> ClusterView:
    """A policy sees only devices that its jobs are on, or could start on."""
    usable = {address for devices in {task.devices for task in waiting} for address in devices} - claimed
    devices = {
        device.address: device
        for device in view.devices
        if all(_group(job.task) == group for job in device.jobs) and (device.jobs or device.address in usable)
    }
    if claimed:
        waiting = [replace(t, devices=tuple(a for a in t.devices if a not in claimed)) for t in waiting]
    queue = view.waiting if not claimed and len(waiting) == len(view.waiting) else Queue(waiting)
    return view._replace(
        by_address=devices,
        polled=tuple(device for device in view.polled if device.address in devices),
        waiting=queue,
        arrived=[task for new in view.arrived if (task := queue.get(new.id))],
    )


def _group(task: Task) -> str:
    return _PROFILING if task.dry_run else task.policy
