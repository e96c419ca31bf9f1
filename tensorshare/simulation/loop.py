"""Steps the engine from one moment that matters to the next."""

import heapq
import math
from collections.abc import Callable, Sequence
from random import Random

from tensorshare.core.errors import PolicyError
from tensorshare.core.queue import Task
from tensorshare.core.records import Status
from tensorshare.core.scheduling import TICK_S, Policy
from tensorshare.engine import Engine
from tensorshare.predictors.knowledge import Knowledge
from tensorshare.results.simulation import Outcome
from tensorshare.simulation.device import Process, SimulatedDevice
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
) -> tuple[list[Outcome], float]:
    """What became of each job, in the order given, and the seconds for which devices held any."""
    order = sorted(range(len(jobs)), key=lambda at: jobs[at].arrival_s)
    queue, random, clashes = [jobs[at] for at in order], Random(seed), Clashes(world)
    engine, devices = Engine(policy, knowledge), {}
    for index in range(count):
        device = SimulatedDevice(index, world, clashes, queue, random)
        devices[device.info.address] = device
        engine.add_device(device)
    anywhere, partners = frozenset(devices), {}
    now = queue[0].arrival_s if queue else 0.0
    wakes, heap = dict.fromkeys(devices, now), [(now, address) for address in sorted(devices)]
    arrived, stalled_s = 0, 0.0

    while arrived < len(queue) or not engine.idle:
        now = min(
            heap[0][0] if heap else math.inf, queue[arrived].arrival_s if arrived < len(queue) else math.inf
        )
        while arrived < len(queue) and queue[arrived].arrival_s <= now:
            name, workload, steps, at, limit, pinned, apart, alone = queue[arrived]
            known = None if hide_lengths else steps
            engine.submit(
                Task(arrived, name, workload, limit, known, anywhere, "", at, None, pinned, apart, alone)
            )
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
                at = max(now, soonest) + TICK_S  # the supervisor would see it at its next poll
                if engine.waiting or soonest < math.inf:
                    at = min(at, now + poll_s)
            wakes[address] = at
            if at < math.inf:
                heapq.heappush(heap, (at, address))
        while heap and wakes[heap[0][1]] != heap[0][0]:
            heapq.heappop(heap)

    processes = {job: process for device in devices.values() for job, process in device.finished.items()}
    outcomes = {order[job]: _outcome(process, partners[job]) for job, process in processes.items()}
    return [outcomes[at] for at in range(len(jobs))], sum(device.busy_s for device in devices.values())


def _outcome(process: Process, partners: list[str]) -> Outcome:
    job, first_at, end = process.job, process.first_step_at, process.ended_at
    assert first_at is not None and end is not None  # noqa: PT018
    slowed = (partners or process.paused_s) and process.solo_s
    return Outcome(
        job.name,
        job.arrival_s,
        first_at,
        end,
        max(1.0, round((end - first_at) / process.solo_s, 6)) if slowed else 1.0,
        job.max_slowdown,
        partners,
        job.workload,
        process.launched_at,
        process.solo_s,
        process.paused_s,
        process.device,
        process.slot,
    )
