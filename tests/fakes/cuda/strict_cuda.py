"""A strict stand-in for the CUDA half of `torch._C`. torch's own `torch.cuda` package runs on top of it.

Each rule is from torch's source:

- c10/cuda/CUDAFunctions.cpp: each thread has a current device. Setting it opens a context on that card,
  and restoring it does not.
- c10/cuda/CUDAEvent.h: an event belongs to the card of its first stream. Its destructor sets the device
  and cannot throw, so in a forked child it aborts the process. Only a blocking event is waited for asleep.
- c10/cuda/CUDACachingAllocator.cpp: memory stays reserved once it is freed, until the cache is emptied.
  The peak stays even then. Setting the memory fraction sets the current device.
- aten/src/ATen/native/cudnn/Conv_v8.cpp: under `cudnn.benchmark`, a convolution of a new shape tries its
  algorithms in the largest workspace that any wants. That is halved until it fits, and the cache is emptied.
- torch/csrc/cuda/Module.cpp: once a process has asked the driver anything, its forked children cannot.
- torch/cuda/graphs.py: captured work runs only when it is replayed, and a wait breaks a capture.

Work is asynchronous: a kernel is queued at once, and ends later. It has one queue for each card.
"""

import os
import sys
import threading
import time
from types import SimpleNamespace

import fake_cards
from fake_cards import CONTEXT_MIB, MIB

_thread = threading.local()
state = SimpleNamespace(cards=None, pid=None, graph=None, fault="", spun_s=0.0)


