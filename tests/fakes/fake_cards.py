"""The pretend cards that the fake NVML and the stand-in for CUDA share, across processes.

The JSON file that FAKE_NVML names lists the cards, and is read afresh on every call. A card has a `uuid`,
and may have a `name`, `total_mib`, `used_mib` (held by programs that are not listed), `kernel_s` (how long
each kernel takes), and for a MIG slice a `parent`. Beside that file, each card has a folder with a file for
each process that has a context on it, and a log of the kernels that it has been given.
"""

import fcntl
import functools
import json
import os
import socket
import struct
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

MIB = 2**20
CONTEXT_MIB = 500
_KERNEL = struct.Struct("<qdd")  # The process, the start and the end.


def cards():
    return json.loads(Path(os.environ["FAKE_NVML"]).read_text())


def whole_cards():
    return [card for card in cards() if card["uuid"].startswith("GPU-")]


def slices_of(card):
    return [other for other in cards() if other.get("parent") == card["uuid"]]


def visible(env):
    """The cards that CUDA shows a process. By default it numbers the fastest first, and not as NVML does."""
    numbered = [card for card in whole_cards() if "Handle" not in card.get("errors", {})]
    if env.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID":
        numbered.sort(key=lambda card: card.get("bus", 0))
    else:
        numbered.sort(key=lambda card: card.get("kernel_s", 0))
    if "CUDA_VISIBLE_DEVICES" not in env:
        return numbered
    known = {str(at): card for at, card in enumerate(numbered)} | {card["uuid"]: card for card in cards()}
    found = []
    for entry in env["CUDA_VISIBLE_DEVICES"].split(","):
        if entry not in known:
            break
        found.append(next(iter(slices_of(known[entry])), known[entry]))
    return found


@contextmanager
def serving(state):
    """Hand out a descriptor of the cards' folder. A dry run reaches a real card, but no real file by name."""

    def serve():
        with suppress(OSError):
            while True:
                with server.accept()[0] as client:
                    socket.send_fds(client, [b"."], [folder])

    Path(f"{state}.d").mkdir(exist_ok=True)
    folder = os.open(f"{state}.d", os.O_RDONLY)
    with socket.socket(socket.AF_UNIX) as server:
        server.bind("")  # The kernel picks an abstract name.
        server.listen()
        (thread := threading.Thread(target=serve)).start()
        yield server.getsockname()[1:].decode()
        server.shutdown(socket.SHUT_RDWR)
        thread.join()
    os.close(folder)


@functools.cache
def _served(name):
    with socket.socket(socket.AF_UNIX) as client:
        client.connect(f"\0{name}")
        return f"/proc/self/fd/{socket.recv_fds(client, 1, 1)[1][0]}"


@functools.lru_cache(maxsize=1)
def _opened(path):
    """A real card is a device. So a job reaches its folder through /proc, where all share the files."""
    if "TENSORSHARE_CLAIMS" not in os.environ:
        return path
    Path(path).mkdir(exist_ok=True)
    return f"/proc/self/fd/{os.open(path, os.O_RDONLY)}"


def _folder(card):
    server = "TENSORSHARE_PROFILING" in os.environ and os.environ.get("FAKE_CARDS_SERVER")
    folder = Path(_served(server) if server else _opened(f"{os.environ['FAKE_NVML']}.d"), card["uuid"])
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def hold(card, mib):
    """Say how much of a card's memory this process has, its context included."""
    (draft := _folder(card) / f"draft-{os.getpid()}").write_text(str(mib))
    draft.replace(draft.with_name(str(os.getpid())))


def holders(card):
    """The MiB of each live process on a card. One with no torch can claim some by setting FAKE_GPU_MIB."""
    held = {int(path.name): float(path.read_text()) for path in _folder(card).glob("[0-9]*")}
    found = {}
    for pid, env in _our_processes():
        if pid in held:
            found[pid] = held[pid]
        elif "FAKE_GPU_MIB" in env and [card] == visible(env)[:1]:
            found[pid] = float(env["FAKE_GPU_MIB"])
    return found


def _our_processes():
    """The id and environment of each live process that has these cards. This is far quicker than psutil."""
    mark = os.fsencode(f"FAKE_NVML={os.environ['FAKE_NVML']}\0")
    for pid in filter(str.isdecimal, os.listdir("/proc")):  # noqa: PTH208
        with suppress(OSError), open(f"/proc/{pid}/environ", "rb", buffering=0) as file:  # noqa: PTH123
            if mark in (data := file.read()):
                yield int(pid), dict(entry.partition("=")[::2] for entry in os.fsdecode(data).split("\0"))


def free_mib(card):
    return card.get("total_mib", 16000) - card.get("used_mib", 0) - sum(holders(card).values())


class KernelLog:
    """A card runs one kernel at a time, in the order that they were queued, whichever process's they are."""

    def __init__(self, card):
        self._file = os.open(_folder(card) / "kernels", os.O_RDWR | os.O_CREAT | os.O_APPEND)

    def queue(self, seconds):
        """Return at once, with the time at which the kernel will end."""
        fcntl.flock(self._file, fcntl.LOCK_EX)
        start = max([time.monotonic(), *(end for _, _, end in self._latest(1))])
        os.write(self._file, _KERNEL.pack(os.getpid(), start, start + seconds))
        fcntl.flock(self._file, fcntl.LOCK_UN)
        return start + seconds

    def _latest(self, count):
        size = os.fstat(self._file).st_size
        wanted = min(size, count * _KERNEL.size)
        return _KERNEL.iter_unpack(os.pread(self._file, wanted, size - wanted))

    def busy_pct(self, window_s=0.5):
        """For each process, the part of the last `window_s` in which one of its kernels ran."""
        now, shares = time.monotonic(), {}
        for pid, start, end in self._latest(5000):
            if (seconds := min(end, now) - max(start, now - window_s)) > 0:
                shares[pid] = shares.get(pid, 0) + 100 * seconds / window_s
        return shares

    def close(self):
        os.close(self._file)
