"""Lets runs with different policies and priorities use one lab. Only jobs under one policy share a device."""

from collections.abc import Mapping
from dataclasses import replace

from tensorshare.core.errors import PolicyError
from tensorshare.core.queue import PROFILING, SERVING, Queue
from tensorshare.core.scheduling import ClusterView, Plan, Policy


class ByRun:
    """Asks each policy about its own jobs, one priority at a time.

    Attributes:
        policies: By the name that tasks give. More may be added.
        failures: Why a user's policy was given up on, by that name. It is not asked again.
    """

    def __init__(self, policies: Mapping[str, Policy]) -> None:
        # Live, "gpucolo" shares only with services. A service starts alone, to be watched alone.
        self.policies = {**policies, **dict.fromkeys((PROFILING, SERVING, "gpucolo"), policies["dedicated"])}
        self.failures: dict[str, str] = {}

    def decide(self, view: ClusterView) -> Plan:
        plan: Plan = {}
        claimed: set[str] = set()  # wanted by an earlier queue, so left to drain
        unasked = {job.task.ruled_by for device in view.devices for job in device.jobs}
        for group, waiting in view.waiting.lines():
            if group in self.failures or waiting.addresses <= claimed:
                continue
            unasked.discard(group)
            part = self._ask(group, _part_of(view, group, waiting, claimed))
            plan |= part
            started = [to.room for job, to in part.items() if waiting.get(job)]
            claimed.update(*started if len(started) == len(waiting) else [waiting.addresses])
        for group in sorted(unasked - self.failures.keys()):
            plan |= self._ask(group, _part_of(view, group, Queue(), claimed))
        return plan

    def _ask(self, group: str, view: ClusterView) -> Plan:
        try:
            return self.policies[group].decide(view)
        except PolicyError as error:
            self.failures[group] = str(error)
            return {}


def _part_of(view: ClusterView, group: str, waiting: Queue, claimed: set[str]) -> ClusterView:
    """A policy sees only devices that its jobs are on, or could start on."""
    usable = waiting.addresses - claimed
    devices = {
        device.address: device
        for device in view.devices
        if all(job.task.ruled_by == group for job in device.jobs)
        and (device.jobs or device.address in usable)
    }
    if claimed & waiting.addresses & devices.keys():
        waiting = Queue(replace(t, devices=tuple(a for a in t.devices if a not in claimed)) for t in waiting)
    return view._replace(
        by_address=devices,
        polled=tuple(device for device in view.polled if device.address in devices),
        waiting=waiting,
        arrived=[task for new in view.arrived if (task := waiting.get(new.id))],
    )
