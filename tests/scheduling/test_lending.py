"""A job that lends its device gets it back, whatever else is in the queue by then."""

import pytest
import virtual
from helpers import profile
from virtual import Cluster, Sim, VirtualDevice

from tensorshare.core.device import Exit
from tensorshare.core.queue import Task


class SuspendingDevice(VirtualDevice):
    """A device on which every job can be suspended at once, and starts up again when it resumes."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.kept = {}

    def start(self, task, now, assignment=None):
        sim = self.sims[task.id]
        sim.started_at, sim.exit, self.kept[task.id] = None, None, len(sim.ends)
        super().start(task, now)
        sim.work_s += len(sim.ends) * sim.step_s

    def suspend(self, job, now):
        self.jobs[job].exit = Exit(now, None, suspended="checkpoint")

    def poll(self, now, detailed=()):
        sample = super().poll(now, detailed)
        for job, whole in sample.jobs.items():
            ends = self.sims[job].ends[self.kept[job] :]
            first, last = (ends[0], ends[-1]) if ends else (None, None)
            segment = whole._replace(steps=len(ends), first_step_at=first, step_at=last)
            sample.jobs[job] = segment._replace(suspend_method="checkpoint", save_s=0.1)
        return sample


def arrive(cluster, at, name, length_s, priority, policy="tensorshare"):
    cluster.run(until=at).sims.append(sim := Sim(name, 1.0, length_s, step_s=0.5))
    cluster.predictor.add(profile(name, sim.busy, sim.step_s))
    devices, number = tuple(cluster.engine.devices), len(cluster.sims) - 1
    cluster.engine.submit(
        Task(number, name, name, sim.limit, sim.steps, devices, policy, at, priority=priority)
    )
    return sim


@pytest.fixture
def cluster(monkeypatch):
    monkeypatch.setattr(virtual, "VirtualDevice", SuspendingDevice)
    return Cluster([Sim("lender", 1.0, 300, step_s=0.5)])


@pytest.mark.parametrize(
    ("borrower_priority", "later_policy"), [(1, "tensorshare"), (0, "tensorshare"), (0, "dedicated")]
)
def test_a_lender_comes_back_ahead_of_jobs_of_higher_priority(cluster, borrower_priority, later_policy):
    borrower = arrive(cluster, 30, "borrower", 10, borrower_priority)
    later = [arrive(cluster, 35, f"later {n}", 100, 1, later_policy) for n in range(3)]
    lender = cluster.run().sims[0]
    assert borrower.ends[-1] < 45
    assert 1.03 < lender.slowdown < 1.1
    assert {sim.status.state for sim in (lender, borrower, *later)} == {"done"}


def test_a_stream_of_urgent_jobs_borrows_only_within_the_lenders_limit(cluster):
    stream = [arrive(cluster, 30 + 8 * n, f"urgent {n}", 10, 1) for n in range(25)]
    lender = cluster.run().sims[0]
    assert stream[1].ends[-1] < 80
    assert lender.slowdown <= lender.limit


def test_a_cancelled_lender_leaves_its_device_to_others(cluster):
    borrower, later = arrive(cluster, 30, "borrower", 10, 1), arrive(cluster, 35, "later", 20, 1)
    cluster.engine.cancel(0, cluster.now)
    cluster.run(until=100)
    assert borrower.started_at < later.started_at < borrower.ends[-1] + 0.5
