"""Steps the engine from one moment that matters to the next."""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import pairwise
from random import Random

from tensorshare.core.errors import PolicyError
from tensorshare.core.queue import Task
from tensorshare.core.records import Status
from tensorshare.core.scheduling import TICK_S, Policy
from tensorshare.engine import Engine
from tensorshare.predictors.knowledge import Knowledge
from tensorshare.results.simulation import Outcome, Stay, Totals
from tensorshare.simulation import fairness
from tensorshare.simulation.device import Process, SimulatedDevice, Stays
from tensorshare.simulation.world import Clashes, SimulatedJob, World

PATIENCE_S = 1e8  # with nothing running and nothing to come, for a policy that is waiting for a time


def play(
    world: World,
    jobs: Sequence[SimulatedJob],
    policy: Policy,
    knowledge: Knowledge,
    count: int,
    seed: int,
    hide_lengths: bool = False,
    poll_s: float = math.inf,
    on_arrival: Callable[[], object] = lambda: None,
    on_end: Callable[[], object] = lambda: None,
) -> tuple[list[Outcome], Totals]:
    """What became of each job, in the order given, and what the devices did in all."""
    order = sorted(range(len(jobs)), key=lambda at: jobs[at].arrival_s)
    queue, random, clashes = [jobs[at] for at in order], Random(seed), Clashes(world)
    engine, devices = Engine(policy, knowledge), dict[str, SimulatedDevice]()
    stays: Stays = defaultdict(list)
    for index in range(count):
        device = SimulatedDevice(index, world, clashes, queue, random, stays, devices)
        devices[device.info.address] = device
        engine.add_device(device)
    anywhere, partners = frozenset(devices), {}
    now = queue[0].arrival_s if queue else 0.0
    wakes, heap = dict.fromkeys(devices, now), [(now, address) for address in sorted(devices)]
    arrived, stalled_s = 0, 0.0

    while arrived < len(queue) or not engine.idle:
        now = min(
            heap[0][0] if heap else math.inf,
            queue[arrived].arrival_s if arrived < len(queue) else math.inf,
            max(getattr(policy, "due_at", math.inf), now + TICK_S),
        )
        while arrived < len(queue) and queue[arrived].arrival_s <= now:
            engine.submit(_task(arrived, queue[arrived], anywhere, hide_lengths))
            arrived += 1
            on_arrival()
        due = []
        while heap and heap[0][0] <= now:
            at, address = heapq.heappop(heap)
            if wakes[address] == at:
                wakes[address] = math.inf
                due.append(address)
        for event in engine.step(now, due):
            if isinstance(event.record, Status):
                partners[event.job] = list(event.record.partners)
                on_end()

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
                    soonest = now  # it came free as the plan was applied, which the policy has yet to see
                at = max(now, soonest) + TICK_S  # the supervisor would see it at its next poll
                if engine.waiting or soonest < math.inf:
                    at = min(at, now + poll_s)
            wakes[address] = at
            if at < math.inf:
                heapq.heappush(heap, (at, address))
        while heap and wakes[heap[0][1]] != heap[0][0]:
            heapq.heappop(heap)

    rhos = fairness.rhos([_life(stays[job], world) for job in range(len(queue))], count)
    outcomes = {order[job]: _outcome(stays[job], partners[job], rhos[job]) for job in range(len(queue))}
    services = [stay for each in stays.values() for stay in each if stay.job.service]
    totals = Totals(
        sum(device.busy_s for device in devices.values()),
        sum(device.worked_s for device in devices.values()),
        world.power,
        sum(device.overflows for device in devices.values()),
        sum((service.ended_at or 0.0) - (service.first_step_at or 0.0) for service in services),
        sum(service.missed_s for service in services),
    )
    return [outcomes[at] for at in range(len(jobs))], totals


def _task(number: int, job: SimulatedJob, devices: frozenset[str], hide_length: bool) -> Task:
    given = (job.name, job.workload, job.max_slowdown, None if hide_length else job.steps, devices, "")
    rules = (job.pinned, job.apart, job.alone)
    return Task(number, *given, job.arrival_s, None, *rules, owner=job.owner, workers=job.workers)


def _life(stays: list[Process], world: World) -> fairness.Life:
    job, last = stays[0].job, stays[-1]
    alone_s = world.workloads[job.workload].startup_s + last.step_s + _solo_s(stays)
    return fairness.Life(job.owner, job.arrival_s, last.ended_at or 0.0, alone_s, job.workers)


def _solo_s(stays: list[Process]) -> float:
    """From its very first step."""
    return sum(stay.solo_s for stay in stays) + stays[0].step_s * (len(stays) - 1)


def _outcome(stays: list[Process], partners: list[str], rho: float) -> Outcome:
    first, last, solo_s = stays[0], stays[-1], _solo_s(stays)
    job, first_at, end = first.job, first.first_step_at, last.ended_at
    assert first_at is not None and end is not None  # noqa: PT018
    paused_s = sum(stay.paused_s for stay in stays)
    slowed = (partners or paused_s or len(stays) > 1) and solo_s
    return Outcome(
        job.name,
        job.arrival_s,
        first_at,
        end,
        max(1.0, round((end - first_at) / solo_s, 6)) if slowed else 1.0,
        job.max_slowdown,
        partners,
        job.workload,
        first.launched_at,
        solo_s,
        paused_s,
        *next(iter(last.slots.items())),
        job.workers,
        job.owner,
        len(stays) - 1,
        sum((after.first_step_at or 0.0) - before.step_at for before, after in pairwise(stays)),
        rho,
        [
            Stay(device, slot, stay.launched_at, stay.first_step_at or 0.0, stay.ended_at or 0.0)
            for stay in stays
            for device, slot in stay.slots.items()
        ],
    )
