"""Watches one service: cuts its traffic into windows, and runs the law that steers its trainer."""

import math
import statistics
from collections import deque
from typing import NamedTuple

from tensorshare.budget import latency_laws as laws
from tensorshare.budget.latency_laws import PARTS, Part
from tensorshare.core.latencies import Throttle, Traffic
from tensorshare.core.objective import Objective
from tensorshare.core.serving import ServiceView, Serving, Window

BUSY_MEMORY = 15  # windows
ATTACH_WITHIN_S = 10.0  # of a job's first work on the GPU
_FREELY = Throttle()


class Trainer(NamedTuple):
    """The job beside a service, as of one poll."""

    id: int
    stay: int
    name: str
    steps: int
    stepping_s: float  # since its first step
    held: bool
    going: bool  # it has been told to stop or to leave
    step_s: float | None  # alone


class Watch:
    """Windows count from the first request."""

    def __init__(self, objective: Objective, policy: str, serving: Serving) -> None:
        self.objective, self.serving, self._policy = objective, serving, policy
        self._started_pct = serving.thread_pct
        self._law: laws.Law | None = None
        self._trainer: Trainer | None = None
        self._step_s: float | None = None
        self._part, self._parts = Part(), deque[Part](maxlen=PARTS)
        self._closed = 0  # parts
        self._began_s: float | None = None
        self._at_s, self._part_due_s = math.inf, 0.0
        self._marks = self._attached = False
        self._busy: deque[float] = deque(maxlen=BUSY_MEMORY)
        self._counted: list[float] = []  # the device's own busy shares, in this window
        self._alone_s: deque[float] = deque(maxlen=BUSY_MEMORY)

    @property
    def throttle(self) -> Throttle:
        # One that is to save and go must be able to reach the end of its step.
        return self._law.throttle if self._law and self._trainer and not self._trainer.going else _FREELY

    def advance(
        self, job: int, at_s: float, traffic: Traffic, busy_share: float | None, trainer: Trainer | None
    ) -> None:
        """Book the time up to `at_s` after the service was submitted."""
        passed_s, self._at_s, before = max(0.0, at_s - self._at_s), at_s, self._trainer
        self._marks = self._marks or traffic.in_flight_s is not None
        self._trainer = trainer
        if trainer is None or before is None or trainer[:2] != before[:2]:
            before, self._step_s, self._started_pct = None, None, self.serving.thread_pct
            self._law = self._new_law() if trainer else None
        elif trainer.steps and not before.steps:  # what its start-up did says nothing of its steps
            self._law = self._new_law()
        self.serving.note = traffic.fault or self._check_mps(job, traffic)
        if self._began_s is None:
            if not traffic.latencies.count:
                return
            self._began_s, self._part_due_s = at_s, at_s + self.objective.window_s / PARTS
        part = self._part
        part.latencies.add(traffic.latencies)
        part.seconds += passed_s
        if traffic.in_flight_s is not None:
            part.in_flight_s = (part.in_flight_s or 0.0) + min(traffic.in_flight_s, passed_s)
        if busy_share is not None and trainer is None:
            self._counted.append(busy_share)
        self._book_trainer(part, traffic, before)
        if at_s >= self._part_due_s:
            self._close_part()
        # Latencies that cannot be read are no lull.
        if (traffic.latencies.count or traffic.fault) and isinstance(self._law, laws.Yielding):
            self._law.wake()

    def finish(self) -> None:
        """The service has ended, so its last window is a short one."""
        parts = [*list(self._parts)[len(self._parts) - self._closed % PARTS :], self._part]
        if any(part.latencies.count for part in parts):
            self._close_window(parts)

    def view(self) -> ServiceView:
        serving, split = self.serving, self.objective.split
        busy = statistics.fmean(self._busy) if self._busy else 1.0
        restart = self._attached and self._trainer and self.serving.thread_pct != self._started_pct
        return ServiceView(
            bool(self._busy),
            serving.unattainable or serving.evidence[-1:] == [False],
            busy,
            laws.trainer_bound(split or self._first_share(), busy, self._marks and not split),
            not self.throttle.share,
            f"to give it {self.serving.thread_pct}% of the GPU's threads" if restart else "",
        )

    def _new_law(self) -> laws.Law | None:
        if self.objective.split:
            return laws.FixedSplit(self.objective.split)
        if self._policy == "tensorshare":
            return laws.Yielding(self.objective, self._first_share())
        return laws.GpuColo(self.objective) if self._policy == "gpucolo" else None

    def _first_share(self) -> float:
        if self._marks or not self._alone_s:
            return 1.0 if self._marks else laws.LEAST_SHARE
        alone_s, busy = statistics.fmean(self._alone_s), statistics.fmean(self._busy)
        return laws.affordable_share(self.objective, alone_s, busy)

    def _book_trainer(self, part: Part, traffic: Traffic, before: Trainer | None) -> None:
        if (trainer := self._trainer) is None:
            return
        if before and before.held and trainer.held and before.steps == trainer.steps:
            part.excused += traffic.latencies.over(laws.AIM * self.objective.latency_s)
        else:
            part.shared = True
        if self._step_s is None and trainer.steps > 1 and trainer.stepping_s:
            self._step_s = trainer.step_s or trainer.stepping_s / (trainer.steps - 1)
        part.step_s, steps = self._step_s, trainer.steps - (before or trainer).steps
        if steps and trainer.step_s is None:
            part.trained_s = None
        elif part.trained_s is not None:
            part.trained_s += steps * (trainer.step_s or 0.0)

    def _close_part(self) -> None:
        self._parts.append(self._part)
        self._part, self._closed = Part(), self._closed + 1
        length_s = self.objective.window_s / PARTS
        self._part_due_s = max(self._part_due_s + length_s, self._at_s + length_s / 2)
        if self._closed % PARTS == 0:
            self._close_window(list(self._parts))
        if self._law:
            self._law.update(list(self._parts))
        if isinstance(self._law, laws.GpuColo) and self._attached:
            self.serving.thread_pct = laws.next_thread_pct(
                self._started_pct, self._law.unslept_s, self.objective
            )

    def _close_window(self, parts: list[Part]) -> None:
        seconds = sum(part.seconds for part in parts) or 1e-9
        latency_s, shared = laws.figure_s(parts, self.objective), any(part.shared for part in parts)
        trained = [part.trained_s for part in parts if part.trained_s is not None]
        missed = latency_s is not None and latency_s > self.objective.latency_s
        window = Window(
            round(self._at_s, 2),
            sum(part.latencies.count for part in parts),
            latency_s,
            round(min(1.0, sum(trained) / seconds), 3) if len(trained) == len(parts) else None,
            not shared or (missed and laws.excused(parts, self.objective)),
        )
        self.serving.add(window, self.objective.latency_s)
        counted, self._counted = self._counted, []
        if self._marks:
            self._busy.append(min(1.0, sum(part.in_flight_s or 0.0 for part in parts) / seconds))
        elif not shared:  # by Little's law, the summed latencies bound the time in flight
            summed = sum(part.latencies.total_s for part in parts) / seconds
            self._busy.append(min(summed, statistics.fmean(counted or [1.0]), 1.0))
        if latency_s is not None and not shared:
            self._alone_s.append(latency_s)

    def _check_mps(self, job: int, traffic: Traffic) -> str:
        """A client that cannot reach the daemon runs on without it, and says nothing."""
        trainer = self._trainer
        self._attached = bool(trainer and {job, trainer.id} <= traffic.under_mps)
        if not self.objective.mps:
            return ""
        serving_s = 0.0 if self._began_s is None else self._at_s - self._began_s
        patience_s = min(ATTACH_WITHIN_S, 4 * self.objective.window_s)
        if job not in traffic.under_mps and serving_s > patience_s:
            return "it has not attached to MPS, and runs without"
        if trainer and trainer.id not in traffic.under_mps and trainer.stepping_s > patience_s:
            return f"{trainer.name} has not attached to MPS, and runs without"
        return ""
