"""Lets runs with different policies use one lab. Only jobs under one policy ever share a device."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from tensorshare.core.scheduling import ClusterView, Plan, Policy, Task

_PROFILING = ""


class ByRun:
    def __init__(self, policies: Mapping[str, Policy]) -> None:
        self._policies = {**policies, _PROFILING: policies["dedicated"]}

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
            devices = tuple(d for d in view.devices if all(_group(job.task) == group for job in d.jobs))
            offered = waiting
            if claimed:
                offered = [
                    replace(t, devices=tuple(a for a in t.devices if a not in claimed)) for t in waiting
                ]
            part = self._policies[group].decide(replace(view, devices=devices, waiting=offered))
            plan |= part
            for task in waiting:
                claimed.update([part[task.id].device] if task.id in part else task.devices)
        return plan


def _group(task: Task) -> str:
    return _PROFILING if task.dry_run else task.policy
