"""Describes running and waiting jobs in one shape, for the policies that rank them all together."""

from typing import NamedTuple

from tensorshare.core.budget import PROFILE_ERROR, RemainingTime
from tensorshare.core.queue import Task
from tensorshare.core.scheduling import ClusterView


class Claim(NamedTuple):
    """A running or waiting job, as a preemptive policy ranks it.

    Attributes:
        remaining: The job's remaining time, or None if its length is unknown.
        served_s: For how long the job has held devices in all.
        move_s: The cost of suspending and resuming the job. It is None unless the job is known to support
            that.
        devices: The addresses of the devices that the job is on. A waiting job has none.
        segment_s: The time since a running job last started or resumed.
        anchored: True for a running job that could resume only on its present devices.
    """

    task: Task
    remaining: RemainingTime | None
    served_s: float
    move_s: float | None = None
    devices: tuple[str, ...] = ()
    segment_s: float = 0.0
    anchored: bool = False

    @property
    def likely_s(self) -> float:
        """The best guess at the job's remaining time.

        A job of unknown length is taken to be halfway. So a new one looks short, and gets a turn in which it
        can be timed.
        """
        return self.served_s if self.remaining is None else self.remaining.seconds

    def waited_s(self, now: float) -> float:
        """Return the time that the job has spent without devices since it was submitted."""
        return now - self.task.submitted_at - self.served_s


def claims(view: ClusterView) -> list[Claim]:
    """List a claim for each running and waiting job. A suspending job is left out until it waits again."""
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
