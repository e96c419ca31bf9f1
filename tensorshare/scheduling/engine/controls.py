"""Changes the phase of a job that is on its devices, and tells them what to do about it."""

from collections.abc import Callable
from typing import cast

from tensorshare.core.device import ServingDevice
from tensorshare.core.phases import Phase
from tensorshare.core.records import State
from tensorshare.core.scheduling import Event, ServicePlacement
from tensorshare.scheduling.budget.latency_laws import LEAST_SHARE
from tensorshare.scheduling.engine.groups import Groups
from tensorshare.scheduling.engine.timings import Timings
from tensorshare.scheduling.engine.tracker import Tracker
from tensorshare.scheduling.engine.views import Views

_TOO_MANY = "ran {} ranks on {} devices. Set workers= to match, or spawns=True if it starts its own"


class Controls:
    """Pauses, puts back, suspends and stops jobs. Each `reason` goes into the event that is published."""

    def __init__(
        self, groups: Groups, views: Views, timings: Timings, publish: Callable[[Event], None]
    ) -> None:
        self._groups, self._views, self._timings, self._publish = groups, views, timings, publish

    def set_paused(self, tracker: Tracker, paused: bool, reason: str, now: float) -> None:
        """Pause a job in its group, or let it go on."""
        tracker.enter(Phase.PAUSED if paused else Phase.RUNNING)
        self.tell_paused(tracker, now)
        self._publish(Event(now, tracker.task.id, "paused" if paused else "resumed", reason))
        self._views.on_pause(tracker)

    def set_put_back(self, tracker: Tracker, put_back: bool, reason: str, now: float) -> None:
        """Put a job back, or let it rejoin its group, unless its phase does not allow that."""
        if tracker.may_enter(phase := Phase.PUT_BACK if put_back else Phase.RUNNING):
            self._enter(tracker, phase, now)
            self.tell_paused(tracker, now)
            tracker.put_backs.reason = reason if put_back else ""
            self._publish(Event(now, tracker.task.id, "put back" if put_back else "went on", reason))
            self._views.on_regroup(tracker.addresses[0])

    def tell_paused(self, tracker: Tracker, now: float) -> None:
        """Tell a job's devices whether it is to stand still."""
        for device in self._groups.devices_of(tracker):
            device.set_paused(tracker.task.id, tracker.paused, now)

    def suspend(self, tracker: Tracker, reason: str, now: float) -> None:
        """Ask a job to save its state and free its devices, if it can."""
        if tracker.can_suspend:
            tracker.account.history.moving = tracker.put_back
            self._enter(tracker, Phase.SUSPENDING, now)
            for device in self._groups.devices_of(tracker):
                device.suspend(tracker.task.id, now)
            self._publish(Event(now, tracker.task.id, "leaving", reason))
            self._views.on_regroup(tracker.addresses[0])

    def stop(self, tracker: Tracker, state: State, reason: str, now: float) -> None:
        """Tell a job to end, in this state."""
        self._enter(tracker, Phase.STOPPING, now)
        tracker.stopped_as, tracker.stop_reason, tracker.profiler = state, reason, None
        for device in self._groups.devices_of(tracker):
            device.stop(tracker.task.id, now, abruptly=tracker.task.dry_run is not None)

    def throttle_beside(self, service: Tracker, placement: ServicePlacement, now: float) -> None:
        """Have the trainer beside a service give way as planned."""
        assert service.service is not None
        service.service.serving.thread_pct = placement.thread_pct
        device = cast(ServingDevice, self._groups.devices[placement.device])
        device.steer_trainer(placement.throttle, placement.thread_pct, now)
        for trainer in self._groups.partners_of(service):
            trainer.ledger.throttle = max(LEAST_SHARE, placement.throttle.share)

    def review(self, tracker: Tracker, now: float) -> None:
        """Act on a live job that has lost a rank, has too many, is over its time, or declines to leave."""
        task, ranks = tracker.task, len(tracker.sample.ranks)
        if not tracker.may_enter(Phase.FAILING):
            return
        if task.workers > 1 and tracker.ranks.failure:
            self._enter(tracker, Phase.FAILING, now)
            for device in self._groups.devices_of(tracker):
                device.stop(task.id, now)
        elif ranks > task.workers > 1:
            self.stop(tracker, "failed", _TOO_MANY.format(ranks, task.workers), now)
        elif tracker.over_time:
            self.stop(tracker, "failed", f"reached its time limit of {task.time_limit_s:g} s", now)
        elif tracker.phase is Phase.SUSPENDING and not tracker.sample.suspend_method:
            history = tracker.account.history
            self._enter(tracker, Phase.PUT_BACK if history.moving else Phase.RUNNING, now)
            history.moving = False
            if tracker.put_back:
                self.tell_paused(tracker, now)
            self._publish(Event(now, task.id, "resumed", "it could not be suspended"))

    def _enter(self, tracker: Tracker, phase: Phase, now: float) -> None:
        """Move a job to another phase. If it so leaves its group or rejoins it, time the group afresh."""
        was_put_back, partners = tracker.put_back, self._groups.partners_of(tracker)
        tracker.enter(phase)
        if was_put_back:
            self._groups.rejoin(tracker)
        if tracker.put_back != was_put_back:
            self._timings.on_regroup((tracker, *(partners or self._groups.partners_of(tracker))), now)
