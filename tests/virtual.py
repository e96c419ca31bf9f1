"""A device on a virtual clock, to drive the real engine through minutes of work in milliseconds."""

import json
import math
from dataclasses import dataclass, field

from helpers import profile

from tensorshare.core.device import DeviceSample, Exit, JobSample, Usage
from tensorshare.core.queue import Task
from tensorshare.core.records import DeviceInfo, Status
from tensorshare.prediction.predictor import SlowdownPredictor
from tensorshare.runtime.store.codec import decode_tracker, to_json
from tensorshare.scheduling.scheduler import Scheduler

TICK_S, GRAIN_S = 0.1, 0.02


@dataclass
class Sim:
    """A job, with the truth about it, which only the device reads."""

    name: str
    busy: float = 0.2
    length_s: float = 60.0
    limit: float = 1.3
    step_s: float = 0.05
    startup_s: float = 1.0
    memory_mib: float = 1000.0
    declared: bool = True
    profiled: bool = True
    profile_error: float = 1.0  # the profile's step time over the true one
    policy: str | None = None
    pinned: int | None = None
    apart: frozenset = frozenset()
    workload: str | None = None
    host_share: float | None = None
    total: int | None = None  # what its progress bar shows
    stops_early: bool = False
    after_steps: int | None = None  # it pauses for `gap_s` without using the device after each so many steps
    gap_s: float = 0.0
    clock_s: float = math.inf  # it stops at its first step this long after its very first, by the wall clock
    shows_steps: bool = True
    priority: int = 0
    # What happened.
    gap_left_s: float = 0.0
    gaps_s: float = 0.0
    put_back: bool = False
    put_back_s: float = 0.0
    work_s: float = 0.0
    ends: list = field(default_factory=list)
    reported: int = 0
    pause: bool = False
    held: bool = False
    exit: Exit | None = None
    started_at: float | None = None
    status: Status | None = None

    @property
    def steps(self):
        return round(self.length_s / self.step_s)

    @property
    def slowdown(self):
        return (self.ends[-1] - self.ends[0] - self.put_back_s) / (
            (len(self.ends) - 1) * self.step_s + self.gaps_s
        )

    @property
    def within_allowance(self):
        return len(self.ends) <= 21 or (len(self.ends) - 3) * self.step_s + self.gaps_s <= 10.3


def like_the_prior(job, partner):
    return 1 + 1.3 * job.busy * partner.busy


def taking_turns(job, partners):
    """A group's truth that is not our queueing model: delays grow slowly until the device is full."""
    load = job.busy + sum(partner.busy for partner in partners)
    return max(load, 1 + job.busy * (load - job.busy) * (1 + load / 2))


