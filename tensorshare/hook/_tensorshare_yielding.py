"""Makes a trainer give way to the service beside it.

It is loaded only in a job that starts beside a service. The throttle that the supervisor writes is a lease:
unless that is renewed, the job runs freely.

The job gives way at gates: after each torch module, forward and backward, after each step, and, while
it starts up, before each import.
"""

from __future__ import annotations

import os
import select
import struct
import sys
import time

from . import _tensorshare_cuda as cuda
from . import _tensorshare_remarks as remarks
from ._tensorshare_files import THROTTLE, JobFiles
from ._tensorshare_patching import compiling

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_READ_EVERY_S = 0.05
# The job works this long between two rests, which is so short that every request meets the same load.
_SLICE_S = 0.002
_LONGEST_WORK_S = 1.0  # A longer stretch between two gates was probably not spent on the device.
_QUEUED_LAYERS = 2


class Yielder:
    """Applies the supervisor's throttle to this process, by standing still at gates."""

    def __init__(self, folder: str, publish: Callable[[bool], None]) -> None:
        """Open the job's throttle file and the service's pipe.

        `publish` is called with True once the job has stood still for a while, and with False when it goes
        on.
        """
        self._publish = publish
        self._throttle = os.open(JobFiles(folder).throttle, os.O_RDONLY)
        self._pipe = os.open(JobFiles(folder).beside, os.O_RDONLY | os.O_NONBLOCK)
        self._sleep_s, self._share, self._yields = 0.0, 1.0, False
        self._read_at, self._working_since = -_READ_EVERY_S, time.monotonic()
        self._hook: Any = None
        self._backlog = cuda.Backlog()
        os.register_at_fork(after_in_child=self._backlog.forget)
        self._stepped = False

    @remarks.harmless
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        """Give way before an import, until the first step. As an import finder, this never finds a module."""
        if not self._stepped and cuda.cards.captured is None:
            self._gate()

    def after_step(self) -> None:
        """Give way at the end of a step, and then sleep for as long as the throttle says."""
        self._stepped = True
        self._gate()
        if self._sleep_s:
            began = time.monotonic()
            self._stand_still(lambda: began + self._sleep_s - time.monotonic())

    def _after_module(self, module: Any, inputs: Any, output: Any) -> None:
        if not compiling():  # Compiled code has no gates inside.
            self._after_forward(output)

    @remarks.harmless
    def _after_forward(self, output: Any) -> None:
        first = output[0] if type(output) is tuple and output else output
        if isinstance(first, sys.modules["torch"].Tensor) and first.grad_fn is not None:
            first.grad_fn.register_prehook(self._between_layers)
        self._between_layers()

    @remarks.harmless
    def _between_layers(self, gradients: Any = None) -> None:
        if not cuda.cards.capturing():
            # Kernels that are queued cannot be called back, so keep the queue short, but never empty.
            self._backlog.keep_up(behind=_QUEUED_LAYERS)
            self._gate()

    def _gate(self) -> None:
        now = self._refresh()
        if self._share < 1 and now >= self._working_since + _SLICE_S:
            self._backlog.wait(keep=0)
            now = time.monotonic()
            worked_s = min(now - self._working_since, _LONGEST_WORK_S)
            self._stand_still(lambda: now + worked_s * (1 / max(self._share, 1e-9) - 1) - time.monotonic())
        if self._yields and self._in_flight():
            worked_s = time.monotonic() - self._working_since
            self._stand_still(lambda: _READ_EVERY_S * (self._yields and self._in_flight()), self._pipe)
            self._working_since -= worked_s  # The work before this wait has yet to be paid for with a rest.

    def _stand_still(self, left_s: Callable[[], float], *wakers: int) -> None:
        began, told = time.monotonic(), False
        with remarks.ignoring(OSError, ValueError):  # The script may have closed the pipe.
            for wait_s in iter(lambda: max(0.0, left_s()), 0.0):
                select.select(wakers, (), (), min(wait_s, _READ_EVERY_S))
                if self._refresh() >= began + _READ_EVERY_S and not told:
                    told = True
                    self._publish(True)
        if told:
            self._publish(False)
        self._working_since = time.monotonic()

    def _in_flight(self) -> bool:
        try:
            os.read(self._pipe, 1)  # With no writer, the pipe reads as ended. With one, this raises.
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def _refresh(self) -> float:
        now = time.monotonic()
        if now >= self._read_at + _READ_EVERY_S:
            self._read_at, was_free = now, self._share >= 1
            try:
                until, *orders = THROTTLE.unpack(os.pread(self._throttle, THROTTLE.size, 0))
            except (OSError, struct.error):
                until = 0.0
            self._sleep_s, self._share, self._yields = orders if until > now else (0.0, 1.0, False)
            if was_free:
                self._working_since = now
            self._watch_modules(self._yields or self._share < 1)
        return now

    def _watch_modules(self, wanted: bool) -> None:
        modules: Any = sys.modules.get("torch.nn.modules.module")
        if wanted and self._hook is None and hasattr(modules, "Module"):
            self._hook = modules.register_module_forward_hook(self._after_module)
        elif self._hook is not None and not wanted:
            self._hook.remove()
            self._hook = None
