"""Jobs are kept from running out of memory, and one that does so knows whether others were the cause."""

import math
from dataclasses import replace

import pytest
import virtual
from virtual import Cluster, Sim

from tensorshare.core.device import Exit
from tensorshare.core.queue import Task
from tensorshare.core.records import Peak


class OnOneMachine(virtual.VirtualDevice):
    """Each job holds 40 MiB of a kind of the machine's memory once it steps. Others leave `room_mib`."""

    kind, room_mib = "shm", 100.0

    def poll(self, now, detailed=()):
        sample = super().poll(now, detailed)
        held = {job: 40.0 * bool(sim.ends and not sim.exit) for job, sim in enumerate(self.sims)}
        field = "shm_mib" if self.kind == "shm" else "host_memory_mib"
        jobs = {j: s._replace(usage=replace(s.usage, **{field: held[j]})) for j, s in sample.jobs.items()}
        available_mib = self.room_mib - sum(mib for job, mib in held.items() if job not in jobs)
        return sample._replace(jobs=jobs, **{f"{self.kind}_mib": available_mib})


@pytest.fixture
def machine(monkeypatch):
    monkeypatch.setattr(virtual, "VirtualDevice", OnOneMachine)


def siblings(count, **options):
    return [Sim(f"job {n}", **{"workload": "w", "length_s": 10, "limit": 3} | options) for n in range(count)]


def most_at_once(sims):
    return max(sum(b.started_at <= a.started_at < b.exit.at for b in sims) for a in sims)


@pytest.mark.parametrize(("kind", "field"), [("shm", "shm_mib"), ("host", "host_memory_mib")])
@pytest.mark.parametrize("devices", [1, 4])
def test_the_jobs_of_all_devices_keep_within_their_machine(machine, monkeypatch, kind, field, devices):
    monkeypatch.setattr(OnOneMachine, "kind", kind)
    cluster = Cluster(sims := siblings(6), devices=devices)
    cluster.predictor.add(replace(cluster.predictor.profile("test", "w"), **{field: 40.0}))
    cluster.run(until=5)
    reasons = [*cluster.engine.holds.values(), *(r.reason for r in cluster.engine.refusals["V-0"].values())]
    assert any("132 MiB with headroom, 100 MiB free" in reason for reason in reasons)
    cluster.run()
    assert most_at_once(sims) == 2


def test_a_need_that_the_profile_has_missed_is_learned_from_running_jobs(machine):
    cluster = Cluster(sims := siblings(9), "dedicated", devices=3).run()
    assert [e.record for e in cluster.events if e.kind == "grew"] == [Peak("test", "w", 1000, None, 40)]
    assert (most_at_once(sims[:3]), most_at_once(sims[3:])) == (3, 2)


def test_a_machine_with_no_job_takes_one_that_looks_too_large(machine, monkeypatch):
    monkeypatch.setattr(OnOneMachine, "room_mib", 30.0)
    Cluster(sims := siblings(3, profiled=False)).run()
    assert (most_at_once(sims), {sim.status.state for sim in sims}) == (1, {"done"})


def run_out(cluster, job, at, **more):
    cluster.run(until=at).sims[job].exit = Exit(at, 1, out_of_memory=True, **more)


@pytest.mark.parametrize(("later_s", "crowded_out"), [(2, True), (50, False)])
def test_two_that_run_out_together_are_both_crowded_out_though_one_ends_later(later_s, crowded_out):
    cluster = Cluster(sims := siblings(2, length_s=100))
    run_out(cluster, 0, at=20)
    run_out(cluster, 1, at=20 + later_s)
    cluster.run()
    assert [sim.status.crowded_out for sim in sims] == [True, crowded_out]


def test_a_job_that_had_left_before_is_not_blamed():
    cluster = Cluster(sims := siblings(2), "dedicated")
    run_out(cluster, 1, at=15)
    cluster.run()
    assert (sims[1].status.error, sims[1].status.crowded_out) == ("ran out of memory", False)


def test_a_job_whose_shared_memory_another_device_took_gets_the_machine_to_itself(machine):
    cluster = Cluster(sims := siblings(2), "dedicated", devices=2)
    run_out(cluster, 1, at=5, short_of="shared memory")
    cluster.run(until=6)
    assert (sims[1].status.error, sims[1].status.crowded_out) == (
        "ran out of shared memory beside job 0",
        True,
    )
    sims += [again := siblings(2)[1], later := Sim("later", length_s=5)]
    for job, sim in ((2, again), (3, later)):
        task = Task(job, sim.name, sim.workload or sim.name, 3, None, ("V-0", "V-1"), "dedicated")
        cluster.engine.submit(replace(task, alone=sim is again))
    cluster.run()
    assert sims[0].exit.at <= again.started_at < again.exit.at <= later.started_at
    assert not cluster.predictor.oom_pairs


class Suspending(virtual.VirtualDevice):
    """Its first job can be suspended. It only takes note of the request."""

    asked = None

    def poll(self, now, detailed=()):
        sample = super().poll(now, detailed)
        first = {job: s._replace(suspend_method="checkpoint") for job, s in sample.jobs.items() if job == 0}
        return sample._replace(jobs=sample.jobs | first)

    def suspend(self, job, now):
        self.asked = job


@pytest.mark.parametrize(("peak_mib", "put_back"), [(7500, []), (9000, ["job 1"])])
def test_a_newcomer_is_put_back_if_a_sibling_shows_that_their_peaks_will_not_fit(peak_mib, put_back):
    cluster = Cluster(sims := siblings(2, length_s=30, limit=math.inf)).run(until=5)
    cluster.predictor.add(Peak("test", "w", peak_mib))
    assert [name for name, _ in cluster.run().said("put back")] == put_back
    assert (sims[1].put_back_s > 20) == bool(put_back)


def test_later_on_a_job_that_can_be_suspended_makes_room_for_the_peaks(monkeypatch):
    monkeypatch.setattr(virtual, "VirtualDevice", Suspending)
    cluster = Cluster(siblings(2, length_s=100)).run(until=40)
    assert cluster.devices[0].asked is None
    cluster.predictor.add(Peak("test", "w", 9000))
    [(name, reason)] = cluster.run(until=45).said("leaving")
    assert (name, reason) == ("job 0", "memory: the jobs' peaks have grown to 18,000 MiB, with 16,000 free")
