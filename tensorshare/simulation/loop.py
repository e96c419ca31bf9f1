"""The simulator's event loop, which steps the engine from one moment that matters to the next."""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise
from random import Random

from tensorshare.core.errors import PolicyError
from tensorshare.core.queue import Task
from tensorshare.core.records import Status
from tensorshare.core.scheduling import TICK_S, Policy
from tensorshare.prediction.predictor import SlowdownPredictor
from tensorshare.scheduling.scheduler import Scheduler
from tensorshare.simulation import fairness
from tensorshare.simulation.device import SimulatedDevice
from tensorshare.simulation.process import Process, Segments
from tensorshare.simulation.result import Outcome, Segment, Totals
from tensorshare.simulation.world import SimulatedJob, Unplayable, World

# With nothing running and nothing to come, a policy may be waiting for a time. It is given this long.
PATIENCE_S = 1e8
_POLICY = "simulated"  # The scheduler knows the policy under test by this name.


def play(
    world: World,
    jobs: Sequence[SimulatedJob],
    policy: Policy,
    predictor: SlowdownPredictor,
    count: int,
    seed: int,
    hide_lengths: bool = False,
    poll_s: float = math.inf,
    on_arrival: Callable[[], object] = lambda: None,
    on_end: Callable[[], object] = lambda: None,
) -> tuple[list[Outcome], Totals]:
    """Simulate the jobs to their ends. Return their outcomes, in the order given, and the devices' totals.

    Args:
        count: The number of devices.
        hide_lengths: Whether to keep each job's steps from the policy.
        poll_s: The longest time between two polls of a device, while anything can still happen on it.
        on_arrival: A function to call after each job arrives.
        on_end: A function to call after each job ends.

    Raises:
        PolicyError: The policy fails, or leaves jobs waiting or paused for ever.
    """
    order = sorted(range(len(jobs)), key=lambda at: jobs[at].arrival_s)
    queue, random, unplayable = [jobs[at] for at in order], Random(seed), Unplayable(world)
    scheduler, devices = Scheduler(predictor, {_POLICY: policy}), dict[str, SimulatedDevice]()
    engine = scheduler.engine
    segments: Segments = defaultdict(list)
    for index in range(count):
        device = SimulatedDevice(index, world, unplayable, queue, random, segments, devices)
        devices[device.info.address] = device
        engine.add_device(device)
    for device in devices.values() if world.imperfections.host_share else ():
        device.neighbours = [each for each in devices.values() if each.info.machine == device.info.machine]
    all_addresses, retry_at = frozenset(devices), math.inf
    now = queue[0].arrival_s if queue else 0.0
    wakes, heap = dict.fromkeys(devices, now), [(now, address) for address in sorted(devices)]
    arrived, stalled_s = 0, 0.0

    while arrived < len(queue) or not engine.idle:
        now = min(
            heap[0][0] if heap else math.inf,
            queue[arrived].arrival_s if arrived < len(queue) else math.inf,
            max(min(scheduler.by_run.due_at, retry_at), now + TICK_S),
        )
        while arrived < len(queue) and queue[arrived].arrival_s <= now:
            engine.submit(_task(arrived, queue[arrived], all_addresses, hide_lengths))
            arrived += 1
            on_arrival()
        due: list[str] = []
        while heap and heap[0][0] <= now:
            at, address = heapq.heappop(heap)
            if wakes[address] == at:
                wakes[address] = math.inf
                due += (each.info.address for each in devices[address].neighbours)
        retry_at = math.inf
        for event in engine.step(now, due):
            if event.kind in ("put back", "went on"):
                devices[engine.running[event.job].addresses[0]].set_put_back(
                    event.job, event.kind == "put back"
                )
            elif isinstance(event.record, Status) and event.record.crowded_out:
                # As in a lab, a restartable job goes to the back of the queue, and will run alone.
                task = _task(event.job, queue[event.job], all_addresses, hide_lengths)
                engine.submit(replace(task, submitted_at=now, alone=True, pinned=None))
                retry_at = now
            elif isinstance(event.record, Status):
                on_end()
        if failure := scheduler.by_run.failures.get(_POLICY):
            raise failure

        stalled = arrived == len(queue) and not any(device.working for device in devices.values())
        stalled_s = 2 * stalled_s + TICK_S if stalled else 0.0
        if stalled_s > PATIENCE_S:
            left = [task.name for task in engine.waiting] + [t.task.name for t in engine.running.values()]
            raise PolicyError(
                f"The policy leaves {len(left):,} jobs waiting or paused for ever, such as {left[0]!r}."
            )
        for address in devices if stalled else engine.polled:
            at = now + stalled_s
            if not stalled:
                soonest = min(devices[address].next_change_at(), now + engine.quiet_s(address))
                if engine.waiting and address not in due and not devices[address].working:
                    # The device came free as the plan was applied, and the policy has yet to see that.
                    soonest = now
                at = max(now, soonest) + TICK_S  # The supervisor would see the change at its next poll.
                if engine.waiting or soonest < math.inf:
                    at = min(at, now + poll_s)
            wakes[address] = at
            if at < math.inf:
                heapq.heappush(heap, (at, address))
        while heap and wakes[heap[0][1]] != heap[0][0]:
            heapq.heappop(heap)

    crashes = sum(segment.out_of_memory for each in segments.values() for segment in each)
    for each in segments.values():
        each[:] = [segment for segment in each if not segment.out_of_memory]
    rhos = fairness.rhos([_life(segments[job], world) for job in range(len(queue))], count)
    outcomes = {order[job]: _outcome(segments[job], rhos[job]) for job in range(len(queue))}
    services = [segment for each in segments.values() for segment in each if segment.job.service]
    totals = Totals(
        sum(device.busy_s for device in devices.values()),
        sum(device.worked_s for device in devices.values()),
        world.power,
        crashes + sum(device.overflows for device in devices.values()),
        sum((service.ended_at or 0.0) - (service.first_step_at or 0.0) for service in services),
        sum(service.missed_s for service in services),
        max(device.largest_group for device in devices.values()),
    )
    return [outcomes[at] for at in range(len(jobs))], totals


