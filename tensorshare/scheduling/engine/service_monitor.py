"""Cuts one service's traffic into windows, and keeps its record against its objective."""

import math
import statistics
from collections import deque
from typing import NamedTuple

from tensorshare.core.latencies import Part, Traffic
from tensorshare.core.objective import Objective
from tensorshare.core.serving import ServiceView, Serving, Window
from tensorshare.scheduling.budget import latency_laws as laws
from tensorshare.scheduling.budget.latency_laws import PARTS

REMEMBERED_WINDOWS = 15
ATTACH_WITHIN_S = 10.0  # A job should have attached to MPS this long after its first work on the GPU.


class Trainer(NamedTuple):
    """The job beside a service, as of one poll."""

    id: int
    suspensions: int
    name: str
    steps: int
    stepping_s: float  # This is the time since its first step.
    standing_still: bool
    solo_step_s: float | None


class ServiceMonitor:
    """Measures a service. Windows count from its first request, and each has `PARTS` parts.

    It decides nothing: a policy reads the parts in its view, and throttles the trainer.
    """

    def __init__(self, objective: Objective, serving: Serving | None = None) -> None:
        self.objective, self.serving = objective, serving or Serving()
        self._trainer: Trainer | None = None
        self._step_s: float | None = None
        self._part, self._parts = Part(), deque[Part](maxlen=PARTS)
        self._parts_closed = 0
        self._began_s: float | None = None
        self._at_s, self._part_due_s = math.inf, 0.0
        self._marks_requests = self._under_mps = self._has_traffic = False
        self._busy: deque[float] = deque(maxlen=REMEMBERED_WINDOWS)
        self._counted: list[float] = []  # These are the device's own busy shares in the present window.
        self._alone_s: deque[float] = deque(maxlen=REMEMBERED_WINDOWS)

    def advance(
        self, job: int, at_s: float, traffic: Traffic, busy_share: float | None, trainer: Trainer | None
    ) -> None:
        """Book the time up to `at_s` after the service was submitted. `job` is the service's id."""
        passed_s, self._at_s, before = max(0.0, at_s - self._at_s), at_s, self._trainer
        self._marks_requests = self._marks_requests or traffic.in_flight_s is not None
        self._has_traffic = bool(traffic.latencies.count or traffic.fault)  # Unread latencies are no lull.
        self._trainer = trainer
        if trainer is None or before is None or trainer[:2] != before[:2]:
            before, self._step_s = None, None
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

    def finish(self) -> None:
        """Close the last window, which is a short one, after the service has ended."""
        parts = [*list(self._parts)[len(self._parts) - self._parts_closed % PARTS :], self._part]
        if any(part.latencies.count for part in parts):
            self._close_window(parts)

    def view(self) -> ServiceView:
        """Return what a policy may know of the service."""
        return ServiceView(
            busy_share=statistics.fmean(self._busy) if self._busy else None,
            alone_s=statistics.fmean(self._alone_s) if self._alone_s else None,
            misses_alone=self.serving.unattainable or self.serving.evidence[-1:] == [False],
            marks_requests=self._marks_requests,
            has_traffic=self._has_traffic,
            parts=tuple(self._parts),
            parts_closed=self._parts_closed,
            under_mps=self._under_mps,
            thread_pct=self.serving.thread_pct,
        )

    def _book_trainer(self, part: Part, traffic: Traffic, before: Trainer | None) -> None:
        if (trainer := self._trainer) is None:
            return
        if before and before.standing_still and trainer.standing_still and before.steps == trainer.steps:
            part.excused += traffic.latencies.over(laws.AIM * self.objective.latency_s)
        else:
            part.shared = True
        if self._step_s is None and trainer.steps > 1 and trainer.stepping_s:
            self._step_s = trainer.solo_step_s or trainer.stepping_s / (trainer.steps - 1)
        part.step_s, steps = self._step_s, trainer.steps - (before or trainer).steps
        if steps and trainer.solo_step_s is None:
            part.trained_s = None
        elif part.trained_s is not None:
            part.trained_s += steps * (trainer.solo_step_s or 0.0)

    def _close_part(self) -> None:
        self._parts.append(self._part)
        self._part, self._parts_closed = Part(), self._parts_closed + 1
        length_s = self.objective.window_s / PARTS
        self._part_due_s = max(self._part_due_s + length_s, self._at_s + length_s / 2)
        if self._parts_closed % PARTS == 0:
            self._close_window(list(self._parts))

    def _close_window(self, parts: list[Part]) -> None:
        seconds = sum(part.seconds for part in parts) or 1e-9
        latency_s, shared = laws.figure_s(parts, self.objective), any(part.shared for part in parts)
        trained = [part.trained_s for part in parts if part.trained_s is not None]
        missed = latency_s is not None and latency_s > self.objective.latency_s
        window = Window(
            end_s=round(self._at_s, 2),
            requests=sum(part.latencies.count for part in parts),
            latency_s=latency_s,
            trainer_share=round(min(1.0, sum(trained) / seconds), 3) if len(trained) == len(parts) else None,
            alone=not shared or (missed and laws.excused(parts, self.objective)),
        )
        self.serving.add(window, self.objective.latency_s)
        counted, self._counted = self._counted, []
        if self._marks_requests:
            self._busy.append(min(1.0, sum(part.in_flight_s or 0.0 for part in parts) / seconds))
        elif not shared:  # By Little's law, the summed latencies bound the time in flight.
            summed = sum(part.latencies.total_s for part in parts) / seconds
            self._busy.append(min(summed, statistics.fmean(counted or [1.0]), 1.0))
        if latency_s is not None and not shared:
            self._alone_s.append(latency_s)

    def _check_mps(self, job: int, traffic: Traffic) -> str:
        """Return a note if a job has not attached to MPS. One that cannot reach it runs on silently."""
        trainer = self._trainer
        self._under_mps = bool(trainer and {job, trainer.id} <= traffic.under_mps)
        if not self.objective.mps:
            return ""
        serving_s = 0.0 if self._began_s is None else self._at_s - self._began_s
        patience_s = min(ATTACH_WITHIN_S, 4 * self.objective.window_s)
        if job not in traffic.under_mps and serving_s > patience_s:
            return "it has not attached to MPS, and runs without"
        if trainer and trainer.id not in traffic.under_mps and trainer.stepping_s > patience_s:
            return f"{trainer.name} has not attached to MPS, and runs without"
        return ""
