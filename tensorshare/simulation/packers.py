"""CorrGPU, Kube-Knots and GPUColo as policies for the simulator.

Unlike the other policies, they share a device in use before they take an idle one.
"""

import functools
from collections.abc import Container

from tensorshare.core.queue import Task
from tensorshare.core.scheduling import ClusterView, DeviceView, Placement, Plan
from tensorshare.packing import rules
from tensorshare.scheduling.policies.device_sets import cheapest_devices, placed_in
from tensorshare.scheduling.policies.placing import idle_devices
from tensorshare.simulation.loads import Loads

GPUCOLO = "gpucolo"
PACKERS: dict[str, rules.Rule] = {
    "corrgpu": rules.corrgpu,
    "kube-knots": rules.kube_knots,
    GPUCOLO: rules.mean,
}


class Packer:
    """A policy that places each job by a packing rule, with at most two jobs on a device.

    A *host* is a job that is alone on its device and may take a partner.

    Args:
        services: The ids of the services. Unless this is None, each pair is a service and a job that is not.
    """

    def __init__(self, rule: rules.Rule, loads: Loads, services: Container[int] | None) -> None:
        self._rule, self._loads, self._services = rule, loads, services
        self._passes = functools.cache(lambda job, host: self._choose(job, [host]) is not None)
        self._seen: object = None

    def decide(self, view: ClusterView) -> Plan:
        """Place each waiting job beside the host that the rule picks, or else on an idle device."""
        if not view.waiting:
            return {}
        idle = idle_devices(view)
        hosts = [
            (d, d.jobs[0].task)
            for d in view.devices
            if len(d.jobs) == 1 and not (d.jobs[0].task.alone or d.jobs[0].addresses)
        ]
        seen, self._seen = self._seen, (len(view.waiting), len(idle), [task.id for _, task in hosts])
        # If nothing has changed, all of these hosts have already refused the waiting jobs.
        if seen == self._seen and not view.arrived:
            return {}
        plan: Plan = {}
        for task in view.waiting if idle else ():
            if task.workers > 1:
                addresses = cheapest_devices(view, task, {device.address: 0.0 for device in idle})
                # No later job may take an idle device before this one, or it might never start.
                if addresses is None:
                    break
                plan[task.id], idle = (
                    placed_in(addresses, ""),
                    [d for d in idle if d.address not in addresses],
                )
            elif not self._join(view, task, hosts, plan):
                hosts.append((idle.pop(0), task))
                plan[task.id] = Placement(hosts[-1][0].address)
            if not idle:
                break
        while hosts:
            oldest = sorted((t for t, _ in view.waiting.heads(plan) if t.workers == 1), key=lambda t: t.id)
            if not any(self._join(view, task, hosts, plan) for task in oldest):
                break
        return plan

    def _join(self, view: ClusterView, task: Task, hosts: list[tuple[DeviceView, Task]], plan: Plan) -> bool:
        """Plan the job beside the host that the rule picks, and tell whether there was one."""
        services = self._services
        passing = [
            at
            for at, (device, host) in enumerate(hosts)
            if (services is None or (host.id in services) != (task.id in services))
            and view.fit(device, host, task)
            and self._passes(task.workload, host.workload)
        ]
        chosen = self._choose(task.workload, [hosts[at][1].workload for at in passing]) if passing else None
        if chosen is not None:
            plan[task.id] = Placement(hosts.pop(passing[chosen])[0].address)
        return chosen is not None

    def _choose(self, job: str, hosts: list[str]) -> int | None:
        loads, kinds = self._loads.by_workload, list(dict.fromkeys(hosts))
        at = self._rule(loads[job], [loads[host] for host in kinds], self._loads.memory_mib)
        return None if at is None else hosts.index(kinds[at])
