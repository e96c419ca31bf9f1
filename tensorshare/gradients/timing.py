"""Records when a step's gradients became ready, when they travelled, and when the rank waited for them."""

import time
from dataclasses import dataclass, field
from typing import Any

import torch

from tensorshare.gradients.timeline import Span

Stamp = Any  # On a CPU this is a time in seconds. On a GPU it is an event, since the host runs ahead there.


def now(device: torch.device) -> Stamp:
    """Return a stamp of the moment at which the device has done all that it has been given so far."""
    if device.type != "cuda":
        return time.perf_counter()
    event = torch.cuda.Event(enable_timing=True)
    event.record(torch.cuda.current_stream(device))
    return event


@dataclass
class StepRecord:
    """One step's stamps, from the start of its backward pass to the start of the next one.

    Attributes:
        ready: By a parameter's index, when its gradient became ready. An unused parameter is left out.
        sent, arrived: By a transfer's number, when it was queued and when it ended.
        megabytes: By a transfer's number, its size.
        waits: The start and the end of each wait for a transfer.
    """

    began: Stamp
    backward_ended: Stamp = None
    ended: Stamp = None
    ready: dict[int, Stamp] = field(default_factory=dict)
    sent: dict[int, Stamp] = field(default_factory=dict)
    arrived: dict[int, Stamp] = field(default_factory=dict)
    megabytes: dict[int, float] = field(default_factory=dict)
    waits: list[tuple[Stamp, Stamp]] = field(default_factory=list)

    def seconds(self, stamp: Stamp) -> float:
        """Return the time from the step's start to a stamp."""
        if isinstance(stamp, float):
            return float(stamp - self.began)
        stamp.synchronize()
        return float(self.began.elapsed_time(stamp) / 1000)

    def transfers(self) -> list[Span]:
        """Return the time for which each transfer had the link. Those that overlap are shown in turn."""
        spans: list[Span] = []
        for end_s, number in sorted((self.seconds(end), n) for n, end in self.arrived.copy().items()):
            start_s = max(self.seconds(self.sent[number]), spans[-1].end_s if spans else 0.0)
            spans.append(Span("transfer", start_s, end_s, megabytes=self.megabytes[number]))
        return spans

    def passes(self) -> list[Span]:
        """Return the stretches of compute. The forward pass includes updates and reading input."""
        start_s, end_s = self.seconds(self.backward_ended), self.seconds(self.ended)
        spans = [Span("backward", 0.0, start_s)]
        for began, ended in self.waits:
            spans.append(Span("forward", start_s, min(self.seconds(began), end_s)))
            start_s = self.seconds(ended)
        return [span for span in (*spans, Span("forward", start_s, end_s)) if span.end_s > span.start_s]