class Card:
    """This process's view of one visible card."""

    def __init__(self, index, spec):
        self.index, self.spec, self.log = index, spec, None
        self.total = spec.get("total_mib", 16000) * MIB
        self.allocated = self.reserved = self.peak = 0
        self.fraction, self.done_at, self.shapes = 1.0, 0.0, set()

    def open(self):
        """Open a context, unless there is one."""
        _check()
        if self.log is None:
            if fake_cards.free_mib(self.spec) < CONTEXT_MIB:
                raise RuntimeError("CUDA error: out of memory")
            self.log = fake_cards.KernelLog(self.spec)
            fake_cards.hold(self.spec, CONTEXT_MIB)
        return self

    def allocate(self, size):
        self.open()
        if (lacking := self.allocated + size - self.reserved) > 0:
            more = -(-lacking // (2 * MIB)) * 2 * MIB
            if self.reserved + more > self.fraction * self.total or more / MIB > fake_cards.free_mib(
                self.spec
            ):
                message = f"CUDA out of memory. Tried to allocate {more / MIB:.2f} MiB. GPU {self.index}"
                raise sys.modules["torch"].OutOfMemoryError(message)
            self.reserved += more
            self.peak = max(self.peak, self.reserved)
            fake_cards.hold(self.spec, CONTEXT_MIB + self.reserved / MIB)
        self.allocated += size

    def free(self, size):
        self.allocated -= size

    def empty_cache(self):
        if self.log:
            self.reserved = -(-self.allocated // (2 * MIB)) * 2 * MIB
            fake_cards.hold(self.spec, CONTEXT_MIB + self.reserved / MIB)

    def find_algorithm(self, shapes):
        """The card's `workspace_mib` is the most that an algorithm wants, and `find_s` how long all take."""
        size = 0 if shapes in self.shapes else self.spec.get("workspace_mib", 0) * MIB
        self.shapes.add(shapes)
        while size:
            try:
                self.allocate(size)
            except sys.modules["torch"].OutOfMemoryError:
                size //= 2
            else:
                self.launch(seconds=self.spec.get("find_s", 0.0))
                wait_until(self.done_at)
                self.free(size)
                self.empty_cache()
                return

    def launch(self, kernels=1, seconds=None):
        self.open()
        seconds = kernels * self.spec.get("kernel_s", 1e-4) if seconds is None else seconds
        if state.graph is not None:
            state.graph.work.append((self, seconds))
        else:
            self.done_at = self.log.queue(seconds)


def _check():
    if _in_bad_fork():
        raise RuntimeError("CUDA error: initialization error")
    if state.fault:
        raise RuntimeError(f"CUDA error: {state.fault}")


def _in_bad_fork(state=state, getpid=os.getpid):
    """The defaults keep this working while the interpreter shuts down."""
    return state.pid not in (None, getpid())


def _cards():
    if state.cards is None:  # CUDA_VISIBLE_DEVICES is read once.
        state.cards = [Card(*each) for each in enumerate(fake_cards.visible(os.environ))]
        state.pid = os.getpid()
    return state.cards


def current():
    return getattr(_thread, "device", 0)


def card(index=None):
    sys.modules["torch.cuda"]._lazy_init()
    index = current() if index is None else index
    if index >= len(_cards()):
        raise RuntimeError("CUDA error: invalid device ordinal")
    return _cards()[index]


def contexts():
    """The cards on which this process has a context."""
    return [each.index for each in state.cards or () if each.log]


def wait_until(moment, asleep=False):
    _check()
    if state.graph is not None:
        state.graph.broken = True
        raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
    seconds = max(0.0, moment - time.monotonic())
    state.spun_s += 0.0 if asleep else seconds
    time.sleep(seconds)  # A spin is only counted, since the tests have few cores.


def _set_device(index):
    before, _thread.device = current(), card(index).open().index
    return before


def _restore_device(index):
    before, _thread.device = current(), index
    return before


def _init():
    if not _cards():
        raise RuntimeError("No CUDA GPUs are available")
    torch = sys.modules["torch"]
    torch.cuda.default_generators = tuple(torch.Generator() for _ in _cards())
    torch.cuda._get_device_properties = _properties


def _properties(index):
    spec = _cards()[index].spec
    found = SimpleNamespace(name=spec.get("name", "Fake GPU"), total_memory=_cards()[index].total)
    found.major, found.minor, found.multi_processor_count = 9, 0, 132
    if not os.environ.get("FAKE_OLD_TORCH"):
        found.uuid = spec.get("parent", spec["uuid"])[4:]  # It prints without "GPU-".
    return found


def _set_fraction(fraction, index):
    _set_device(index)
    card(index).fraction = fraction


def _memory_stats(index):
    each = card(index)
    return {
        "allocated_bytes": {"all": {"current": each.allocated}},
        "reserved_bytes": {"all": {"current": each.reserved, "peak": each.peak}},
    }


class Stream:
    def __new__(cls, priority=0, stream_id=1, device_index=None, device_type=1):
        self = super().__new__(cls)
        self.stream_id, self.device_index, self.device_type = stream_id, card(device_index).index, device_type
        self.device = sys.modules["torch"].device("cuda", self.device_index)
        return self

    def synchronize(self):
        wait_until(card(self.device_index).open().done_at)


class Event:
    def __new__(cls, enable_timing=False, blocking=False, interprocess=False, external=False):
        self = super().__new__(cls)
        self._timed, self._blocking, self._index, self._at = enable_timing, blocking, None, 0.0
        return self

    def record(self, stream):
        if self._index not in (None, stream.device_index):
            raise RuntimeError(f"Event device {self._index} does not match recording stream's device")
        self._at = max(time.monotonic(), card(stream.device_index).open().done_at)
        self._index = stream.device_index

    def wait(self, stream):
        _check()

    def query(self):
        if self._index is not None:
            _check()
        return self._at <= time.monotonic()

    def synchronize(self):
        if self._index is not None:
            wait_until(self._at, asleep=self._blocking)

    def elapsed_time(self, end):
        if not (self._timed and end._timed):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if not (self.query() and end.query()):
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        return 1000 * (end._at - self._at)

    def __del__(self, forked=_in_bad_fork, write=os.write, abort=os.abort):
        if self._index is not None and forked():
            write(2, b"terminate called after throwing an instance of 'c10::Error': initialization error\n")
            abort()


class Graph:
    def __new__(cls, keep_graph=False):
        return super().__new__(cls)

    def capture_begin(self, pool=None, capture_error_mode="global"):
        self.work, self.broken, state.graph = [], False, self

    def capture_end(self):
        state.graph = None
        if self.broken:
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")

    def replay(self):
        for each, seconds in self.work:
            each.launch(seconds=seconds)


def install(torch):
    parts = {
        "_cudart": SimpleNamespace(),
        "_has_cuda": True,
        "_CudaStreamBase": Stream,
        "_CudaEventBase": Event,
        "_CUDAGraph": Graph,
        "_graph_pool_handle": lambda: (0, 1),
        "_host_emptyCache": lambda: None,
        "_cuda_emptyCache": lambda: [each.empty_cache() for each in _cards()],
        "_cuda_init": _init,
        "_cuda_isInBadFork": _in_bad_fork,
        "_cuda_getDeviceCount": lambda: len(_cards()),
        "_cuda_getDevice": current,
        "_cuda_setDevice": _set_device,
        "_cuda_exchangeDevice": lambda index: -1 if index < 0 else _set_device(index),
        "_cuda_maybeExchangeDevice": lambda index: -1 if index < 0 else _restore_device(index),
        "_cuda_getCurrentStream": lambda index: (0, index, 1),
        "_cuda_getCurrentRawStream": lambda index: 0,
        "_cuda_setStream": lambda stream_id, device_index, device_type: _set_device(device_index),
        "_cuda_isCurrentStreamCapturing": lambda: state.graph is not None,
        "_cuda_synchronize": lambda: wait_until(card().open().done_at),
        "_cuda_sleep": lambda cycles: card().launch(seconds=cycles / 1e9),
        "_cuda_memoryStats": _memory_stats,
        "_cuda_setMemoryFraction": _set_fraction,
    }
    vars(torch._C).update(parts)
