"""The engine and a service, on a virtual clock."""

from dataclasses import replace

import pytest
from helpers import profile

from tensorshare.core.device import DeviceSample, Exit, JobSample, Usage
from tensorshare.core.latencies import Latencies, Throttle, Traffic
from tensorshare.core.objective import Objective
from tensorshare.core.queue import Task
from tensorshare.core.records import DeviceInfo
from tensorshare.prediction.predictor import SlowdownPredictor
from tensorshare.runtime.hardware.gpu import GpuDevice
from tensorshare.scheduling.scheduler import Scheduler

SERVICE, TRAINER, TICK_S, STEP_S = 2, 1, 0.1, 0.1


class Card:
    """A request takes `alone_s`, and up to `harm_s` more while a trainer that does not yield is at work."""

    def __init__(self, address, marks=True, alone_s=0.010, harm_s=0.010, busy=0.3, attached=True):
        self.info = DeviceInfo(address, address, "test")
        self.marks, self.alone_s, self.harm_s, self.busy, self.attached = (
            marks,
            alone_s,
            harm_s,
            busy,
            attached,
        )
        self.jobs, self.paused, self.leaving, self.started_pcts = {}, False, False, []
        self.throttle, self.thread_pct, self.steps = Throttle(), 100, 0.0
        self.requests, self.fault = 3, ""

    def start(self, task, now, assignment=None):
        self.jobs[task.id] = now
        if task.id == TRAINER:
            self.steps = 1.0
            self.started_pcts.append(self.thread_pct)

    def set_paused(self, job, paused, now):
        assert job != SERVICE
        self.paused = paused

    def suspend(self, job, now):
        self.leaving = True

    def steer_trainer(self, throttle, thread_pct, now):
        self.throttle, self.thread_pct = throttle, thread_pct

    def poll(self, now, detailed=()):
        samples, load, yields = {}, 0.0, self.marks and self.throttle.yields
        if TRAINER in self.jobs:
            duty = (not self.paused) * self.throttle.share * STEP_S / (STEP_S + self.throttle.sleep_s)
            load = (not yields) * duty * self.started_pcts[-1] / 100
            self.steps += duty * (1 - self.busy) * TICK_S / STEP_S
            samples[TRAINER] = JobSample(
                int(self.steps), self.jobs[TRAINER], now, self.paused, suspend_method="checkpoint"
            )
            if self.leaving:
                samples[TRAINER] = samples[TRAINER]._replace(exit=Exit(now, 0, suspended="checkpoint"))
                self.leaving = not self.jobs.pop(TRAINER)
        if SERVICE in self.jobs:
            latencies = Latencies.of([self.alone_s + self.harm_s * load] * self.requests)
            attached = frozenset(self.jobs if self.attached else ())
            traffic = Traffic(latencies, self.busy * TICK_S if self.marks else None, self.fault, attached)
            samples[SERVICE] = JobSample(
                usage=Usage(now - TICK_S, now, self.busy, None, 4000.0), traffic=traffic
            )
        return DeviceSample(8000.0, samples)


class Site:
    def __init__(self, *cards, policy="tensorshare", limit=10.0, known=True, mib=1000.0, **objective):
        predictor, self.now, self.events = SlowdownPredictor(), 0.0, []
        if known:
            predictor.add(profile("trainer", 1.0, STEP_S, peak_memory_mib=mib))
        self.scheduler = Scheduler(predictor)
        self.engine = self.scheduler.engine
        for card in cards:
            self.engine.add_device(card)
        task = Task(TRAINER, "trainer", "trainer", limit, None, tuple(self.engine.devices), policy)
        self.engine.submit(task)
        goal = Objective(0.015, **objective)
        self.engine.submit(replace(task, id=SERVICE, name="api", workload="api", objective=goal))

    def run(self, seconds):
        for _ in range(round(seconds / TICK_S)):
            self.now += TICK_S
            self.events += self.engine.step(self.now)
        return self.engine.running[SERVICE].status().serving


