"""Writing to the store why each job waits. Nothing is judged here: the refusals are the scheduler's own."""

import math
from collections import defaultdict

from tensorshare.core.phases import Phase
from tensorshare.core.records import Refusal
from tensorshare.runtime.store import Store
from tensorshare.runtime.supervisor.intake import Intake
from tensorshare.scheduling.scheduler import Scheduler


def write_reasons(store: Store, scheduler: Scheduler, intake: Intake) -> None:
    """Store each waiting job's reason, and for each device what keeps the next job off it."""
    engine = scheduler.engine
    by_job: dict[int, list[tuple[str, Refusal]]] = defaultdict(list)
    by_address: dict[str, list[tuple[int, Refusal]]] = defaultdict(list)
    for job, address, refusal in scheduler.refusals():
        by_job[job].append((address, refusal))
        by_address[address].append((job, refusal))
    for address, device in engine.polled.items():
        if kept := [job for job in device.jobs if not job.allowance_s]:
            store.waits.forget_overtaken_refusals(kept[-1].task.id, address, len(kept))
        # A pause keeps every job out for a moment, which would hide what bounds the group's size.
        if address in by_address and all(job.phase is Phase.RUNNING for job in device.jobs):
            job, refusal = min(by_address[address], key=_nearness)
            store.waits.set_refusal(job, address, refusal)

    reasons = intake.reasons()
    for job, refusals in by_job.items():
        address, refusal = min(refusals, key=_nearness)
        place = f"on {engine.devices[address].info.name}, " if address and len(engine.devices) > 1 else ""
        reasons[job] = place + refusal.reason
    for job, tracker in engine.running.items():
        if tracker.put_back:
            lasting = (
                refusal.reason
                for _, refusal in by_job.get(job, ())
                if refusal.cause != "other" and not refusal.passing
            )
            name = engine.devices[tracker.addresses[0]].info.name
            reasons[job] = f"put back on {name}: {next(lasting, tracker.put_backs.reason)}"
    store.waits.set_reasons(reasons)


def _nearness(found: tuple[object, Refusal]) -> tuple[bool, float]:
    """Rank refusals by how near they are to letting a job in."""
    return not found[1].passing, found[1].looser_limit or math.inf
