"""Finds reasons not to trust what is measured of a job, mostly among the remarks that its hook has made."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from tensorshare.core.device import Doubt, JobSample
from tensorshare.core.errors import DeviceError
from tensorshare.core.records import DeviceInfo
from tensorshare.hook._tensorshare_cuda import BENCHMARKS
from tensorshare.hook._tensorshare_remarks import CARD, DDP, FAULT, NCCL, NOTE, UNCOUNTABLE, VISIBLE
from tensorshare.runtime.hardware import cards, nvml
from tensorshare.runtime.keeper.folder import exists

_STRAYED = (
    "used {used}, though it was booked on {booked}, so nothing is learned from it. Its script or launcher "
    "chooses a card, as through CUDA_VISIBLE_DEVICES: leave that to ts.Lab(devices=...)"
)
_UNCOUNTABLE = "has steps that cannot be counted, since {}. It runs alone: to let it share, call ts.step()"
_FAULT = "met an error in tensorshare's hook ({}). It runs alone, and nothing is learned from it"


class MeasurementWarnings:
    """The warnings and notes that have been found for one job on one machine.

    Args:
        remarks: The file to which the job's hook adds lines.
        booked: The job's devices on this machine.
        renumbered: Whether the job may run under MPS, where a card's index is not the one in nvidia-smi.
    """

    def __init__(self, remarks: Path, booked: Collection[DeviceInfo], renumbered: bool) -> None:
        self._remarks, self._booked, self._renumbered = remarks, booked, renumbered
        self._on_gpu = all(info.core is None for info in booked)
        self._read_bytes = 0
        self._found: dict[str, Any] = {}  # These are fields of the job's sample, by name.
        self._card_known = False
        self._elsewhere: list[cards.Card] | None = None

    def added_to(self, sample: JobSample) -> JobSample:
        """Return the job's sample with all that has been found so far."""
        # After an error, the next poll reads the remarks again.
        with suppress(OSError, DeviceError):
            self._read()
        return sample._replace(**self._found) if self._found else sample

    def benchmarks(self) -> bool:
        """Tell whether the job has taken a step under `cudnn.benchmark`."""
        return self.added_to(JobSample()).benchmarks

    def look_elsewhere(self, pids: Collection[int]) -> None:
        """Ask NVML whether these processes are on another card. That finds jobs that the hook cannot see."""
        if self._card_known or not self._on_gpu:
            return
        for info in [*self._booked, *(each for card in self._other_cards() for each in card.devices)]:
            try:
                handle = nvml.query("DeviceGetHandleByUUID", info.address)
                listed = None if handle is None else nvml.query("DeviceGetComputeRunningProcesses", handle)
            except DeviceError:
                continue  # A fault of another card is no fault of this job.
            if any(process.pid in pids for process in listed or ()):
                self._card_known = True
                if not self._is_booked(info):
                    self._strayed(_label(info))
                return

    def _read(self) -> None:
        if not exists(self._remarks) or self._remarks.stat().st_size == self._read_bytes:
            return
        data = self._remarks.read_bytes()
        for line in data[self._read_bytes : data.rfind(b"\n") + 1].decode(errors="replace").splitlines():
            self._take(*line.partition(" ")[::2])
        self._read_bytes = data.rfind(b"\n") + 1

    def _take(self, kind: str, text: str) -> None:
        found = self._found
        if kind == NCCL:
            found["waits_spin"] = True
        elif kind == BENCHMARKS:
            found["benchmarks"] = True
        elif kind == DDP:
            found["uses_ddp"] = True
        elif kind == NOTE:
            found["notes"] = (*found.get("notes", ()), text)
        elif kind == CARD:
            self._card_known = True
            self._check_uuid(text)
        elif kind == VISIBLE and self._on_gpu:
            self._check_entry(text.partition(",")[0].strip())
        elif kind == UNCOUNTABLE:
            found.setdefault("doubt", Doubt("uncountable", _UNCOUNTABLE.format(text)))
        elif kind == FAULT and ("doubt" not in found or found["doubt"].kind == "uncountable"):
            found["doubt"] = Doubt("hook", _FAULT.format(text))

    def _check_uuid(self, uuid: str) -> None:
        """Check a card that torch has named. For a MIG slice, torch may give the UUID of the whole card."""
        if not self._on_gpu:
            self._strayed("a GPU")
            return
        for card in self._other_cards():
            whole = [] if any(map(self._is_booked, card.slices)) else [card.info]
            for info in (*whole, *card.slices):
                if info.address.partition("-")[2] == uuid and not self._is_booked(info):
                    self._strayed(_label(info))

    def _check_entry(self, entry: str) -> None:
        if not (self._renumbered and entry.isdecimal()):
            info = cards.named(entry, cards.all_cards())
            if info and not self._is_booked(info):
                self._strayed(_label(info))

    def _other_cards(self) -> list[cards.Card]:
        if self._elsewhere is None:
            self._elsewhere = [card for card in cards.all_cards() if card and not self._is_booked(card.info)]
        return self._elsewhere

    def _is_booked(self, info: DeviceInfo) -> bool:
        return any(info.address == booked.address for booked in self._booked)

    def _strayed(self, used: str) -> None:
        booked = " and ".join(info.name if info.core is not None else _label(info) for info in self._booked)
        self._found["doubt"] = Doubt("strayed", _STRAYED.format(used=used, booked=booked))


def _label(info: DeviceInfo) -> str:
    """Name a card as nvidia-smi does, since a card outside the lab has no name such as "cuda:1"."""
    return info.address if info.index is None else f"GPU {info.index}"
