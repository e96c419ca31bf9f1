"""Works out what became of each job from the simulated devices' own records, and not from the engine's."""

import math
from itertools import pairwise

from tensorshare.simulation import fairness
from tensorshare.simulation.device import SimulatedCluster
from tensorshare.simulation.process import Process
from tensorshare.simulation.result import Outcome, Segment, Totals


def outcomes_of(cluster: SimulatedCluster) -> tuple[list[Outcome], Totals]:
    """Return each job's outcome by its id, and the devices' totals, once all jobs have ended."""
    attempts, devices = cluster.segments.values(), cluster.devices.values()
    crashes = sum(segment.out_of_memory for each in attempts for segment in each)
    services = [
        segment for each in attempts for segment in each if segment.service and not segment.out_of_memory
    ]
    jobs = [[s for s in cluster.segments[job] if not s.out_of_memory] for job in range(len(cluster.jobs))]
    totals = Totals(
        busy_s=sum(device.busy_s for device in devices),
        worked_s=sum(device.worked_s for device in devices),
        power=cluster.world.power,
        overflows=crashes + sum(device.overflows for device in devices),
        served_s=sum((service.ended_at or 0.0) - (service.first_step_at or 0.0) for service in services),
        missed_s=sum(map(_missed_s, services)),
        largest_group=max(device.largest_group for device in devices),
    )
    return list(map(_outcome, jobs, fairness.rhos(list(map(_life, jobs)), len(devices)))), totals


def _missed_s(service: Process) -> float:
    """Return the time for which a service was over its objective."""
    total_s, began, ended = 0.0, service.first_step_at or 0.0, service.ended_at or 0.0
    for guests, colocation in reversed(service.guests):
        newest = max(guests, key=lambda guest: guest.launched_at)
        met = max(began, newest.launched_at)
        parted = min(ended, max(guest.ended_at or 0.0 for guest in guests))
        stepping, ended = min(max(met, newest.first_step_at or math.inf), parted), met
        if service.beside_start_up > service.task.max_slowdown:
            total_s += max(0.0, stepping - met)
        total_s += colocation.missed_s(parted - stepping)
    return total_s


def _life(segments: list[Process]) -> fairness.Life:
    task, last = segments[0].task, segments[-1]
    alone_s = last.workload.startup_s + last.step_s + _solo_s(segments)
    return fairness.Life(task.owner, task.submitted_at, last.ended_at or 0.0, alone_s, task.workers)


def _solo_s(segments: list[Process]) -> float:
    """Return the time that a job's work takes alone, counted from its very first step."""
    return sum(segment.solo_s for segment in segments) + segments[0].step_s * (len(segments) - 1)


def _outcome(segments: list[Process], rho: float) -> Outcome:
    first, last, solo_s = segments[0], segments[-1], _solo_s(segments)
    job, first_at, end = first.task, first.first_step_at, last.ended_at
    assert first_at is not None and end is not None  # noqa: PT018
    paused_s = sum(segment.paused_s for segment in segments)
    # A job that is moved while it is put back is still waiting.
    between_s = [
        ((b.first_step_at or 0.0) - (a.ended_at or 0.0) + a.leaving_s, a.put_back)
        for a, b in pairwise(segments)
    ]
    put_back_s = sum(segment.put_back_s for segment in segments) + sum(
        s for s, waiting in between_s if waiting
    )
    slowed = (first.beside or paused_s or first.core_wait_s or len(segments) > 1) and solo_s
    device, slot = next(iter(last.slots.items()))
    return Outcome(
        name=job.name,
        job=job.workload,
        workers=job.workers,
        owner=job.owner,
        arrival_s=job.submitted_at,
        launch_s=first.launched_at,
        start_s=first_at,
        end_s=end,
        solo_s=solo_s,
        paused_s=paused_s,
        slowdown=max(1.0, round((end - first_at - put_back_s) / solo_s, 6)) if slowed else 1.0,
        max_slowdown=job.max_slowdown,
        partners=[
            other.task.name for segment in segments for other in segment.met if not other.out_of_memory
        ],
        device=device,
        slot=slot,
        suspensions=len(segments) - 1,
        suspended_s=sum(seconds for seconds, waiting in between_s if not waiting),
        put_back_s=put_back_s,
        rho=rho,
        segments=[
            Segment(device, slot, segment.launched_at, segment.first_step_at or 0.0, segment.ended_at or 0.0)
            for segment in segments
            for device, slot in segment.slots.items()
        ],
    )
