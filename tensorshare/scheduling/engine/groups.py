"""Keeps track of which jobs are on which devices."""

from collections.abc import Sequence

from tensorshare.scheduling.engine.tracker import Tracker


class Groups:
    """The group of jobs on each device. A multi-worker job links its devices, to be polled together.

    Attributes:
        running: Every job that is on a device, by its id.
        on: The group on each device, by its address, in the order in which the jobs started.
    """

    def __init__(self) -> None:
        self.running: dict[int, Tracker] = {}
        self.on: dict[str, list[Tracker]] = {}
        self._links: dict[str, tuple[str, ...]] = {}

    def add(self, tracker: Tracker) -> None:
        """Put a job in the group of each of its devices."""
        self.running[tracker.task.id] = tracker
        for address in tracker.addresses:
            self.on[address].append(tracker)
            if len(tracker.addresses) > 1:
                self._links.setdefault(address, tracker.addresses)

    def remove(self, tracker: Tracker) -> None:
        """Take a job out of its groups."""
        del self.running[tracker.task.id]
        for address in tracker.addresses:
            self.on[address] = group = [other for other in self.on[address] if other is not tracker]
            if address in self._links and all(len(other.addresses) == 1 for other in group):
                del self._links[address]

    def linked_to(self, address: str) -> tuple[str, ...]:
        """Return the devices that must be polled together with this one, itself included."""
        return self._links.get(address) or (address,)

    def on_any(self, addresses: Sequence[str]) -> list[Tracker]:
        """List the jobs on any of these devices, each once."""
        if len(addresses) == 1:
            return self.on[addresses[0]].copy()
        return list(
            {tracker.task.id: tracker for address in addresses for tracker in self.on[address]}.values()
        )

    def partners_of(self, tracker: Tracker) -> list[Tracker]:
        """List the jobs that share a device with this one."""
        return [other for other in self.on_any(tracker.addresses) if other is not tracker]