def _task(number: int, job: SimulatedJob, devices: frozenset[str], hide_length: bool) -> Task:
    return Task(
        id=number,
        name=job.name,
        workload=job.workload,
        max_slowdown=job.max_slowdown,
        steps=None if hide_length else job.steps,
        devices=devices,
        policy=_POLICY,
        submitted_at=job.arrival_s,
        pinned=job.pinned,
        apart=job.apart,
        alone=job.alone,
        owner=job.owner,
        workers=job.workers,
        max_jobs_per_device=job.max_jobs_per_device,
    )


def _life(segments: list[Process], world: World) -> fairness.Life:
    job, last = segments[0].job, segments[-1]
    alone_s = world.workloads[job.workload].startup_s + last.step_s + _solo_s(segments)
    return fairness.Life(job.owner, job.arrival_s, last.ended_at or 0.0, alone_s, job.workers)


def _solo_s(segments: list[Process]) -> float:
    """Return the time that a job's work takes alone, counted from its very first step."""
    return sum(segment.solo_s for segment in segments) + segments[0].step_s * (len(segments) - 1)


def _outcome(segments: list[Process], rho: float) -> Outcome:
    first, last, solo_s = segments[0], segments[-1], _solo_s(segments)
    job, first_at, end = first.job, first.first_step_at, last.ended_at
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
        arrival_s=job.arrival_s,
        launch_s=first.launched_at,
        start_s=first_at,
        end_s=end,
        solo_s=solo_s,
        paused_s=paused_s,
        slowdown=max(1.0, round((end - first_at - put_back_s) / solo_s, 6)) if slowed else 1.0,
        max_slowdown=job.max_slowdown,
        partners=[other.job.name for segment in segments for other in segment.met if not other.out_of_memory],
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
