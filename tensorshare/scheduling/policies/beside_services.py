"""The policy for devices that run a service: which trainer joins it, and how that trainer gives way."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice

from tensorshare.core.budget import Budget
from tensorshare.core.latencies import Throttle
from tensorshare.core.memory import Memory, check_memory
from tensorshare.core.objective import Objective
from tensorshare.core.phases import Phase
from tensorshare.core.queue import Task
from tensorshare.core.records import bound_text
from tensorshare.core.scheduling import (
    ClusterView,
    DeviceView,
    Placement,
    Plan,
    Policy,
    RunningJob,
    ServicePlacement,
)
from tensorshare.core.serving import ServiceView
from tensorshare.scheduling.budget import latency_laws as laws
from tensorshare.scheduling.budget.feasibility import Side, can_share_throughout
from tensorshare.scheduling.policies.placing import MOST_KINDS

# These are the policies under which a trainer may join a service, each with the law that throttles it.
# Under any other policy, a service keeps its device to itself.
SERVICE_LAWS: dict[str, Callable[[Objective, ServiceView], laws.Law | None]] = {
    "tensorshare": lambda objective, service: laws.Yielding(objective, _first_share(objective, service)),
    "gpucolo": lambda objective, service: laws.GpuColo(objective),
    "blind": lambda objective, service: None,
}


@dataclass
class _Control:
    """The state of the law for one service and its present trainer."""

    trainer: int
    started_pct: int  # The trainer started with this share of the GPU's threads, under MPS.
    stepping: bool | None = None
    law: laws.Law | None = None
    parts_seen: int = 0


class BesideServices:
    """A wrapper that lets the jobs which another policy leaves waiting join a service, one at a time.

    The job beside a service is called its trainer.

    Attributes:
        refusals: By address, why the first job that could join a service does not.
    """

    def __init__(self, inner: Policy) -> None:
        self.refusals: dict[str, str] = {}
        self._inner = inner
        self._controls: dict[int, _Control] = {}  # The key is the service's id.

    def decide(self, view: ClusterView) -> Plan:
        """Ask the other policy first, so that a trainer takes an idle device if there is one."""
        plan, controls = self._inner.decide(view), self._controls
        self.refusals, self._controls = {}, {}
        for device in view.polled:
            for host in device.jobs:
                if host.service is None:
                    continue
                if trainer := next((job for job in device.jobs if job is not host), None):
                    control = controls.get(host.task.id)
                    if control is None or control.trainer != trainer.task.id:
                        control = _Control(trainer.task.id, host.service.thread_pct)
                    self._controls[host.task.id] = control
                    plan |= _throttle(device, host, host.service, trainer, control)
                elif not host.leaving:
                    plan[host.task.id] = ServicePlacement(device.address, thread_pct=host.service.thread_pct)
                    plan |= self._admit(view, device, host, host.service, plan)
        return plan

    def _admit(
        self, view: ClusterView, device: DeviceView, host: RunningJob, service: ServiceView, taken: Plan
    ) -> Plan:
        for name, line in view.waiting.lines():
            heads = islice(line.heads(taken), MOST_KINDS) if name == host.task.policy in SERVICE_LAWS else ()
            for task in sorted(
                (oldest for oldest, _ in heads), key=lambda task: (not task.resume_state, task.id)
            ):
                if device.address not in task.devices or task.alone or task.workers > 1:
                    continue
                if not (refusal := _refusal(view, device, host, service, task)):
                    self.refusals.pop(device.address, None)
                    return {task.id: Placement(device.address, reason=f"beside the service {host.task.name}")}
                self.refusals.setdefault(device.address, refusal)
        if device.address in view.waiting.addresses:
            self.refusals.setdefault(device.address, f"no waiting job may join the service {host.task.name}")
        return {}


def _throttle(
    device: DeviceView, host: RunningJob, service: ServiceView, trainer: RunningJob, control: _Control
) -> Plan:
    """Run the service's law on its latest traffic, and plan what the trainer is to do."""
    objective, thread_pct = _objective(host), service.thread_pct
    if control.stepping != (stepping := trainer.first_step_at is not None):
        # A new law takes over at the first step, since a start-up says nothing of the steps.
        control.stepping, control.parts_seen = stepping, service.parts_closed
        make = SERVICE_LAWS.get(host.task.policy, SERVICE_LAWS["blind"])
        control.law = laws.FixedSplit(objective.split) if objective.split else make(objective, service)
    law = control.law
    if law and control.parts_seen != service.parts_closed:
        control.parts_seen = service.parts_closed
        law.update(service.parts)
        if isinstance(law, laws.GpuColo) and service.under_mps:
            thread_pct = laws.next_thread_pct(control.started_pct, law.unslept_s, objective)
    if service.has_traffic and isinstance(law, laws.Yielding):
        law.wake()

    # A trainer that is to save or end must be able to reach the end of its step.
    throttle = law.throttle if law and trainer.phase in (Phase.RUNNING, Phase.PAUSED) else Throttle()
    plan: Plan = {host.task.id: ServicePlacement(device.address, throttle=throttle, thread_pct=thread_pct)}
    movable = trainer.move_s is not None and not (trainer.anchored or trainer.leaving)
    if not throttle.share:
        plan[trainer.task.id] = Placement(device.address, True, f"to keep {host.task.name}'s objective")
    elif service.under_mps and thread_pct != control.started_pct and movable:
        reason = f"to give it {thread_pct}% of the GPU's threads"
        plan[trainer.task.id] = Placement(device.address, reason=reason, suspend=True)
    return plan


