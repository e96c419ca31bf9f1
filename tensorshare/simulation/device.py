"""A simulated device on the virtual clock. Between two changes of state, its jobs' speeds are constant."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from random import Random
from typing import cast

from tensorshare.core.device import CoreUse, DeviceSample, Exit, JobSample, RankAssignment, Usage
from tensorshare.core.queue import Task
from tensorshare.core.records import DeviceInfo, SuspendMethod
from tensorshare.hook._tensorshare_hook import TIMED_STEPS
from tensorshare.scheduling.budget.ledger import WARM_UP_S, WARM_UP_STEPS
from tensorshare.simulation.groups import group_slowdown
from tensorshare.simulation.latency import uncontrolled, under_gpucolo
from tensorshare.simulation.process import Process, Segments, beside_start_up
from tensorshare.simulation.world import DRIFT_LASTS_S, SimulatedJob, Unplayable, World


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

    def __init__(
        self,
        index: int,
        world: World,
        unplayable: Unplayable,
        jobs: Sequence[SimulatedJob],
        random: Random,
        segments: Segments,
        peers: Mapping[str, "SimulatedDevice"],
    ):
        self.info = DeviceInfo(
            f"sim:{index}", f"sim:{index}", world.device_kind, machine=str(index // world.per_machine)
        )
        self._segments, self._peers = segments, peers
        self._lead, self._followers = self, list[SimulatedDevice]()
        self.busy_s = self.worked_s = 0.0
        self.overflows = self.largest_group = 0
        self.neighbours = [self]
        self._index, self._world, self._unplayable, self._jobs, self._random = (
            index,
            world,
            unplayable,
            jobs,
            random,
        )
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
            self._lead._launch(
                task,
                now,
                [self._peers[info.address] for info in assignment.devices] if assignment else [self],
            )

    def _launch(self, task: Task, now: float, devices: list["SimulatedDevice"]) -> None:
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
        steps_before = sum(segment.steps for segment in self._segments[task.id])
        process = self._processes[task.id] = Process(
            self._jobs[task.id], self._world, slots, now, steps_before
        )
        self._segments[task.id].append(process)
        for other in others:
            for a, b in ((process, other), (other, process)):
                noise = self._random.lognormvariate(0, self._world.imperfections.pair_noise)
                a.slowdown = max(
                    1.0, self._world.slowdowns.get((a.job.workload, b.job.workload), 1.0) * noise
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
            self.overflows += world.overflow([world.ranks.get(p.job.workload, p.job.workload) for p in group])
        for service in (process for process in group if others and process.job.service):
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
        limit, drift = service.job.max_slowdown, self._world.imperfections.drift
        slowdown = 1 + sum(service.beside[guest] - 1 for guest in guests)
        if len(guests) > 1:
            workloads = tuple(sorted(guest.job.workload for guest in guests))
            slowdown = group_slowdown(self._world, service.job.workload, workloads, slowdown)
        colocation = uncontrolled(slowdown, limit)
        if self._world.controlled:
            step_s = max(guest.step_s * guest.beside[service] * guest.awake_share for guest in guests)
            colocation = under_gpucolo(slowdown, limit, step_s, drift, self._random)
            for guest in guests:
                guest.beside[service] *= guest.awake_share / colocation.awake_share
                guest.slowdown, guest.awake_share = guest.beside[service], colocation.awake_share
        service.guests.append((guests, colocation))

    def set_paused(self, job: int, paused: bool, now: float) -> None:
        """Pause a job, or let it carry on. A job that has stood still loses `pause_s` as it resumes."""
        process = self._lead._processes[job]
        if not paused:
            process.pause_from = None
            process.resume_at = (
                now + self._world.imperfections.pause_s if process.standing_still else math.inf
            )
        elif not process.standing_still or process.pause_from is None:
            # A pause takes effect at the end of the step. It does so at once if the job is starting up and
            # has no other ranks that would wait for it.
            process.resume_at, at_once = math.inf, process.first_step_at is None and process.job.workers == 1
            process.pause_from = process.done if at_once else max(1, math.ceil(process.done))

    def stop(self, job: int, now: float, abruptly: bool = False) -> None:
        """End a job at once. `abruptly` makes no difference in a simulation."""
        self._lead._processes[job].ended_at = now

    def suspend(self, job: int, now: float) -> None:
        """Pause a job, which then saves for `save_s` and exits as suspended."""
        process = self._lead._processes[job]
        self.set_paused(job, True, now)
        process.suspending = True
        if process.standing_still:
            process.resume_at = now + self._world.imperfections.save_s

    def next_change_at(self) -> float:
        """Return when a poll will next show something new: an exit, a gap, or a job's first warm steps."""
        soonest, overload = self._warm_at, self._overload(lambda process: process.pause_from is None)
        running = [p for p in self._processes.values() if p.pause_from is None]
        for process in self._processes.values():
            if process.suspending and process.standing_still:
                soonest = min(soonest, process.resume_at)
            elif process.suspending or process.pause_from is None or process.pause_from >= process.length:
                slowed = max(overload, self._slowest(process, running) if len(running) > 1 else 1.0)
                ahead_s = process.change_in_s + process.step_s * bool(process.gap_left_s)
                at = (process.resume_at if process.standing_still else self._now) + ahead_s * slowed
                if process.suspending and process.goal < process.length:
                    at += self._world.imperfections.save_s
                soonest = min(soonest, at if process.first_step_at is not None else at + _warm_up_s(process))
        return soonest

    def _overload(self, runs: Callable[[Process], bool]) -> float:
        """Return the cores that this machine's running jobs need, over those that it has, or at least 1."""
        if not (share := self._world.imperfections.host_share):
            return 1.0
        processes = (p for device in self.neighbours for p in device._processes.values() if runs(p))
        return max(1.0, share * sum(process.job.workers * process.load for process in processes))

    def _slowest(self, process: Process, active: Sequence[Process]) -> float:
        """Return a job's slowdown beside the `active` jobs. That of its slowest rank counts."""
        partners = [other for other in active if other in process.beside]
        if len(partners) == 1:
            return _slowdown(process, partners[0])
        return max(self._in_group(process, [p for p in partners if at in p.slots]) for at in process.slots)

    def _in_group(self, process: Process, partners: Sequence[Process]) -> float:
        """Return a job's slowdown on one device. Each partner that takes no steps adds its own delay."""
        began = process.first_step_at is not None and not (process.job.service or process.gap_left_s)
        stepping = [p for p in partners if began and p.first_step_at is not None and not p.gap_left_s]
        delays = sum(_slowdown(process, partner) - 1 for partner in partners if partner not in stepping)
        in_pairs = 1 + sum(process.beside[partner] - 1 for partner in stepping)
        if len(stepping) > 1:
            workloads = tuple(sorted(partner.job.workload for partner in stepping))
            return delays + group_slowdown(self._world, process.job.workload, workloads, in_pairs)
        return delays + in_pairs

    def _next_change(self) -> tuple[float, Process | None]:
        """Update each job's pace, and return the time of the next change of state and whose it is."""
        soonest, first = math.inf, None
        active, overload = list(filter(_runs, self._processes.values())), self._overload(_runs)
        for process in self._processes.values():
            if process.ended_at is not None:
                continue
            if process.standing_still:
                at = process.resume_at
            else:
                process.on_device = self._slowest(process, active) if len(active) > 1 else 1.0
                process.slowed = max(overload, process.on_device)
                at = self._now + process.change_in_s * process.slowed
            if at < soonest:
                soonest, first = at, process
        return soonest, first

    def poll(self, now: float, detailed: Collection[int] = ()) -> DeviceSample:
        """Advance the jobs to `now` and sample each. An exit is reported once, and then forgotten."""
        while True:
            (at, process), device = min(
                ((d._next_change(), d) for d in self.neighbours), key=lambda each: each[0][0]
            )
            for neighbour in self.neighbours:
                neighbour._run_until(min(at, now))
            if process is None or at > now:
                break
            device._change(process)
        if self._warm_at <= now:
            self._warm_at = math.inf
        samples = {job: self._sample(p, job in detailed) for job, p in self._processes.items()}
        for job, sample in samples.items():
            if sample.exit:
                del self._processes[job]
        self._polled_at = now
        if self._followers and all(process.job.workers == 1 for process in self._processes.values()):
            self._release_followers()
        return DeviceSample(
            self._world.memory_mib, samples, "", self._unplayable, host_mib=self._world.host_mib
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
            load += process.job.workers * wanted * process.load / process.slowed
            process.work(seconds)
        self.busy_s += seconds * len(busy)
        self.worked_s += seconds * min(len(busy), load)

    def _change(self, process: Process) -> None:
        """Apply the change of state that is due: a first step, a pause, a resumption or an exit."""
        if process.standing_still:
            process.standing_still, process.resume_at = False, math.inf
            process.ended_at = self._now if process.suspending else None
            return
        if process.gap_left_s:  # A job in a gap is paused at once, as if by a signal.
            process.standing_still = process.pause_from is not None
            process.gap_left_s *= process.standing_still
            if process.standing_still and process.suspending:
                process.resume_at = self._now + self._world.imperfections.save_s
            return
        process.done = process.goal
        if process.done >= 1 and process.first_step_at is None and self._lacks_memory(process):
            process.ended_at, process.out_of_memory = self._now, True
            return
        if process.done >= 1:
            process.steps, process.step_at = int(process.done), self._now
            if process.first_step_at is None:
                process.first_step_at, self._warm_at = self._now, self._now + _warm_up_s(process)
        if process.done >= process.length:
            process.ended_at = self._now
            return
        process.begin_gap_if_due()
        if process.done == process.pause_from:
            process.standing_still = True
            if process.suspending:
                process.resume_at = self._now + self._world.imperfections.save_s

    def _lacks_memory(self, process: Process) -> bool:
        """Tell whether a job's first step fails, because a partner already holds the memory that it needs."""
        holders = (p for p in process.beside if p.first_step_at is not None and p.ended_at is None)
        return any((process.job.workload, other.job.workload) in self._world.unfit for other in holders)

    def _sample(self, process: Process, detailed: bool) -> JobSample:
        now, reported = self._now, process.reported
        if process.stepped and _runs(process) and not process.gap_left_s:
            self._jitter(process)
            if process.done >= process.steps + 1:
                process.steps = int(process.done)
                since_s = (process.done - process.steps) * process.present_step_s * process.slowed
                process.step_at = max(now - since_s, (max(self._polled_at, process.step_at) + now) / 2)
        process.stepped, process.reported = 0.0, (process.steps, process.step_at)
        end = None
        if process.ended_at is not None:
            failed, method = process.out_of_memory, "checkpoint" if process.suspended else ""
            end = Exit(
                process.ended_at, int(failed), out_of_memory=failed, suspended=cast(SuspendMethod, method)
            )
        first_at, standing_still = process.first_step_at, process.standing_still and not process.suspending
        suspend_method: SuspendMethod = (
            "checkpoint" if process.job.suspendable and first_at is not None else ""
        )
        step_at = None if first_at is None else process.step_at
        sample = JobSample(process.steps, first_at, step_at, standing_still, 1, None, (), end, suspend_method)
        if (flaws := self._world.imperfections).gap_s or flaws.host_share:
            cores = flaws.host_share * process.load / process.slowed * _runs(process)
            use = CoreUse(process.core_wait_s, cores, 0.0, 0.0) if flaws.host_share else None
            sample = sample._replace(core_use=use, device_use=(process.busy_share or 1.0) * process.load)
        if not detailed:
            return sample
        ends: list[float] = []
        if first_at is not None:
            if not reported[0]:
                ends, reported = [first_at], (1, first_at)
            new = min(process.steps - reported[0], TIMED_STEPS)
            step_s = (process.step_at - reported[1]) / max(1, process.steps - reported[0])
            ends += [reported[1] + step_s * (n + 1) for n in range(new)]
        host_share = sample.core_use.cores if sample.core_use else None
        usage = Usage(
            self._polled_at, now, process.workload.shown_share, host_share, process.workload.memory_mib
        )
        return sample._replace(usage=usage if now > self._polled_at else None, step_ends=ends)

    def _jitter(self, process: Process) -> None:
        """Add noise to the steps that a job has done since the last poll, whether it is alone or not."""
        imperfections, steps = self._world.imperfections, process.stepped
        drift = imperfections.drift**2 * min(1.0, DRIFT_LASTS_S / (steps * process.step_s * process.slowed))
        spread = math.sqrt(imperfections.step_noise**2 * min(steps, steps**2) + drift * steps**2)
        done = process.done + self._random.gauss(0, spread)
        process.done = min(max(done, process.steps), max(process.done, process.goal - 1e-3))


def _runs(process: Process) -> bool:
    return not process.standing_still and process.ended_at is None


def _warm_up_s(process: Process) -> float:
    return WARM_UP_S + (WARM_UP_STEPS + 1) * process.step_s * max(2.0, process.slowdown)


def _slowdown(process: Process, partner: Process) -> float:
    if process.job.service and process.first_step_at is not None:
        return 1.0  # A service's requests take longer, but no fewer of them come.
    if process.first_step_at is not None and partner.first_step_at is not None:
        return 1 + (process.beside[partner] - 1) * process.load * partner.load
    stepper = partner if process.first_step_at is None else process
    return 1 + (beside_start_up(stepper) - 1) * stepper.load
