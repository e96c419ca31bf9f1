"""The simulator's event loop, which steps the engine from one moment that matters to the next."""

import heapq
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from tensorshare.core.errors import PolicyError
from tensorshare.core.queue import Task
from tensorshare.core.records import Status
from tensorshare.core.scheduling import TICK_S, Policy
from tensorshare.prediction.predictor import SlowdownPredictor
from tensorshare.scheduling.scheduler import Scheduler
from tensorshare.simulation.device import SimulatedCluster
from tensorshare.simulation.outcomes import outcomes_of
from tensorshare.simulation.result import Outcome, Totals
from tensorshare.simulation.world import SimulatedJob, World

# With nothing running and nothing to come, a policy may be waiting for a time. It is given this long.
PATIENCE_S = 1e8
_POLICY = "simulated"  # The scheduler knows the policy under test by this name.


class _Alarms:
    """The time at which each device is next to be polled. Setting it again replaces the earlier one."""

    def __init__(self, addresses: Iterable[str], at: float) -> None:
        self._at = dict.fromkeys(addresses, at)
        self._heap = [(at, address) for address in sorted(self._at)]  # It may hold times that were replaced.

    def set(self, address: str, at: float) -> None:
        self._at[address] = at
        if at < math.inf:
            heapq.heappush(self._heap, (at, address))

    def next_at(self) -> float:
        while self._heap and self._at[self._heap[0][1]] != self._heap[0][0]:
            heapq.heappop(self._heap)
        return self._heap[0][0] if self._heap else math.inf

    def pop_due(self, now: float) -> list[str]:
        due = []
        while self.next_at() <= now < math.inf:
            due.append(heapq.heappop(self._heap)[1])
            self._at[due[-1]] = math.inf
        return due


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
    order = sorted(range(len(jobs)), key=lambda at: jobs[at].task.submitted_at)
    cluster = SimulatedCluster(world, [jobs[at] for at in order], count, seed)
    scheduler, devices = Scheduler(predictor, {_POLICY: policy}), cluster.devices
    engine, addresses = scheduler.engine, frozenset(devices)
    for device in devices.values():
        engine.add_device(device)

    def task_of(job: int) -> Task:
        task = cluster.jobs[job].task
        steps = None if hide_lengths else task.steps
        return replace(task, id=job, steps=steps, devices=addresses, policy=_POLICY)

    arrivals = [*(job.task.submitted_at for job in cluster.jobs), math.inf]
    now, arrived, stalled_s, retry_at = arrivals[0], 0, 0.0, math.inf
    alarms = _Alarms(devices, now)
    while arrived < len(jobs) or not engine.idle:
        now = min(
            alarms.next_at(), arrivals[arrived], max(min(scheduler.by_run.due_at, retry_at), now + TICK_S)
        )
        while arrived < len(jobs) and arrivals[arrived] <= now:
            engine.submit(task_of(arrived))
            arrived += 1
            on_arrival()
        due = [each.info.address for address in alarms.pop_due(now) for each in devices[address].neighbours]
        retry_at = math.inf
        for event in engine.step(now, due):
            if event.kind in ("put back", "went on"):
                device = devices[engine.running[event.job].addresses[0]]
                device.set_put_back(event.job, event.kind == "put back")
            elif isinstance(event.record, Status) and event.record.crowded_out:
                # As in a lab, the job goes to the back of the queue, and will run alone.
                engine.submit(replace(task_of(event.job), submitted_at=now, alone=True, pinned=None))
                retry_at = now
            elif isinstance(event.record, Status):
                on_end()
        if failure := scheduler.by_run.failures.get(_POLICY):
            raise failure

        stalled = arrived == len(jobs) and not any(device.working for device in devices.values())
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
            alarms.set(address, at)

    outcomes, totals = outcomes_of(cluster)
    return [outcome for _, outcome in sorted(zip(order, outcomes, strict=True))], totals
