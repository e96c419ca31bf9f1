"""Decides which GPUs have too little memory left for a job, even if it has one to itself."""

from collections.abc import Container, Hashable, Mapping, Sequence

from tensorshare.core.predictor import Predictor
from tensorshare.core.queue import Task
from tensorshare.core.scheduling import DeviceView

LEAST_MIB = 1024.0  # A CUDA context and the smallest model need this much. A smaller difference is noise.
# A job of unknown size avoids a card whose available memory is under this share of the best of its kind.
UNMEASURED_SHARE = 0.25
PATIENCE_S = 300.0


class Capacity:
    """Steers each job to a card that can hold it, and has it wait if there is none.

    A measured peak may be more than a job strictly needs. So if other programs keep every card too full for
    `PATIENCE_S`, the card with the most available memory is tried. If the job runs out of memory there, the
    wait begins again.

    Attributes:
        refusals: By address, why a waiting job was kept off a card in the latest decision.
    """

    def __init__(self, predictor: Predictor) -> None:
        self.refusals: dict[str, str] = {}
        self._predictor = predictor
        self._devices: Mapping[str, DeviceView] = {}
        self._closed: Container[str] = ()
        self._now = 0.0
        self._answers: dict[Hashable, set[str]] = {}
        # This has, by workload, the time since which no card could hold it.
        self._short_since: dict[str, float] = {}
        # This has, by name and workload, the memory that was available when a job ran out of it.
        self._ran_out: dict[tuple[str, str], float] = {}

    def look(self, devices: Mapping[str, DeviceView], closed: Container[str], now: float) -> None:
        """Begin a decision. For now, no job may start on the devices that are `closed`."""
        self._devices, self._closed, self._now = devices, closed, now
        self._answers, self.refusals = {}, {}

    def ran_out(self, task: Task, device: DeviceView) -> None:
        """Remember that a job ran out of memory alone, so that its retry prefers more available memory."""
        self._ran_out[task.name, task.workload] = device.memory_mib or 0.0
        self._short_since.pop(task.workload, None)

    def too_small(self, task: Task) -> set[str]:
        """Return the addresses of the GPUs on which a waiting job is not to start."""
        key = (task.workload, task.devices, task.workers, self._ran_out.get((task.name, task.workload)))
        if key not in self._answers:
            cards = [d for a, d in self._devices.items() if d.others_mib is not None and a in task.devices]
            chosen = {card.address for card in self._choose(task, cards)}
            self._answers[key] = {card.address for card in cards} - chosen
            for card in (card for card in cards if card.address not in chosen and not card.jobs):
                self.refusals.setdefault(card.address, self._explain(task, card))
        return self._answers[key]

    def _choose(self, task: Task, cards: Sequence[DeviceView]) -> Sequence[DeviceView]:
        usable = [card for card in cards if card.address not in self._closed]
        preferred = [
            card for card in usable if _available_mib(card) >= self._preferred_mib(task, card, cards, usable)
        ]
        sufficient = [card for card in cards if _available_mib(card) >= self._needed_mib(task, card)]
        for chosen in (preferred, sufficient):
            if len(chosen) >= task.workers:
                self._short_since.pop(task.workload, None)
                return chosen
        waited = self._now >= self._short_since.setdefault(task.workload, self._now) + PATIENCE_S
        least_mib = min(sorted(map(_available_mib, cards))[-task.workers :], default=0.0) - LEAST_MIB
        # Waiting cannot help on a card of which other programs hold next to nothing.
        return [
            c
            for c in cards
            if _available_mib(c) >= least_mib and (waited or (c.others_mib or 0.0) < LEAST_MIB)
        ]

    def _peak_mib(self, task: Task, card: DeviceView) -> float | None:
        profile = self._predictor.profile(card.info.kind, task.workload)
        return profile.peak_memory_mib if profile else None

    def _needed_mib(self, task: Task, card: DeviceView) -> float:
        return self._peak_mib(task, card) or LEAST_MIB

    def _preferred_mib(
        self, task: Task, card: DeviceView, cards: Sequence[DeviceView], usable: Sequence[DeviceView]
    ) -> float:
        """Return the available memory that a job should have if a card offers it. It never waits for that."""
        wanted_mib = self._peak_mib(task, card) or max(self._peak_mib(task, each) or 0.0 for each in cards)
        if not wanted_mib:
            best_mib = max(_available_mib(other) for other in usable if other.info.kind == card.info.kind)
            wanted_mib = max(LEAST_MIB, UNMEASURED_SHARE * best_mib)
        failed_mib = self._ran_out.get((task.name, task.workload))
        return wanted_mib if failed_mib is None else max(wanted_mib, failed_mib + LEAST_MIB)

    def _explain(self, task: Task, card: DeviceView) -> str:
        peak_mib, left = self._peak_mib(task, card), f"only {_available_mib(card):,.0f} MiB of it are free"
        if peak_mib and peak_mib > _available_mib(card):
            return f"{left}, and {task.name} needs {peak_mib:,.0f} MiB"
        return f"{left}, which may be too little for {task.name}"


def _available_mib(card: DeviceView) -> float:
    return card.memory_mib or 0.0