def _objective(host: RunningJob) -> Objective:
    assert host.task.objective is not None
    return host.task.objective


def _first_share(objective: Objective, service: ServiceView) -> float:
    """Return the share of the time with which a trainer begins, before there is any feedback."""
    if service.marks_requests:
        return 1.0
    if service.alone_s is None or service.busy_share is None:
        return laws.LEAST_SHARE
    return laws.affordable_share(objective, service.alone_s, service.busy_share)


def _refusal(
    view: ClusterView, device: DeviceView, host: RunningJob, service: ServiceView, task: Task
) -> str:
    """Say why a waiting job may not join a service, or return "" if it may."""
    name, policy, objective = host.task.name, host.task.policy, _objective(host)
    if not view.fit(device, host.task, task):
        return f"{task.name} cannot be beside {name}: it does not fit, or is not allowed to"
    if policy == "blind":
        return ""
    if task.resume_state and task.resume_state.anchored:
        return f"{task.name} was not started beside a service, so it could not give way to {name}"
    if service.busy_share is None:
        return f"{name} has yet to report a window of requests"
    profile = view.predictor.profile(device.info.kind, task.workload)
    fits = check_memory([Memory(host.memory_mib), Memory.needed_by(profile)], device.free).fits
    if fits is False:
        return f"{task.name} does not fit in the memory that {name} leaves"
    if policy == "gpucolo":  # The paper promises a trainer nothing.
        return ""
    if profile is None or profile.step_s is None:
        return f"{task.name} needs a profile with steps to join {name}: use lab.profile on a free device"
    if fits is None:
        return f"it is unknown whether {task.name} fits in the memory that {name} leaves"
    if service.misses_alone:
        return f"{name} misses its objective even alone"
    budget = task.resume_state.budget_at(view.now) if task.resume_state else Budget(task.max_slowdown, None)
    budget = budget._replace(remaining_s=view.length_s(device, task))
    share = objective.split or _first_share(objective, service)
    yields = service.marks_requests and not objective.split
    bound = laws.trainer_bound(share, service.busy_share, yields)
    if not can_share_throughout(Side(budget, bound), caution=0.0):
        return (
            f"{task.name} could be slowed {bound_text(bound)}x beside {name}, which is "
            f"{service.busy_share:.0%} busy, and its max_slowdown is {task.max_slowdown:g}"
        )
    return ""
