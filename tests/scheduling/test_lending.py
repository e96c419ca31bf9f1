"""Jobs that can be suspended: lending a device and getting it back, moving, and rejoining a group."""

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
        sim.pause = sim.held = False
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
    later = [arrive(cluster, 35, f"later {n}", 40, 1, later_policy) for n in range(2)]
    lender = cluster.run().sims[0]
    assert borrower.ends[-1] < 45
    assert 1.03 < lender.slowdown < 1.1
    assert {sim.status.state for sim in (lender, borrower, *later)} == {"done"}


def test_a_stream_of_urgent_jobs_borrows_only_within_the_lenders_limit(cluster):
    stream = [arrive(cluster, 30 + 8 * n, f"urgent {n}", 10, 1) for n in range(12)]
    lender = cluster.run().sims[0]
    assert stream[1].ends[-1] < 80
    assert 1.1 < lender.slowdown <= lender.limit


def test_a_cancelled_lender_leaves_its_device_to_others(cluster):
    borrower, later = arrive(cluster, 30, "borrower", 10, 1), arrive(cluster, 35, "later", 20, 1)
    cluster.engine.cancel(0, cluster.now)
    cluster.run(until=100)
    assert borrower.started_at < later.started_at < borrower.ends[-1] + 0.5


@pytest.mark.parametrize("declared", [True, False])
def test_a_resumed_job_rejoins_its_partner_and_has_no_new_allowance(cluster, declared):
    sims = [Sim(name, 0.9, 150, step_s=0.1, workload="sweep", declared=declared) for name in "ab"]
    cluster = Cluster(sims, truth=lambda job, partner: 1.08).run(until=40)
    cluster.engine.suspended.set_requests({1}, {})
    cluster.run(until=80).engine.suspended.set_requests(set(), {})
    assert [job.allowance_s for job in cluster.run(until=83).engine.polled["V-0"].jobs] == [0, 0]
    assert cluster.run().sims[0].slowdown < 1.3
    assert sims[1].slowdown < 1.4


def test_a_job_that_is_put_back_moves_to_a_device_that_falls_idle(cluster):
    lengths_s = {"long": 200, "short": 40, "stuck": 60, "next": 5, "last": 5}
    sims = [Sim(name, 0.9, length_s, step_s=0.1, declared=False) for name, length_s in lengths_s.items()]
    cluster = Cluster(sims, devices=2, truth=lambda job, partner: 2.3).run()
    assert ("stuck", "moved: another device is idle") in cluster.said("leaving")
    status = sims[2].status
    assert (sims[2].ends[-1] < 125, status.suspended_s, status.slowdown < 1.1) == (True, 0, True)
    assert status.wait_s + status.run_s == pytest.approx(sims[2].ends[-1], abs=0.3)


def test_a_new_supervisor_follows_a_job_whose_move_was_never_stored(cluster):
    lengths_s = {"long": 200, "short": 40, "stuck": 60, "next": 5, "last": 5}
    sims = [Sim(name, 0.9, length_s, step_s=0.1, declared=False) for name, length_s in lengths_s.items()]
    cluster = Cluster(sims, devices=2, truth=lambda job, partner: 2.3).run(30)
    first, before = cluster.engine.running[2].addresses, cluster.stored()[2]
    assert cluster.run(80).engine.running[2].addresses != first
    cluster.restart(outdated={2: before}).run()
    assert (sims[2].status.state, sims[2].status.device != first[0]) == ("done", True)


def test_a_group_that_turns_out_badly_is_parted_once_a_device_is_idle(cluster):
    sims = [
        Sim(name, 0.1, length_s, step_s=0.1) for name, length_s in (("a", 150), ("brief", 40), ("b", 150))
    ]
    sims[2].apart = frozenset({"brief"})
    cluster = Cluster(sims, devices=2, truth=lambda job, partner: 1.02 if cluster.now < 25 else 2.3)
    cluster.run()
    assert [reason for _, reason in cluster.said("leaving")] == ["moved: the group would break a limit"]
    assert max(sim.slowdown for sim in sims) < 1.3
