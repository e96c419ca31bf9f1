"""A simulated device on the virtual clock. Between two changes of state, its jobs' speeds are constant."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from operator import attrgetter, itemgetter
from random import Random

from tensorshare.core.device import DeviceSample, RankAssignment
from tensorshare.core.queue import Task
from tensorshare.core.records import DeviceInfo
from tensorshare.simulation.groups import slowdown_among, slowdown_beside
from tensorshare.simulation.latency import uncontrolled, under_gpucolo
from tensorshare.simulation.process import Process
from tensorshare.simulation.sampling import sample_of
from tensorshare.simulation.world import SimulatedJob, Unplayable, World

_runs = attrgetter("runs")


class SimulatedCluster:
    """The devices of one simulation, and what they have in common.

    Attributes:
        jobs: The jobs, by their ids.
        segments: Each job's segments so far, on whichever devices they ran.
        devices: The devices, by their addresses.
    """

    def __init__(self, world: World, jobs: Sequence[SimulatedJob], count: int, seed: int) -> None:
        self.world, self.jobs, self.random, self.unplayable = world, jobs, Random(seed), Unplayable(world)
        self.segments = defaultdict[int, list[Process]](list)
        devices = [SimulatedDevice(index, self) for index in range(count)]
        self.devices = {device.info.address: device for device in devices}
        for device in devices if world.imperfections.host_share else ():
            device.neighbours = [each for each in devices if each.info.machine == device.info.machine]


class SimulatedDevice:
    """A `Device` whose jobs progress as the world says, without running anything.

    A multi-worker job ties its devices together. While it runs, one of them leads: that device simulates all
    of the jobs on all of them, and the others, its followers, pass their calls on to it.

    Attributes:
        busy_s: The time for which any job was on the device. A lead also counts its followers' time.
        worked_s: The same time, weighted by utilisation.
        overflows: How often a job joined a group here, and took its memory past what a device has.
        largest_group: The most jobs that have been in one group here.
        neighbours: The devices that share the host's cores, itself included. They run together.
    """

    def __init__(self, index: int, cluster: SimulatedCluster) -> None:
        self._index, self._cluster, self._world = index, cluster, cluster.world
        name, machine = f"sim:{index}", str(index // self._world.per_machine)
        self.info = DeviceInfo(name, name, self._world.device_kind, machine=machine)
        self.busy_s = self.worked_s = 0.0
        self.overflows = self.largest_group = 0
        self.neighbours = [self]
        self._lead, self._followers = self, list[SimulatedDevice]()
        self._processes: dict[int, Process] = {}
        self._now = self._polled_at = 0.0
        self._warm_at = math.inf  # This is when a job that has just taken its first step will have warmed up.

    @property
    def working(self) -> bool:
        """Whether any job on the device's lead is running, or has a time at which it will carry on."""
        return any(not p.standing_still or p.resume_at < math.inf for p in self._lead._processes.values())

    def start(self, task: Task, now: float, assignment: RankAssignment | None = None) -> None:
        """Launch a job. The call for rank 0 launches a multi-worker job on all of its devices."""
        if assignment is None or assignment.rank == 0:
            infos = assignment.devices if assignment else [self.info]
            self._lead._launch(task.id, now, [self._cluster.devices[info.address] for info in infos])

    def _launch(self, job: int, now: float, devices: list["SimulatedDevice"]) -> None:
        """Begin a segment of the job on these devices, and draw its slowdowns with each job there."""
        if len(devices) > 1 and not self._followers:
            self._followers = [device for device in devices if device is not self]
            for device in self._followers:
                self._processes |= device._processes
                self._warm_at = min(self._warm_at, device._warm_at)
                device._lead, device._processes, device._warm_at = self, {}, math.inf
        indices = [device._index for device in devices]
        others = [p for p in self._processes.values() if not p.slots.keys().isdisjoint(indices)]
        slots = {at: min(set(range(len(others) + 1)) - {p.slots.get(at) for p in others}) for at in indices}
        segments = self._cluster.segments[job]
        steps_before = sum(segment.steps for segment in segments)
        process = self._processes[job] = Process(
            self._cluster.jobs[job], self._world, slots, now, steps_before
        )
        segments.append(process)
        for other in others:
            for a, b in ((process, other), (other, process)):
                noise = self._cluster.random.lognormvariate(0, self._world.imperfections.pair_noise)
                a.slowdown = max(
                    1.0, self._world.slowdowns.get((a.task.workload, b.task.workload), 1.0) * noise
                )
            process.beside[other], other.beside[process] = process.slowdown, other.slowdown
        for group in dict.fromkeys(tuple(p for p in others if at in p.slots) for at in indices):
            self._meet(process, group)
        self._join(process)

    def _join(self, process: Process) -> None:
        """Record whom a job that starts or goes on has in its group."""
        for index in process.slots:
            group = [p for p in self._processes.values() if index in p.slots and not p.put_back]
            self.largest_group = max(self.largest_group, len(group))
            for other in (other for other in group if other is not process):
                process.met[other] = other.met[process] = None

    def set_put_back(self, job: int, put_back: bool) -> None:
        """Take note of why a job stands still. The device's own record decides whether that is excused."""
        if process := self._lead._processes.get(job):
            process.put_back = put_back and process.within_allowance
            if not put_back:
                self._lead._join(process)

    def _meet(self, newcomer: Process, others: Sequence[Process]) -> None:
        """Count an overflow of memory on one device, and work out what its services now suffer."""
        group, world = [newcomer, *others], self._world
        if others and world.overflow:
            self.overflows += world.overflow(
                [world.ranks.get(p.task.workload, p.task.workload) for p in group]
            )
        for service in (process for process in group if others and process.service):
            self._serve_beside(service, [guest for guest in group if guest is not service])

    def _release_followers(self) -> None:
        """Give each follower its own jobs back, once no multi-worker job ties it to this device."""
        for device in self._followers:
            own = [job for job, process in self._processes.items() if device._index in process.slots]
            device._lead, device._processes = device, {job: self._processes.pop(job) for job in own}
            device._now = device._polled_at = self._now
            device._warm_at = self._warm_at
        self._followers = []

    def _serve_beside(self, service: Process, guests: Sequence[Process]) -> None:
        """Record what its partners do to a service's latency, and slow them if they must sleep.

        They all sleep for the same share of the time, which stands until the next job joins.
        """
        limit, drift = service.task.max_slowdown, self._world.imperfections.drift
        slowdown = slowdown_beside(service, guests)
        colocation = uncontrolled(slowdown, limit)
        if self._world.controlled:
            step_s = max(guest.step_s * guest.beside[service] * guest.awake_share for guest in guests)
            colocation = under_gpucolo(slowdown, limit, step_s, drift, self._cluster.random)
            for guest in guests:
                guest.beside[service] *= guest.awake_share / colocation.awake_share
                guest.slowdown, guest.awake_share = guest.beside[service], colocation.awake_share
        service.guests.append((guests, colocation))

    def set_paused(self, job: int, paused: bool, now: float) -> None:
        """Pause a job, or let it carry on."""
        self._lead._processes[job].set_paused(paused, now)

    def stop(self, job: int, now: float, abruptly: bool = False) -> None:
        """End a job at once. `abruptly` makes no difference in a simulation."""
        self._lead._processes[job].ended_at = now

    def suspend(self, job: int, now: float) -> None:
        """Have a job save its state and exit."""
        self._lead._processes[job].suspend(now)

    def next_change_at(self) -> float:
        """Return when a poll will next show something new: an exit, a gap, or a job's first warm steps."""
        soonest, overload = self._warm_at, self._overload(lambda process: process.pause_from is None)
        running = [p for p in self._processes.values() if p.pause_from is None]
        for process in self._processes.values():
            if process.suspending and process.standing_still:
                soonest = min(soonest, process.resume_at)
            elif process.suspending or process.pause_from is None or process.pause_from >= process.length:
                slowed = max(overload, slowdown_among(process, running))
                ahead_s = process.change_in_s + process.step_s * bool(process.gap_left_s)
                at = (process.resume_at if process.standing_still else self._now) + ahead_s * slowed
                if process.suspending and process.goal < process.length:
                    at += self._world.imperfections.save_s
                soonest = min(soonest, at if process.first_step_at is not None else at + process.warm_up_s)
        return soonest

    def _overload(self, runs: Callable[[Process], bool]) -> float:
        """Return the cores that this machine's running jobs need, over those that it has, or at least 1."""
        if not (share := self._world.imperfections.host_share):
            return 1.0
        processes = (p for device in self.neighbours for p in device._processes.values() if runs(p))
        return max(1.0, share * sum(process.task.workers * process.load for process in processes))

    def _next_change(self) -> tuple[float, "SimulatedDevice", Process | None]:
        """Update each job's pace, and return when, where and to whom the next change of state comes."""
        soonest, first = math.inf, None
        active, overload = list(filter(_runs, self._processes.values())), self._overload(_runs)
        for process in self._processes.values():
            if process.ended_at is not None:
                continue
            if process.standing_still:
                at = process.resume_at
            else:
                process.on_device = slowdown_among(process, active)
                process.slowed = max(overload, process.on_device)
                at = self._now + process.change_in_s * process.slowed
            if at < soonest:
                soonest, first = at, process
        return soonest, self, first

    def poll(self, now: float, detailed: Collection[int] = ()) -> DeviceSample:
        """Advance the jobs to `now` and sample each. An exit is reported once, and then forgotten."""
        while True:
            at, device, process = min([each._next_change() for each in self.neighbours], key=itemgetter(0))
            for neighbour in self.neighbours:
                neighbour._run_until(min(at, now))
            if process is None or at > now:
                break
            device._change(process)
        if self._warm_at <= now:
            self._warm_at = math.inf
        samples = {}
        for job, process in list(self._processes.items()):
            samples[job] = sample_of(process, self._polled_at, now, job in detailed, self._cluster.random)
            if process.ended_at is not None:
                del self._processes[job]
        self._polled_at = now
        if self._followers and all(process.task.workers == 1 for process in self._processes.values()):
            self._release_followers()
        return DeviceSample(
            self._world.memory_mib, samples, "", self._cluster.unplayable, host_mib=self._world.host_mib
        )

    def _run_until(self, until: float) -> None:
        seconds, self._now, busy, load = until - self._now, until, set[int](), 0.0
        for process in self._processes.values():
            if process.ended_at is not None:
                continue
            busy.update(process.slots)
            stepping = process.first_step_at is not None
            if process.standing_still:
                if stepping and not process.suspending:
                    process.put_back_s += seconds * process.put_back
                    process.paused_s += seconds * (not process.put_back)
                continue
            wanted = process.busy_share if stepping and process.busy_share is not None else 1.0
            load += process.task.workers * wanted * process.load / process.slowed
            process.work(seconds)
        self.busy_s += seconds * len(busy)
        self.worked_s += seconds * min(len(busy), load)

    def _change(self, process: Process) -> None:
        starting = process.first_step_at is None
        process.change(self._now)
        if starting and process.first_step_at is not None:
            self._warm_at = self._now + process.warm_up_s
