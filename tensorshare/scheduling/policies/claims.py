"""Running and waiting jobs in one shape, for policies that rank them all."""

from typing import NamedTuple

from tensorshare.core.budget import PROFILE_ERROR, RemainingTime
from tensorshare.core.queue import Task
from tensorshare.core.scheduling import ClusterView


class Claim(NamedTuple):
    task: Task
    remaining: RemainingTime | None
    served_s: float  # for which it has held devices
    move_s: float | None = None  # None unless it is known that it can be suspended
    devices: tuple[str, ...] = ()  # that it is on
    segment_s: float = 0.0
    anchored: bool = False

    @property
    def likely_s(self) -> float:
        """A job of unknown length is taken to be halfway. So a new one looks short, and gets sampled."""
        return self.served_s if self.remaining is None else self.remaining.seconds

    def waited_s(self, now: float) -> float:
        return now - self.task.submitted_at - self.served_s


def claims(view: ClusterView) -> list[Claim]:
    """Those that are leaving are left out, until they wait."""
    running: dict[int, Claim] = {}
    for address, device in view.by_address.items():
        for job in device.jobs:
            if known := running.get(job.task.id):
                running[job.task.id] = known._replace(devices=(*known.devices, address))
            elif not job.leaving:
                unseen_s, remaining = view.now - device.polled_at, job.remaining
                remaining = remaining and RemainingTime(
                    max(0.0, remaining.seconds - unseen_s), remaining.error
                )
                served_s, segment_s = job.served_s + unseen_s, job.segment_s + unseen_s
                running[job.task.id] = Claim(
                    job.task, remaining, served_s, job.move_s, (address,), segment_s, job.anchored
                )
    found, any_device = list(running.values()), next(iter(view.by_address.values()))
    for task in view.waiting:
        if resume_state := task.resume_state:
            found.append(Claim(task, resume_state.remaining, resume_state.served_s, resume_state.move_s))
        else:
            length_s = view.length_s(any_device, task)
            found.append(
                Claim(task, None if length_s is None else RemainingTime(length_s, PROFILE_ERROR), 0.0)
            )
    return found
