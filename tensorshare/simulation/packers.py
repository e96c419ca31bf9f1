"""CorrGPU, Kube-Knots and GPUColo as policies for the simulator.

Unlike the other policies, they share a device in use before they take an idle one.
"""

import functools
from collections.abc import Callable, Container
from typing import NamedTuple

from tensorshare.core.queue import Task
from tensorshare.core.scheduling import ClusterView, DeviceView, Placement, Plan
from tensorshare.packing import rules
from tensorshare.scheduling.policies.placing import idle_devices, start_on_several
from tensorshare.simulation.loads import Loads

GPUCOLO = "gpucolo"
PACKERS: dict[str, rules.Rule] = {
    "corrgpu": rules.corrgpu,
    "kube-knots": rules.kube_knots,
    GPUCOLO: rules.mean,
}


class _Host(NamedTuple):
    """A device, and the jobs that are on it or are about to start there."""

    device: DeviceView
    group: tuple[Task, ...]

    @property
    def has_room(self) -> bool:
        """Whether the group's size and its jobs allow one more."""
        size = len(self.group)
        return size > 0 and all(
            size < t.max_jobs_per_device and not t.alone and t.workers == 1 for t in self.group
        )


class Packer:
    """A policy that places each job by a packing rule, up to the size limit of a group.

    A *host* is a device whose group may take one more job, together with that group.

    Args:
        services: The ids of the services. Unless this is None, a job joins only where that leaves exactly one
            service on the device.
        true_workload: A function that gives the workload behind a job's own, as `World.true_workload` does.
    """

    def __init__(
        self,
        rule: rules.Rule,
        loads: Loads,
        services: Container[int] | None,
        true_workload: Callable[[str], str],
    ) -> None:
        self._rule, self._loads, self._services, self._true_workload = rule, loads, services, true_workload
        self._passes = functools.cache(lambda job, host: self._choose(job, [host]) is not None)
        self._seen: object = None

    def decide(self, view: ClusterView) -> Plan:
        """Place each waiting job beside the host that the rule picks, or else on an idle device."""
        if not view.waiting:
            return {}
        idle = idle_devices(view)
        hosts = [_Host(d, tuple(job.task for job in d.jobs)) for d in view.devices if d.jobs]
        hosts = [host for host in hosts if host.has_room]
        state = (len(view.waiting), len(idle), [task.id for host in hosts for task in host.group])
        # If nothing has changed, all of these hosts have already refused the waiting jobs.
        if state == self._seen and not view.arrived:
            return {}
        self._seen = state
        plan: Plan = {}
        for task in view.waiting if idle else ():
            if task.workers > 1:
                # No later job may take an idle device before this one, or it might never start.
                if not start_on_several(view, task, idle, plan):
                    break
            elif not self._join(view, task, hosts, plan):
                hosts.append(_Host(idle.pop(0), (task,)))
                plan[task.id] = Placement(hosts[-1].device.address)
            if not idle:
                break
        while hosts:
            oldest = sorted((t for t, _ in view.waiting.heads(plan) if t.workers == 1), key=lambda t: t.id)
            if not any(self._join(view, task, hosts, plan) for task in oldest):
                break
        return plan

    def _join(self, view: ClusterView, task: Task, hosts: list[_Host], plan: Plan) -> bool:
        """Plan the job beside the host that the rule picks, and tell whether there was one."""
        services, job = self._services, self._true_workload(task.workload)
        passing = [
            at
            for at, host in enumerate(hosts)
            if (services is None or sum(each.id in services for each in (*host.group, task)) == 1)
            and self._passes(job, self._workloads(host))
            and view.fit(host.device, *host.group, task)
        ]
        chosen = self._choose(job, [self._workloads(hosts[at]) for at in passing]) if passing else None
        if chosen is None:
            return False
        at = passing[chosen]
        plan[task.id] = Placement(hosts[at].device.address)
        grown = _Host(hosts[at].device, (*hosts[at].group, task))
        hosts[at : at + 1] = [grown] if grown.has_room else []
        return True

    def _workloads(self, host: _Host) -> tuple[str, ...]:
        return tuple(sorted(self._true_workload(task.workload) for task in host.group))

    def _choose(self, job: str, hosts: list[tuple[str, ...]]) -> int | None:
        loads, kinds = self._loads, list(dict.fromkeys(hosts))
        at = self._rule(loads.of(job), [loads.of(*host) for host in kinds], loads.memory_mib)
        return None if at is None else hosts.index(kinds[at])
