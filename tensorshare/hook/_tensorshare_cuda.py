"""Makes all of the hook's CUDA calls.

The hook touches only cards on which the script holds memory, since touching any other would open a
context there. It waits asleep, and it makes no call while a graph is being captured or after a fork.
"""

from __future__ import annotations

import os
import sys
import time
from collections import deque

from . import _tensorshare_remarks as remarks
from ._tensorshare_files import CAP_VARIABLE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

BENCHMARKS = "benchmarks"  # This kind of remark says that the script has turned on `cudnn.benchmark`.
_SURVEY_EVERY_S = 1.0


class Cards:
    """The cards that this process uses.

    Attributes:
        indices: The cards, as torch numbers them, with the one that holds the most memory first.
        peak_mib: The most memory that torch has reserved on any one of them, less cuDNN's trials.
        captured: While a CUDA graph is being captured, the steps that it contains so far.
    """

    def __init__(self) -> None:
        self.indices: list[int] = []
        self.peak_mib = 0.0
        self.captured: list[Any] | None = None
        self._survey_at, self._benchmarks = 0.0, False
        self._seen: set[int] = set()
        self._capped: set[int] = set()
        self._spare: dict[tuple[int, bool], list[Any]] = {}
        self._visible: str | None = None  # CUDA reads the variable once, so later changes mean nothing.

    def capturing(self) -> bool:
        """Tell whether work is being captured into a graph. A wait would break the capture."""
        cuda = _started()
        return self.captured is not None or (cuda is not None and cuda.is_current_stream_capturing())

    def in_use(self) -> list[int]:
        """Return `indices`, brought up to date about once a second."""
        if time.monotonic() >= self._survey_at or (not self.indices and _started() is not None):
            self.survey()
        return self.indices

    def survey(self) -> None:
        """Find the cards in use, and tell the supervisor which they are. This opens no context."""
        self._survey_at, cuda = time.monotonic() + _SURVEY_EVERY_S, _started()
        peaks = [cuda.max_memory_reserved(index) for index in range(cuda.device_count())] if cuda else []
        self.indices = sorted((i for i, peak in enumerate(peaks) if peak), key=lambda i: -peaks[i])
        if self.indices and getattr(sys.modules.get("torch.backends.cudnn"), "benchmark", False):
            self._benchmarks = True
            remarks.remark(BENCHMARKS)
        # cuDNN tries its algorithms in all the memory that it can get, which stays in torch's peak. Then
        # the cache is emptied, so what is reserved at the end of a step is what the steps need.
        needs = [cuda.memory_reserved(index) for index in self.indices] if self._benchmarks else peaks
        self.peak_mib = max(self.peak_mib, max(needs, default=0) / 2**20)
        for index in set(self.indices) - self._seen:
            self._seen.add(index)
            self._cap(cuda, index)
            uuid = getattr(cuda.get_device_properties(index), "uuid", None)  # Older releases have none.
            if uuid is None:
                remarks.remark(remarks.VISIBLE, ",".join((self._visible or "").split(",")[index:]))
            else:
                remarks.remark(remarks.CARD, str(uuid))
        if cuda is None and os.environ.get("CUDA_VISIBLE_DEVICES"):
            remarks.remark(remarks.VISIBLE, os.environ["CUDA_VISIBLE_DEVICES"])

    def on_start(self, cuda: Any) -> None:
        """Cap the card that this process is meant to use, as the script starts CUDA."""
        self._visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        if os.environ.get(CAP_VARIABLE):
            count = cuda.device_count()
            own = 0 if count == 1 else int(os.environ.get("LOCAL_RANK", count))
            if own < count:
                self._cap(cuda, own)

    def _cap(self, cuda: Any, index: int) -> None:
        if os.environ.get(CAP_VARIABLE) and index not in self._capped:
            self._capped.add(index)
            total_mib = cuda.get_device_properties(index).total_memory / 2**20
            with cuda.device(index):  # Setting the fraction also makes that card the current one.
                cuda.set_per_process_memory_fraction(
                    min(1.0, float(os.environ[CAP_VARIABLE]) / total_mib), index
                )

    def record(self, index: int, timed: bool = False) -> Any:
        """Record an event behind the work that is queued on a card. Give it to `recycle` when it is done."""
        cuda = _started()
        try:
            event = self._spare.setdefault((index, timed), []).pop()
        except IndexError:
            import ctypes

            event = cuda.Event(enable_timing=timed, blocking=True)  # Any other event's wait spins on a core.
            # An event's destructor calls CUDA, which aborts a forked child such as a DataLoader worker.
            # With this extra reference it never runs, whichever thread or list held the event at the fork.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(event))
        event.record(cuda.current_stream(index))
        return event

    def recycle(self, event: Any, index: int, timed: bool = False) -> None:
        """Keep an event for the next `record`, since none is ever freed."""
        self._spare[index, timed].append(event)


class Backlog:
    """Limits how far the script runs ahead of its cards. Kernels run later than they are queued."""

    def __init__(self) -> None:
        self._marks: deque[list[tuple[Any, int]]] = deque()

    @remarks.harmless
    def keep_up(self, behind: int) -> None:
        """Mark the end of the queued work, and sleep until the cards have passed all but `behind` marks."""
        indices = cards.in_use()
        if indices:
            self._marks.append([(cards.record(index), index) for index in indices])
            self.wait(keep=behind)

    @remarks.harmless
    def drain(self) -> None:
        """Wait for all queued work. Most of the wait is spent asleep, and the rest is for other streams."""
        self.wait(keep=0)
        for index in cards.indices:
            _started().synchronize(index)

    def forget(self) -> None:
        """Drop all marks. A forked child does so, since it cannot wait for its parent's events."""
        self._marks.clear()

    def wait(self, keep: int) -> None:
        """Sleep until the cards have passed all but the latest `keep` marks."""
        while len(self._marks) > keep:
            try:
                events = self._marks.popleft()
            except IndexError:
                return  # Another thread was quicker.
            for event, index in events:
                event.synchronize()
                cards.recycle(event, index)


def _started() -> Any:
    """Return `torch.cuda` if the script has started CUDA in this very process, and None otherwise."""
    cuda: Any = sys.modules.get("torch.cuda")
    return cuda if hasattr(cuda, "is_initialized") and cuda.is_initialized() else None


def listen(cuda: Any) -> None:
    """Have `Cards.on_start` run when the script itself starts CUDA.

    If the hook started CUDA any sooner, the script could not fork workers that use CUDA.
    """
    cuda._lazy_call(remarks.harmless(lambda: cards.on_start(cuda)))


cards = Cards()  # A forked child gets a new one.
