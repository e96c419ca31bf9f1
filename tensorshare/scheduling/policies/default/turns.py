"""Keeps trials fair to the queue: no job is passed over for ever, or tied to the wrong device."""

import math
import statistics
from collections import Counter
from typing import NamedTuple

from tensorshare.core.queue import PAIR, Task
from tensorshare.core.records import Refusal
from tensorshare.core.scheduling import ClusterView, DeviceView, Plan, RunningJob
from tensorshare.scheduling.policies.default.filters import Trial

# A newcomer that outlasts its group keeps the device from the oldest job, which may share with nothing.
# So it must itself have waited this share of that job's wait, give or take a little.
OVERTAKE_SHARE, OVERTAKE_FREE_S = 0.25, 60.0
# Once the oldest job has been overtaken this many times for each device that it could have, no newcomer may
# outlast its group. The same holds while the oldest job is a suspended job or a multi-worker job.
MOST_OVERTAKES = 16
STRANDED_SHARE = 0.25  # A job may be put back where that delays it by this share of a usual job's length.


class Turns:
    """The filters that look beyond one group, at the rest of the queue and at the other devices."""

    def __init__(self) -> None:
        self._overtaken = Counter[int]()  # By job id, this counts how often an oldest job has been passed.
        self._head: Task | None = None
        self._waiting = 0
        self._outlook: tuple[float, list[tuple[float, str]]] | None = None
        self._shares: dict[tuple[str, str], _Share] = {}  # This is keyed by kind of device and workload.

    def look(self, view: ClusterView, taken: Plan) -> None:
        """Find the oldest job that still waits."""
        self._waiting = len(view.waiting) - len(taken)
        self._head, self._outlook = next((task for task in view.waiting if task.id not in taken), None), None
        self._shares = {}

    def on_start(self, trial: Trial) -> None:
        """Take note that a job has been started beside others."""
        self._overtaken.update(task.id for task, _ in self._passed(trial))
        if len(self._overtaken) > 2 * len(trial.view.by_address) + 64:
            self._overtaken = Counter(dict(list(self._overtaken.items())[len(self._overtaken) // 2 :]))

    def _passed(self, trial: Trial) -> list[tuple[Task, int]]:
        """List the oldest queued job and the oldest put back here, each with its number of devices."""
        task, head = trial.newcomer.task, self._head
        found = [(head, len(trial.view.by_address))] if head and head.id != task.id else []
        oldest = min(
            (member.task for member in trial.before.put_back), key=lambda each: each.id, default=None
        )
        return found + ([(oldest, 1)] if oldest and oldest.id < task.id else [])

    def overtaking(self, trial: Trial) -> Refusal | None:
        """Refuse a job that would outlast its group, and so keep an older job waiting for too long."""
        task, now = trial.newcomer.task, trial.view.now
        longest_s = max(member.budget.remaining_s or 0.0 for member in trial.before.members)
        if trial.newcomer.job or task.resume_state or trial.newcomer.left_s <= longest_s:
            return None
        for older, devices in self._passed(trial):
            starving = (
                older.resume_state
                or older.workers > 1
                or self._overtaken[older.id] >= MOST_OVERTAKES * devices
            )
            least_wait_s = OVERTAKE_SHARE * (now - older.submitted_at) - OVERTAKE_FREE_S
            if (
                starving and trial.newcomer.addresses[0] in older.devices
            ) or now - task.submitted_at < least_wait_s:
                return trial.refusal(f"{older.name} has waited longer for a device")
        return None

    def spreading(self, trial: Trial) -> Refusal | None:
        """Refuse a job of a sweep if its device has its share of the sweep, so that devices end together."""
        view, task, group = trial.view, trial.newcomer.task, trial.before
        here = [*group.members, *group.put_back]
        if trial.newcomer.job or len(here) < PAIR or any(m.task.workload != task.workload for m in here):
            return None
        if (key := (group.kind, task.workload)) not in self._shares:
            self._shares[key] = _Share.of(view, group.kind, task)
        share = self._shares[key]
        if sum(_part_left(member.job, share.longest_s) for member in here) < share.jobs:
            return None
        return trial.refusal("the device has its share of the sweep, and the others have less")

    def stranding(self, trial: Trial) -> Refusal | None:
        """Refuse to try a job that may be put back, if another device would fall idle while it waits."""
        view, task, group = trial.view, trial.newcomer.task, trial.before
        if trial.newcomer.job or len(task.devices) <= len(group.addresses) or trial.sure:
            return None
        if any(member.job is None for member in group.members):
            return trial.refusal(
                "it may not fit, so it waits until the other jobs have started", passing=True
            )
        usual_s, frees = self._outlook = self._outlook or _outlook(view)
        others_s = [
            free_s for free_s, address in frees if address in task.devices and address not in group.addresses
        ]
        if not others_s:
            return None
        here_s = max(_free_in_s(view, device, usual_s) for device in group.devices)
        drained_s = others_s[0] + max(0, self._waiting - 1) * usual_s / (1 + len(others_s))
        # Unlike jobs of unknown length give no hint of which device comes free first.
        unknown = any(
            m.budget.remaining_s is None and m.task.workload != task.workload for m in group.members
        )
        if here_s > drained_s + STRANDED_SHARE * usual_s or (unknown and self._waiting <= len(others_s)):
            return trial.refusal("it may not fit, and another device is likely to come free first")
        return None


class _Share(NamedTuple):
    """A device's even share of a sweep and of the queue.

    Attributes:
        jobs: The number of jobs left to do, in which one that is half done counts as a half.
        longest_s: The longest that any job of the sweep has run so far.
    """

    jobs: float
    longest_s: float

    @classmethod
    def of(cls, view: ClusterView, kind: str, task: Task) -> "_Share":
        """Spread the queue over the devices that run nothing but this job's siblings, and have room."""
        groups = [
            device.all_jobs
            for address, device in view.by_address.items()
            if device.info.kind == kind and address in task.devices and address not in view.closed
            if all(job.task.workload == task.workload for job in device.all_jobs)
            and not any(refusal.cause == "memory" for refusal in view.refusals.get(address, {}).values())
        ]
        longest_s = max((job.served_s for jobs in groups for job in jobs), default=0.0)
        loads = [sum(_part_left(job, longest_s) for job in jobs) for jobs in groups]
        if len(loads) < PAIR:
            return cls(math.inf, longest_s)
        # A share is rounded to whole jobs, but a device that has about the least to do can take one more.
        return cls(max((sum(loads) + len(view.waiting)) / len(loads) - 0.5, min(loads) + 0.5), longest_s)


def _part_left(job: RunningJob | None, longest_s: float) -> float:
    """Return the part of a job that is still to do. One of unknown length is taken to last `longest_s`."""
    if job is None or not job.served_s:
        return 1.0
    length_s = job.served_s + job.remaining.seconds if job.remaining else max(job.served_s, longest_s)
    return 1 - job.served_s / length_s


def _outlook(view: ClusterView) -> tuple[float, list[tuple[float, str]]]:
    """Return the usual length of the running jobs, and when each device comes free, the soonest first."""
    devices = view.by_address.values()
    lengths_s = [
        job.served_s + view.now - d.polled_at + _left_s(view, d, job) for d in devices for job in d.jobs
    ]
    usual_s = statistics.median(lengths_s or [0.0])
    return usual_s, sorted((_free_in_s(view, device, usual_s), device.address) for device in devices)


def _left_s(view: ClusterView, device: DeviceView, job: RunningJob) -> float:
    """Return a running job's time left. One of unknown length is taken to be halfway."""
    unpolled_s = view.now - device.polled_at
    return (
        job.served_s + unpolled_s if job.remaining is None else max(0.0, job.remaining.seconds - unpolled_s)
    )


def _free_in_s(view: ClusterView, device: DeviceView, usual_s: float) -> float:
    waiting_s = math.fsum(job.remaining.seconds if job.remaining else usual_s for job in device.put_back)
    return waiting_s + max((_left_s(view, device, job) for job in device.jobs), default=0.0)
