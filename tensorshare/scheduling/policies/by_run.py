"""Lets runs with different policies and priorities use one lab. Only jobs under one policy share a device."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import replace
from itertools import islice

from tensorshare.core.errors import PolicyError
from tensorshare.core.queue import PROFILING, SERVING, Queue, Task
from tensorshare.core.records import Refusal
from tensorshare.core.scheduling import ClusterView, Plan, Policy
from tensorshare.scheduling.policies.placing import MOST_KINDS

_PASSED_OVER = Refusal(0, "jobs of a higher priority, or earlier ones under another policy, come first")


class ByRun:
    """Asks each policy about its own jobs, one priority at a time.

    Attributes:
        policies: Each policy, by the name that tasks give. More may be added.
        failures: Why a user's policy was given up on, by that name. It is not asked again.
    """

    def __init__(self, policies: Mapping[str, Policy]) -> None:
        # On real devices, "gpucolo" shares only with services. A service starts alone, so that it is first
        # measured alone.
        self.policies = {**policies, **dict.fromkeys((PROFILING, SERVING, "gpucolo"), policies["dedicated"])}
        self.failures: dict[str, PolicyError] = {}
        self._asked: dict[str, Policy] = {}
        # This has one job for each priority, policy and set of devices that has been seen.
        self._lines_seen: dict[Hashable, Task] = {}

    @property
    def due_at(self) -> float:
        """The earliest time at which a policy that goes by the clock wants to be asked again."""
        return min([getattr(policy, "due_at", math.inf) for policy in self._asked.values()], default=math.inf)

    def decide(self, view: ClusterView) -> Plan:
        """Return the policies' plans together. A queue with jobs left waiting keeps its devices."""
        for task in (*view.arrived, *(job.task for device in view.polled for job in device.all_jobs)):
            self._lines_seen[task.priority, task.ruled_by, task.devices] = task
        # One policy then sees the whole view, so a large view need not be copied.
        if len(self._lines_seen) == 1:
            [task] = self._lines_seen.values()
            if len(task.devices) == len(view.by_address) and task.ruled_by not in self.failures:
                return self._ask(task.ruled_by, view)
        # The claimed devices are kept for a job, or wanted by an earlier queue and so left to drain.
        returning, claimed = self._reclaim(view)
        plan = dict(returning)
        unasked = {job.task.ruled_by for device in view.devices for job in device.all_jobs}
        passed_over = view.refusals[""] = {}
        for name, waiting in view.waiting.lines():
            if any(map(waiting.get, returning)):
                waiting = Queue(task for task in waiting if task.id not in returning)
            if name in self.failures or waiting.addresses <= claimed:
                passed_over |= {task.id: _PASSED_OVER for task, _ in islice(waiting.heads(), MOST_KINDS)}
                continue
            unasked.discard(name)
            part = self._ask(name, _part_of(view, name, waiting, claimed))
            plan |= part
            started = [to.addresses for job, to in part.items() if waiting.get(job)]
            claimed.update(*started if len(started) == len(waiting) else [waiting.addresses])
        for name in sorted(unasked - self.failures.keys()):
            plan |= self._ask(name, _part_of(view, name, Queue(), claimed))
        return plan

    def _reclaim(self, view: ClusterView) -> tuple[Plan, set[str]]:
        """Start the jobs for which a policy has kept a device, and return also the idle devices so taken.

        A job that was suspended within its limit was promised its device, so it goes before any priority.
        """
        plan, kept = Plan(), set[str]()
        for policy in self._asked.values():
            if reclaim := getattr(policy, "reclaim", None):
                starts, addresses = reclaim(view)
                plan, kept = plan | starts, kept | addresses
        return plan, kept

    def _ask(self, name: str, view: ClusterView) -> Plan:
        try:
            return self._asked.setdefault(name, self.policies[name]).decide(view)
        except PolicyError as error:
            self.failures[name] = error
            return {}


def _part_of(view: ClusterView, name: str, waiting: Queue, claimed: set[str]) -> ClusterView:
    """Return one policy's view, which has only the devices that its jobs are on, or could start on.

    That includes the devices to which its running jobs could move.
    """
    allowed = {
        job.task.devices for device in view.devices for job in device.all_jobs if job.task.ruled_by == name
    }
    usable = waiting.addresses.union(*allowed) - claimed
    devices = {
        device.address: device
        for device in view.devices
        if all(job.task.ruled_by == name for job in device.all_jobs)
        and (device.all_jobs or device.address in usable)
    }
    if claimed & waiting.addresses & devices.keys():
        waiting = Queue(replace(t, devices=tuple(a for a in t.devices if a not in claimed)) for t in waiting)
    return view._replace(
        by_address=devices,
        polled=tuple(device for device in view.polled if device.address in devices),
        waiting=waiting,
        arrived=[task for new in view.arrived if (task := waiting.get(new.id))],
    )
