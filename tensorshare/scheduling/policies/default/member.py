"""One job of a group, as the controller sees it: its account, and whether it can still be put back."""

import math
from typing import NamedTuple

from tensorshare.core.budget import BASELINE_ERROR, LAST_CALL_S, REACTION_S, TIMED_S, Budget
from tensorshare.core.phases import Phase
from tensorshare.core.queue import Task
from tensorshare.core.records import Profile
from tensorshare.core.scheduling import ClusterView, DeviceView, RunningJob

DEFAULT_BUSY_SHARE = 0.5  # A job is taken to be this busy until it has been measured.
# A young job's account may be off by this many seconds, at this `limit - 1`. A tighter limit forgives less.
NOISE_S, NOISE_AT = 0.4, 0.3
# A job of unknown length may be short. It may stake the slack of this much work on trials before earning it.
STAKE_S = 5.0
WAITED_SHARE = 0.25  # A job that has waited for others is taken to last this share of that time, or more.
# A job with no limit that has shown no step after this long is taken to have none, and is shared by its load.
SILENT_S = 10.0


class Member(NamedTuple):
    """A job that is on some devices, or that might start on them, in which case `job` is None."""

    task: Task
    addresses: tuple[str, ...]
    budget: Budget
    profile: Profile | None
    job: RunningJob | None = None

    @classmethod
    def running(
        cls, view: ClusterView, device: DeviceView, job: RunningJob, profile: Profile | None
    ) -> "Member":
        """Describe a job on a device, with its account brought forward from the device's last poll."""
        budget, unpolled_s = job.budget, view.now - device.polled_at
        if job.profiling:  # With no baseline yet, its steps in company have no value to set against the time.
            budget = Budget(budget.limit, None, budget.done_s + budget.lost_s)
        elif job.suspended_s and (budget.remaining_s is None or budget.broken):
            budget = _written_off(budget, job.suspended_s)
        if unpolled_s and job.first_step_at is not None and job.phase not in (Phase.PAUSED, Phase.PUT_BACK):
            budget = budget.after(unpolled_s, job.slowdown_now or 1.0)
        return cls(job.task, job.addresses or (device.address,), budget, profile, job)

    @classmethod
    def waiting(
        cls, view: ClusterView, device: DeviceView, task: Task, addresses: tuple[str, ...]
    ) -> "Member":
        """Describe a waiting job as it would be at these addresses, in the group that `device` leads."""
        budget = Budget(task.max_slowdown, view.length_s(device, task))
        if state := task.resume_state:
            budget = _written_off(state.budget_at(view.now), math.inf)._replace(
                remaining_s=budget.remaining_s
            )
        return cls(task, addresses, budget, profile_of(view, device, task))

    @property
    def stepping(self) -> bool:
        """Whether the job has taken its first step, from which its slowdown counts."""
        return self.job is not None and self.job.first_step_at is not None

    @property
    def stepless(self) -> bool:
        """Whether the job is known to show no steps."""
        return not self.stepping and self.profile is not None and self.profile.step_s is None

    @property
    def step_s(self) -> float:
        """The time of a step alone, or 0 if that is unknown."""
        return (self.profile.step_s if self.profile else None) or 0.0

    @property
    def busy_share(self) -> float:
        """The job's busy share, or the default if it has not been measured."""
        share = self.profile.busy_share if self.profile else None
        return DEFAULT_BUSY_SHARE if share is None else share

    @property
    def reversible(self) -> bool:
        """Whether a job that has been started can be put back for a while yet."""
        return self._allowance_s > 0

    @property
    def triable(self) -> bool:
        """Whether the job can be timed in a new group and then put back, and can afford what that loses."""
        return not self.overspent and self._allowance_s > TIMED_S + 2 * self.step_s

    @property
    def overspent(self) -> bool:
        """Whether a newcomer of unknown length has lost all that it may stake on trials."""
        budget = self.budget
        return budget.remaining_s is None and budget.lost_s > (budget.limit - 1) * max(STAKE_S, budget.done_s)

    @property
    def _allowance_s(self) -> float:
        if self.job is None:
            return 0.0 if self.task.resume_state else math.inf
        return self.job.allowance_s - LAST_CALL_S - 2 * self.step_s

    @property
    def spare_s(self) -> float:
        """The slack that a trial may spend. A job that goes on earning slack can lend half of its reserve."""
        return self.budget.slack_s(0.5 if self.budget.remaining_s is None else 1.0)

    @property
    def noise_s(self) -> float:
        """The debt that the job may show by noise alone, as its earned slack starts from nothing."""
        if self.budget.remaining_s is not None:
            return 0.0
        return min(NOISE_S, NOISE_S * (self.budget.limit - 1) / NOISE_AT)

    @property
    def least_length_s(self) -> float:
        """The length that is assumed of a job that was put back, so that no small debt bars it for ever."""
        job, budget = self.job, self.budget
        return (
            WAITED_SHARE * (job.segment_s - budget.done_s - budget.lost_s) if job and job.put_backs else 0.0
        )

    @property
    def left_s(self) -> float:
        """The job's time alone until it ends, gaps included. It is infinite if that is unknown."""
        if self.budget.remaining_s is None:
            return math.inf
        job, gaps = self.job, 1.0
        if job and job.remaining and job.budget.remaining_s:
            gaps = max(1.0, job.remaining.seconds / job.budget.remaining_s)
        return self.budget.remaining_s * gaps


def profile_of(view: ClusterView, device: DeviceView, task: Task) -> Profile | None:
    """Return a job's profile or, if it has no limit, what a sibling with no steps is seen to use."""
    profile = view.predictor.profile(kind := device.info.kind, task.workload)
    for job in device.jobs if profile is None and task.max_slowdown == math.inf else ():
        if job.task.workload == task.workload and job.first_step_at is None and job.segment_s >= SILENT_S:
            return Profile(task.workload, kind, 0, busy_share=job.busy_share, peak_memory_mib=job.memory_mib)
    return profile


def _written_off(budget: Budget, suspended_s: float) -> Budget:
    """Return a budget without the debt that suspensions have left. A job's next partners do not owe that."""
    if budget.limit == math.inf:
        return budget
    debt_s = budget.lost_s - (budget.limit - 1 - BASELINE_ERROR) * budget.done_s
    return budget.after_pause(-min(suspended_s, debt_s + REACTION_S)) if debt_s > 0 else budget
