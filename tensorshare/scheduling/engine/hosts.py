"""Keeps the jobs on all devices of a machine within its host memory and its /dev/shm."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from math import inf

from tensorshare.core.device import Exit
from tensorshare.core.memory import Memory, check_memory
from tensorshare.core.predictor import Predictor
from tensorshare.core.queue import Queue, Task
from tensorshare.core.records import Peak
from tensorshare.core.scheduling import DeviceView, Event, Plan
from tensorshare.scheduling.engine.groups import Groups
from tensorshare.scheduling.engine.tracker import Tracker

DYING_S = 30.0  # A job that has run out of memory ends within this long. Its partner may end sooner.
_GROWN = 1.05  # A peak replaces the known one once it is this many times as high.
_NOTHING = Memory(0.0, 0.0, 0.0)


@dataclass
class _Load:
    """The jobs on one machine, the sum of their peaks, and what other programs leave for them."""

    available: Memory
    needed: Memory = _NOTHING
    tasks: list[Task] = field(default_factory=list)

    def add(self, task: Task, need: Memory) -> None:
        """Count one more job."""
        self.tasks.append(task)
        self.needed = self.needed.plus(need)


class Hosts:
    """Says whether a machine has room for one more job, and whose fault it is if a job runs out of memory.

    A machine with no job takes any job. One that has run out of a machine's memory beside others has its next
    attempt with no other on the machine, services apart.

    Attributes:
        refusals: By address, why a waiting job was kept off a device in the latest decision.
    """

    def __init__(self, groups: Groups, devices: Mapping[str, DeviceView], predictor: Predictor) -> None:
        self.refusals: dict[str, str] = {}
        self._groups, self._devices, self._predictor = groups, devices, predictor
        self._waiting = Queue()
        self._held: dict[int, Memory] = {}  # This has what each running job held at its latest reading.
        self._peaks: dict[str, Memory] = {}  # This has the most that any job of each workload has held.
        self._started_at: dict[int, float] = {}
        self._left: deque[tuple[float, Tracker]] = deque()  # These have left their devices, at these times.
        self._ran_out: set[tuple[str, str]] = set()  # This has a name and a workload for each such job.
        self._next_attempt: int | None = None  # This waiting job is overtaken only on an empty machine.
        self._loads: dict[str, _Load] = {}  # This caches the load of each machine, within a decision.

    def on_start(self, tracker: Tracker, now: float) -> None:
        """Take note that a job has been launched."""
        self._started_at[tracker.task.id] = now

    def on_poll(self, tracker: Tracker, now: float) -> list[Event]:
        """Take in a job's latest sample, and return an event for the store if it has outgrown its profile."""
        usage, end, task = tracker.sample.usage, tracker.sample.exit, tracker.task
        if end and end.out_of_memory:
            self._blame(tracker, end, now)
        if not usage or (usage.host_memory_mib is None and usage.shm_mib is None):
            return []
        self._held[task.id] = held = Memory(0.0, usage.host_memory_mib or 0.0, usage.shm_mib or 0.0)
        known = _most(self._need(task, tracker.kind), _NOTHING)
        if _most(held, enough := known.times(_GROWN)) == enough:
            return []
        self._peaks[task.workload] = peak = _most(held, known)._replace(device_mib=0.0)
        if task.dry_run or not known.device_mib:  # There is no profile to raise.
            return []
        record = Peak(tracker.kind, task.workload, known.device_mib, peak.host_mib or None, peak.shm_mib)
        return [Event(now, task.id, "grew", "in host memory or in /dev/shm", record)]

    def _blame(self, tracker: Tracker, end: Exit, now: float) -> None:
        """Name the jobs that may have had the memory that this one has run out of."""
        task = tracker.task
        addresses = self._near(tracker.addresses) if end.short_of else tracker.addresses
        since = max(now - DYING_S, self._started_at.get(task.id, -inf))
        others = self._groups.on_any(addresses)
        others += (other for at, other in self._left if at > since and set(other.addresses) & {*addresses})
        names = {other.task.id: other.task.name for other in others if other.task.id != task.id}
        tracker.company.neighbours = list(names.values())

    def on_exit(self, tracker: Tracker, now: float) -> None:
        """Take note that a job has left its devices."""
        task, end = tracker.task, tracker.sample.exit
        self._held.pop(task.id, None)
        self._started_at.pop(task.id, None)
        self._left.append((now, tracker))
        while self._left[0][0] < now - DYING_S:
            self._left.popleft()
        if end and end.short_of and tracker.crowded_out:
            self._ran_out.add((task.name, task.workload))
        elif end and not end.suspended:
            self._ran_out.discard((task.name, task.workload))

    def look(self, waiting: Queue) -> None:
        """Begin a decision."""
        self._waiting, self._loads, self.refusals = waiting, {}, {}

    def lacks(self, task: Task, address: str) -> str:
        """Say why a waiting job may not start on a device's machine now, or return ""."""
        device = self._devices[address]
        if (device.host_mib is None and device.shm_mib is None) or _is_exempt(task):
            return ""
        if self._needs_machine(task) and not self._awaited():
            self._next_attempt = task.id
        load = self._load(device)
        if reason := load.tasks and (self._kept_for_one(task, load) or self._overflow(task, load, device)):
            self.refusals.setdefault(address, reason)
        return reason or ""

    def within_room(self, plan: Plan) -> Plan:
        """Return a plan less the starts for which a machine has no room, after those that come first."""
        kept = {}
        for job, placement in plan.items():
            if task := self._waiting.get(job):
                if any(self.lacks(task, address) for address in placement.addresses):
                    continue
                devices = [self._devices[address] for address in placement.addresses]
                for device in {device.info.machine: device for device in devices}.values():
                    self._load(device).add(task, self._need(task, device.info.kind))
            kept[job] = placement
        return kept

    def _load(self, device: DeviceView) -> _Load:
        if (machine := device.info.machine) not in self._loads:
            near = self._near([device.address])
            trackers = self._groups.on_any(near)
            # The devices were read at different moments, so the lowest figure is the one to trust.
            figures = [
                self._available(self._devices[each], trackers) for each in near if each in self._devices
            ]
            least = map(_least, zip(*figures, strict=True))
            self._loads[machine] = load = _Load(Memory(*least)._replace(device_mib=None))
            for tracker in trackers:
                load.add(tracker.task, self._need(tracker.task, tracker.kind))
        return self._loads[machine]

    def _available(self, device: DeviceView, trackers: Sequence[Tracker]) -> Memory:
        """Return what other programs leave to a machine's jobs. The device has counted in only its own."""
        elsewhere = (each.task.id for each in trackers if device.address not in each.addresses)
        return reduce(Memory.plus, (self._held.get(job, _NOTHING) for job in elsewhere), device.free)

    def _kept_for_one(self, task: Task, load: _Load) -> str:
        if not self._ran_out or all(other.objective for other in load.tasks):
            return ""
        awaited = self._awaited()
        one = next(filter(self._needs_machine, (task, *load.tasks)), None)
        one = one or (awaited if awaited and task.id > awaited.id else None)
        return f"{one.name} is to run alone on the machine, whose memory has run out" if one else ""

    def _overflow(self, task: Task, load: _Load, device: DeviceView) -> str:
        need = self._need(task, device.info.kind)
        # A job that is known to need none of a kind takes none from the others.
        free = Memory(*(None if own == 0 else mib for own, mib in zip(need, load.available, strict=True)))
        fit = check_memory([need, load.needed], free)
        return f"{fit.reason}, for all jobs on the machine" if fit.fits is False else ""

    def _need(self, task: Task, kind: str) -> Memory:
        need = Memory.needed_by(self._predictor.profile(kind, task.workload))
        return _most(need, self._peaks[task.workload]) if task.workload in self._peaks else need

    def _needs_machine(self, task: Task) -> bool:
        return task.alone and (task.name, task.workload) in self._ran_out

    def _awaited(self) -> Task | None:
        return None if self._next_attempt is None else self._waiting.get(self._next_attempt)

    def _near(self, addresses: Sequence[str]) -> list[str]:
        """List all devices of the machines that have these."""
        devices = self._groups.devices
        machines = {devices[address].info.machine for address in addresses}
        return [address for address, device in devices.items() if device.info.machine in machines]


def _is_exempt(task: Task) -> bool:
    """Tell whether a job is a dry run, which a call waits for, or is parked and so has its memory."""
    return bool(task.dry_run or (task.resume_state and task.resume_state.anchored))


def _most(a: Memory, b: Memory) -> Memory:
    return Memory(*(max(x or 0.0, y or 0.0) for x, y in zip(a, b, strict=True)))


def _least(figures: Sequence[float | None]) -> float | None:
    return min((mib for mib in figures if mib is not None), default=None)
