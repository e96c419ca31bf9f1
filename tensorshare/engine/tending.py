"""Joins a service's watch to its device, and to the account of the trainer beside it."""

from collections.abc import Sequence
from typing import cast

from tensorshare.budget.latency_laws import LEAST_SHARE
from tensorshare.budget.ledger import EVEN_SPLIT
from tensorshare.core.scheduling import Device, ServingDevice
from tensorshare.engine.services import Trainer, Watch
from tensorshare.engine.tracker import Tracker


def tend(service: Tracker, watch: Watch, tenants: Sequence[Tracker], device: Device, now: float) -> None:
    """Once after each poll."""
    sample = service.sample
    other = next((tracker for tracker in tenants if tracker is not service and not tracker.sample.exit), None)
    if sample.traffic:
        at_s, busy = service.queued_s + service.run_s, sample.usage.busy_share if sample.usage else None
        watch.advance(service.task.id, at_s, sample.traffic, busy, _trainer(other) if other else None)
    if sample.exit:
        watch.finish()
    else:
        cast(ServingDevice, device).steer_trainer(watch.throttle, watch.serving.thread_pct, now)
    if other:  # or a step that is drawn out by rests would pass for validation at an even split
        other.ledger.stepless_slowdown = max(EVEN_SPLIT, 1 / max(LEAST_SHARE, watch.throttle.share))


def _trainer(tracker: Tracker) -> Trainer:
    ledger = tracker.ledger
    return Trainer(
        tracker.task.id,
        tracker.earlier.count,
        tracker.task.name,
        ledger.steps,
        ledger.elapsed_s,
        tracker.sample.held,
        bool(tracker.leaving or tracker.stopping),
        ledger.solo.step_s,
    )
