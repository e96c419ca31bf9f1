"""Keeps track of which jobs are on which devices."""

from collections.abc import Sequence

from tensorshare.core.device import Device
from tensorshare.scheduling.engine.tracker import Tracker


class Groups:
    """The group of jobs on each device. A multi-worker job links its devices, to be polled together.

    Attributes:
        devices: Every device, by its address.
        running: Every job that is on a device, by its id.
        on: The jobs on each device, by its address, in the order in which they last joined its group. Those
            that are put back are here too.
    """

    def __init__(self) -> None:
        self.devices: dict[str, Device] = {}
        self.running: dict[int, Tracker] = {}
        self.on: dict[str, list[Tracker]] = {}
        self._links: dict[str, tuple[str, ...]] = {}

    def add(self, tracker: Tracker) -> None:
        """Put a job in the group of each of its devices."""
        self.running[tracker.task.id] = tracker
        tracker.kind = self.devices[tracker.addresses[0]].info.kind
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

    def devices_of(self, tracker: Tracker) -> list[Device]:
        """List the devices on which a job still has processes."""
        return [
            self.devices[address] for address in tracker.addresses if not tracker.ranks.has_ended(address)
        ]

    def linked_to(self, address: str) -> tuple[str, ...]:
        """Return the devices that must be polled together with this one, itself included."""
        return self._links.get(address) or (address,)

    def on_any(self, addresses: Sequence[str]) -> list[Tracker]:
        """List the jobs on any of these devices, each once."""
        if len(addresses) == 1:
            return self.on[addresses[0]].copy()
        return list({each.task.id: each for address in addresses for each in self.on[address]}.values())

    def beside(self, tracker: Tracker) -> list[Tracker]:
        """List the other jobs that have processes on this one's devices."""
        return [other for other in self.on_any(tracker.addresses) if other is not tracker]

    def partners_of(self, tracker: Tracker) -> list[Tracker]:
        """List the other jobs of this one's group. A job that is put back has none, and is none."""
        return [] if tracker.put_back else [other for other in self.beside(tracker) if not other.put_back]

    def rejoin(self, tracker: Tracker) -> None:
        """Make a job that goes on the newest of its groups."""
        for address in tracker.addresses:
            self.on[address] = [*(other for other in self.on[address] if other is not tracker), tracker]
