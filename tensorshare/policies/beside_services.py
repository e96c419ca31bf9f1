"""Which trainer starts beside a service, and what the service's law wants done with it."""

from itertools import islice

from tensorshare.budget.feasibility import Side, can_share_throughout
from tensorshare.core.budget import Budget, reserved_mib
from tensorshare.core.queue import Task
from tensorshare.core.scheduling import ClusterView, DeviceView, Placement, Plan, RunningJob
from tensorshare.core.serving import ServiceView
from tensorshare.policies.placing import MOST_KINDS

SHARING = ("tensorshare", "gpucolo", "blind")  # under any other policy, a service keeps its device


class BesideServices:
    """One trainer at a time joins each service.

    Attributes:
        refusals: By address, why the first job that could join a service does not.
    """

    def __init__(self) -> None:
        self.refusals: dict[str, str] = {}

    def add_to(self, plan: Plan, view: ClusterView) -> None:
        """After the other policies, so that a trainer takes an idle device if there is one."""
        self.refusals = {}
        for device in view.by_address.values():
            for host in device.jobs:
                if host.service is None:
                    continue
                if trainer := next((job for job in device.jobs if job is not host), None):
                    plan |= _steer(device, host, host.service, trainer)
                elif not host.leaving:
                    plan |= self._admit(view, device, host, host.service, plan)

    def _admit(
        self, view: ClusterView, device: DeviceView, host: RunningJob, service: ServiceView, taken: Plan
    ) -> Plan:
        for group, line in view.waiting.lines():
            heads = islice(line.heads(taken), MOST_KINDS) if group == host.task.policy in SHARING else ()
            for task in sorted((oldest for oldest, _ in heads), key=lambda task: (not task.past, task.id)):
                if device.address not in task.devices or task.alone or task.workers > 1:
                    continue
                if not (refusal := _refusal(view, device, host, service, task)):
                    self.refusals.pop(device.address, None)
                    return {task.id: Placement(device.address, reason=f"beside the service {host.task.name}")}
                self.refusals.setdefault(device.address, refusal)
        if device.address in view.waiting.addresses:
            self.refusals.setdefault(device.address, f"no waiting job may join the service {host.task.name}")
        return {}


def _steer(device: DeviceView, host: RunningJob, service: ServiceView, trainer: RunningJob) -> Plan:
    if service.holds_trainer:
        return {trainer.task.id: Placement(device.address, True, f"to keep {host.task.name}'s objective")}
    if service.restart and trainer.move_s is not None and not (trainer.anchored or trainer.leaving):
        return {trainer.task.id: Placement(device.address, reason=service.restart, suspend=True)}
    return {}


def _refusal(
    view: ClusterView, device: DeviceView, host: RunningJob, service: ServiceView, task: Task
) -> str:
    name, policy = host.task.name, host.task.policy
    if not view.fit(device, host.task, task):
        return f"{task.name} cannot be beside {name}: it does not fit, or is not allowed to"
    if policy == "blind":
        return ""
    if task.past and task.past.anchored:
        return f"{task.name} was not started beside a service, so it could not give way to {name}"
    if not service.watched:
        return f"{name} has yet to report a window of requests"
    profile = view.predictor.profile(device.info.kind, task.workload)
    peaks_mib = (host.memory_mib, profile.peak_memory_mib if profile else None)
    if device.memory_mib is not None and reserved_mib(*filter(None, peaks_mib)) > device.memory_mib:
        return f"{task.name} does not fit in the memory that {name} leaves"
    if policy == "gpucolo":  # the paper promises a trainer nothing
        return ""
    if profile is None or profile.step_s is None:
        return f"{task.name} needs a profile with steps to join {name}: use lab.profile on a free device"
    if None in (*peaks_mib, device.memory_mib):
        return f"it is unknown whether {task.name} fits in the memory that {name} leaves"
    if service.missing:
        return f"{name} misses its objective even alone"
    budget = task.past.budget_at(view.now) if task.past else Budget(task.max_slowdown, None)
    budget = budget._replace(remaining_s=view.length_s(device, task))
    if not can_share_throughout(Side(budget, service.trainer_bound), caution=0.0):
        return (
            f"{task.name} could be slowed {service.trainer_bound:.2f}x beside {name}, which is "
            f"{service.busy_share:.0%} busy, and its max_slowdown is {task.max_slowdown:g}"
        )
    return ""