class VirtualDevice:
    def __init__(self, index, sims, truth=like_the_prior, memory_mib=16000.0, in_group=None):
        self.info = DeviceInfo(f"virtual:{index}", f"V-{index}", "test")
        self.in_group, self.most_jobs = in_group, 0
        self.sims, self.truth, self.memory_mib = sims, truth, memory_mib
        self.jobs, self.now = {}, 0.0
        self.most_memory_mib, self.disturbed = 0.0, False

    def start(self, task, now, assignment=None):
        self.jobs[task.id] = sim = self.sims[task.id]
        assert sim.started_at is None, "started twice"
        sim.started_at, sim.work_s = now, -sim.startup_s
        self.most_memory_mib = max(self.most_memory_mib, sum(s.memory_mib for s in self.jobs.values()))

    def set_paused(self, job, paused, now):
        sim = self.jobs[job]
        sim.pause, sim.held = paused, paused and (sim.held or not sim.ends or sim.gap_left_s > 0)

    def stop(self, job, now, abruptly=False):
        self.jobs[job].exit = Exit(now, -15)

    def poll(self, now, detailed=()):
        since = self.now
        while self.now < now - 1e-9:
            self._run(min(GRAIN_S, now - self.now))
        samples = {}
        for job, sim in list(self.jobs.items()):
            first, last = (sim.ends[0], sim.ends[-1]) if sim.ends else (None, None)
            usage = Usage(since, now, sim.busy, sim.host_share, sim.memory_mib)
            new, sim.reported = sim.ends[sim.reported :], len(sim.ends)
            samples[job] = JobSample(len(sim.ends), first, last, sim.held, 1, usage, new, sim.exit)
            samples[job] = samples[job]._replace(device_use=0.0 if sim.gap_left_s > 0 else sim.busy)
            if not sim.shows_steps:
                samples[job] = JobSample(standing_still=sim.held, usage=usage, exit=sim.exit)
            if sim.total and sim.ends:
                samples[job] = samples[job]._replace(total_steps=sim.total)
            if sim.exit:
                del self.jobs[job]
        return DeviceSample(self.memory_mib, samples, disturbed=self.disturbed)

    def _run(self, seconds):
        active = []
        for sim in (sim for sim in self.jobs.values() if not sim.exit):
            if sim.held:
                sim.put_back_s += seconds * (sim.put_back and bool(sim.ends) and sim.within_allowance)
            elif sim.gap_left_s > 0:
                sim.gap_left_s, sim.gaps_s = sim.gap_left_s - seconds, sim.gaps_s + seconds
            else:
                active.append(sim)
        self.most_jobs = max(self.most_jobs, sum(not sim.put_back for sim in self.jobs.values()))
        for sim in active:
            partners = [other for other in active if other is not sim]
            speed = 1 / (1 + sum(self.truth(sim, p) - 1 if p.ends else sim.busy for p in partners))
            if self.in_group and partners and all(partner.ends for partner in partners):
                speed = 1 / self.in_group(sim, partners)
            sim.work_s += seconds * speed
            while (beyond := sim.work_s - (len(sim.ends) + 1) * sim.step_s) >= 0 and not sim.exit:
                sim.ends.append(self.now + seconds - beyond / speed)
                sim.held = sim.pause
                if len(sim.ends) == sim.steps or sim.ends[-1] - sim.ends[0] >= sim.clock_s:
                    sim.exit = Exit(sim.ends[-1], 0)
                elif sim.after_steps and len(sim.ends) % sim.after_steps == 0:
                    sim.gap_left_s = sim.gap_s
        self.now += seconds


class Cluster:
    def __init__(self, sims, policy="tensorshare", devices=1, max_jobs=48, own=None, **device_options):
        self.sims, self.events, self.now = sims, [], 0.0
        self.predictor = SlowdownPredictor(
            profile(
                s.workload or s.name,
                s.busy,
                s.step_s * s.profile_error,
                peak_memory_mib=s.memory_mib,
                startup_s=s.startup_s,
            )
            for s in sims
            if s.profiled
        )
        self.scheduler = Scheduler(self.predictor, own)
        self.engine = self.scheduler.engine
        self.devices = [VirtualDevice(index, sims, **device_options) for index in range(devices)]
        for device in self.devices:
            self.engine.add_device(device)
        addresses = tuple(self.engine.devices)
        for job, s in enumerate(sims):
            steps = s.steps if s.declared else None
            rules = {"pinned": s.pinned, "apart": s.apart, "max_jobs_per_device": max_jobs}
            rules |= {"stops_early": s.stops_early, "priority": s.priority}
            self.engine.submit(
                Task(
                    job, s.name, s.workload or s.name, s.limit, steps, addresses, s.policy or policy, **rules
                )
            )

    def said(self, kind):
        """The name and the reason of each event of this kind."""
        return [(self.sims[event.job].name, event.detail) for event in self.events if event.kind == kind]

    def stored(self):
        return {job: to_json(tracker) for job, tracker in self.engine.running.items()}

    def restart(self, outdated=None):
        """Carry on as a new supervisor does, from nothing but the stored trackers."""
        stored = self.stored() | (outdated or {})
        trackers, self.scheduler = self.engine.running.values(), Scheduler(self.predictor)
        self.engine = self.scheduler.engine
        for device in self.devices:
            self.engine.add_device(device)
        for tracker in trackers:
            restored = decode_tracker(tracker.task, json.loads(stored[tracker.task.id]))
            self.engine.adopt(tracker.task, tracker.addresses, restored, self.now)
        return self

    def run(self, until=1e4):
        while not self.engine.idle and self.now < until:
            self.events += self.engine.step(self.now)
            for job, tracker in self.engine.running.items():
                self.sims[job].put_back = tracker.put_back
            self.now += TICK_S
        for event in self.events:
            if event.kind == "ended":
                self.sims[event.job].status = event.record
        return self