@pytest.mark.parametrize(("marks", "least_share"), [(True, 0.65), (False, 0.1)])
def test_the_default_policy_holds_the_objective_and_trains(marks, least_share):
    serving = Site(Card("a", marks), limit=20).run(60)
    assert serving.met == serving.windows == 14
    assert [window.alone for window in serving.recent[:2]] == [True, False]
    assert serving.recent[-1].trainer_share > least_share


@pytest.mark.parametrize(
    ("options", "latency_s"),
    [({"policy": "blind"}, 0.020), ({"policy": "dedicated"}, 0.010), ({"split": 0.25}, 0.0125)],
)
def test_the_baselines(options, latency_s):
    assert Site(Card("a"), **options).run(20).recent[-1].latency_s == pytest.approx(latency_s)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"limit": 1.3}, "could be slowed 1.69x beside api, which is 30% busy, and its max_slowdown is 1.3"),
        ({"policy": "dedicated"}, "no waiting job may join the service api"),
        ({"known": False}, "needs a profile"),
        ({"mib": 3500.0}, "does not fit in the memory"),
    ],
)
def test_a_trainer_that_cannot_be_promised_its_limit_waits_and_is_told_why(options, reason):
    site = Site(Card("a"), **options)
    site.run(10)
    assert site.engine.waiting.get(TRAINER)
    assert reason in site.scheduler.holds["a"]


def test_an_admitted_trainer_keeps_its_limit_at_that_load():
    site = Site(Card("a"), limit=1.7)
    site.run(60)
    assert 1.4 < site.engine.running[TRAINER].status().slowdown < 1.7


def test_a_trainer_prefers_an_idle_device():
    site = Site(Card("a"), Card("b"))
    site.run(10)
    assert {tracker.addresses[0] for tracker in site.engine.running.values()} == {"a", "b"}


def test_an_overloaded_service_gets_the_whole_device_until_it_recovers():
    site = Site(card := Card("a", marks=False), limit=20)
    site.run(10)
    card.alone_s = 0.020
    assert site.run(30).unattainable
    assert card.paused
    card.alone_s = 0.010
    assert not site.run(30).unattainable
    assert not card.paused


def test_a_lull_frees_the_trainer_but_a_page_that_cannot_be_read_does_not():
    site = Site(card := Card("a", marks=False), limit=20)
    site.run(10)
    card.requests, card.fault = 0, "the page cannot be read"
    assert site.run(10).note == card.fault
    assert card.throttle.share < 0.5
    card.fault = ""
    site.run(2)
    assert card.throttle.share == 1
    card.requests = 3
    site.run(TICK_S)
    assert card.throttle.share < 0.5


def test_the_outer_loop_restarts_the_trainer_with_fewer_threads():
    site = Site(card := Card("a"), policy="gpucolo", mps=True, window_s=1)
    serving = site.run(28)
    assert card.started_pcts == [100]
    assert serving.recent[-1].latency_s == pytest.approx(0.015, rel=0.02)
    site.run(15)
    assert card.started_pcts[0] > card.started_pcts[1] >= 75
    assert [event.kind for event in site.events[-3:]] == ["leaving", "suspended", "restored"]


@pytest.mark.parametrize("mps", [True, False])
def test_without_mps_nothing_is_restarted(mps):
    site = Site(card := Card("a", attached=False), policy="gpucolo", mps=mps, window_s=1)
    assert ("has not attached" in site.run(45).note) == mps
    assert card.started_pcts == [100]


def test_energy_is_from_the_counter_or_the_power_or_else_unknown(fake_gpus, tmp_path):
    def second_reading(**card):
        fake_gpus([{"uuid": "GPU-a"} | card])
        gpu = GpuDevice(DeviceInfo("cuda:0", "GPU-a", "test"), tmp_path)
        assert gpu.energy_j(0.0) is None
        return gpu.energy_j(1000.0)

    assert 0 <= second_reading(watts=200) < 100_000  # the fake counts by the real clock
    assert second_reading(watts=200, errors={"TotalEnergyConsumption": 3}) == 200_000
    assert second_reading(errors={"TotalEnergyConsumption": 2}) is None
