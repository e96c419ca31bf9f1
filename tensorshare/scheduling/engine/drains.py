"""Keeps jobs off the devices that a user has drained."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from tensorshare.core.scheduling import ClusterView
from tensorshare.scheduling.engine.tracker import Tracker

DRAINED = "it is drained, until lab.undrain() or `tensorshare undrain`"


class Drains:
    """The drained devices. No job starts on one, and its running jobs may be asked to leave.

    Attributes:
        reasons: By address, why each drained device takes no job.
    """

    def __init__(self) -> None:
        self.reasons: dict[str, str] = {}
        # By address, this has the jobs that were asked to leave. One that declines is not asked again.
        self._asked: dict[str, set[int]] = {}

    def replace_all(self, drained: Mapping[str, tuple[str, bool]]) -> None:
        """Replace the drained devices. Each address has a name, and whether running jobs are to leave."""
        self.reasons = dict.fromkeys(drained, DRAINED)
        self._asked = {a: self._asked.get(a, set()) for a, (_, suspend) in drained.items() if suspend}

    def to_suspend(self, running: Iterable[Tracker]) -> list[Tracker]:
        """Return the running jobs that should be asked to leave now."""
        leaving = []
        for tracker in running if self._asked else ():
            asked = next((self._asked[a] for a in tracker.addresses if a in self._asked), None)
            if tracker.can_suspend and asked is not None and tracker.task.id not in asked:
                asked.add(tracker.task.id)
                leaving.append(tracker)
        return leaving

    def applied_to(self, view: ClusterView) -> ClusterView:
        """Return a view in which no waiting job fits on a drained device that still has jobs.

        A policy must see such a device to guard its jobs. If it saw room there, it could go on choosing that
        for a job which another device would take.
        """
        full = {
            address: device._replace(info=replace(device.info, exclusive=True))
            for address in self.reasons
            if (device := view.by_address.get(address))
        }
        return view._replace(
            by_address={**view.by_address, **full},
            polled=tuple(full.get(device.address, device) for device in view.polled),
            too_small=lambda task: {a for a in view.by_address if a in full or a in view.too_small(task)},
        )
