"""The probes on a GPU. Each times its kernel at start-up, and repeats it to fill a fixed share of a step.

Stored measurements name these loads by their workload keys. A different load needs a new key.
"""

import time
from collections.abc import Callable
from functools import partial

import torch

STEP_S = 0.012  # This is about as long as a probe's step on a CPU core.
_CALIBRATE_S = 0.5  # An idle card needs a moment to raise its clocks.
_LEAST_TIMINGS = 10
_TIMED_PASSES = 2

Kernel = Callable[[], object]


def _tiny(size: int) -> Kernel:
    """Return a kernel shorter than its launch, so the card reads as less busy than the probe's share."""
    values = torch.randn(128, device="cuda")
    return partial(torch.neg, values, out=values)


def _streaming(size: int) -> Kernel:
    """Return a kernel that rewrites an array. At size 8 that is 128 MiB, more than an H100's cache holds."""
    values = torch.randn(2**19 * size**2, device="cuda")
    return partial(torch.neg, values, out=values)


def _products(size: int) -> Kernel:
    """Return a kernel that multiplies two matrices, which have 16 MiB each at size 8."""
    left, right, product = (torch.randn(256 * size, 256 * size, device="cuda") for _ in range(3))
    return partial(torch.mm, left, right, out=product)


# Each share is that of the same probe on a CPU core, in the bundled table.
_LOADS = {"probe-light": (_tiny, 0.26), "probe-medium": (_streaming, 0.59), "probe-heavy": (_products, 1.0)}


class GpuProbe:
    """A probe whose work is fixed once it has started, so that a partner slows it as it would any job.

    Attributes:
        passes: How often a step launches the kernel.
        idle_s: How long a step waits before that.
    """

    def __init__(self, name: str, size: int) -> None:
        make, share = _LOADS[name]
        self._kernel = make(size)
        pass_s = _pass_s(self._kernel)
        self.passes = max(1, round(share * STEP_S / pass_s))
        self.idle_s = self.passes * pass_s * (1 - share) / share
        # The optimizer has nothing to update. Its call marks the end of a step.
        self._optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.0)

    def step(self) -> None:
        """Idle for `idle_s`, launch the kernel `passes` times, and wait for the GPU to finish."""
        if self.idle_s:
            time.sleep(self.idle_s)
        for _ in range(self.passes):
            self._kernel()
        self._optimizer.step()
        torch.cuda.synchronize()


def _pass_s(kernel: Kernel) -> float:
    """Return the time of one pass of the kernel.

    It is the best of many short timings, since another job may be on the card while the probe starts.
    """
    began, ended = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    timings: list[float] = []
    until = time.monotonic() + _CALIBRATE_S
    while len(timings) < _LEAST_TIMINGS or time.monotonic() < until:
        kernel()  # The timed passes queue up behind this one, so their launches are not timed.
        began.record()
        for _ in range(_TIMED_PASSES):
            kernel()
        ended.record()
        ended.synchronize()
        timings.append(began.elapsed_time(ended) / 1000 / _TIMED_PASSES)
    return min(timings)
