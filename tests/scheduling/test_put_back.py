"""A newcomer is tried, measured, and kept or put back. The virtual device's own record is the judge."""

import math

import pytest
from virtual import Cluster, Sim, taking_turns

from tensorshare.core.errors import PolicyError
from tensorshare.core.records import CoRun
from tensorshare.core.scheduling import Placement, PutBack

UNKNOWN = {"declared": False, "profiled": False}


def seeds(count, busy=0.9, length_s=60, **changes):
    return [Sim(f"job{n}", busy, length_s, **UNKNOWN | {"workload": "sweep"} | changes) for n in range(count)]


def always(slowdown):
    return lambda job, partner: slowdown


def refused(cluster, job):
    return [refusal for other, _, refusal in cluster.scheduler.refusals() if other == job][-1]


def test_two_seeds_that_only_look_busy_share_within_seconds():
    cluster = Cluster(sims := seeds(2, length_s=120), truth=always(1.08)).run()
    assert sims[1].started_at < 12
    assert cluster.now < 240 / 1.7
    assert max(sim.slowdown for sim in sims) < 1.12


@pytest.mark.parametrize("busy", [0.1, 0.9])
@pytest.mark.parametrize("slowdown", [1.35, 2.3])
def test_a_pair_that_does_not_fit_is_put_back_whatever_the_utilisation_says(busy, slowdown):
    cluster = Cluster(sims := seeds(2, busy), truth=always(slowdown)).run(until=40)
    status = cluster.engine.running[1].status()
    assert (status.state, status.on_device, status.steps_done > 0) == ("queued", True, True)
    assert "as measured" in refused(cluster, 1).reason
    cluster.run()
    assert max(sim.slowdown for sim in sims) < 1.15
    assert cluster.now < 1.02 * 122  # That is the time in turn.
    status = sims[1].status
    assert status.slowdown == pytest.approx(sims[1].slowdown, rel=0.02)
    assert status.put_back_s == pytest.approx(sims[1].put_back_s, abs=2)
    assert status.put_back_s == pytest.approx(52, abs=8)
    assert status.wait_s == pytest.approx(sims[1].started_at + status.put_back_s)
    assert status.wait_s + status.run_s == pytest.approx(sims[1].ends[-1], abs=0.2)


@pytest.mark.parametrize(
    ("step_s", "turns_bad_at", "put_back"), [(0.05, 100, True), (0.05, 220, False), (1, 12, True)]
)
def test_a_job_is_put_back_only_within_ten_seconds_of_work_or_twenty_steps(step_s, turns_bad_at, put_back):
    sims = [Sim("old", declared=False, length_s=70), Sim("new", declared=False, step_s=step_s, startup_s=30)]
    truth = lambda job, partner: 1.02 if len(sims[1].ends) < turns_bad_at else 2.3  # noqa: E731
    cluster = Cluster(sims, truth=truth).run()
    assert bool(sims[1].put_back_s) == put_back
    assert sims[1].status.slowdown == pytest.approx(sims[1].slowdown, rel=0.03)
    assert bool(cluster.said("put back")) == put_back


def test_no_policy_can_put_a_job_back_after_its_allowance():
    def late(view):
        [device] = view.devices
        if view.now > 15:
            return {0: PutBack(device.address)}
        return {task.id: Placement(device.address) for task in view.waiting}

    cluster = Cluster([Sim("job")])
    cluster.engine._policy = type("Late", (), {"decide": staticmethod(late)})
    with pytest.raises(PolicyError, match="too long to be put back"):
        cluster.run()


@pytest.mark.parametrize("limit", [1.05, 1.1, 1.3])
def test_a_trial_is_paid_for_out_of_slack_that_has_been_earned(limit):
    """The first job may end at any moment, so at none may it be half a second in debt."""
    sims = [Sim("first", 0.9, 150, limit, **UNKNOWN), Sim("second", 0.9, 20, **UNKNOWN)]
    cluster = Cluster(sims, truth=always(2.3)).run()
    assert cluster.said("put back")
    ends = sims[0].ends
    assert max(end - ends[0] - limit * step * 0.05 for step, end in enumerate(ends)) < 0.5


def test_only_a_few_jobs_are_put_back_and_their_memory_counts():
    def most_held(**options):
        sims = [Sim(f"job{n}", 0.9, 100 if n == 0 else 12, declared=False) for n in range(7)]
        return Cluster(sims, truth=always(2.3), **options).run(until=90).devices[0].most_memory_mib

    assert (most_held(), most_held(memory_mib=5500.0), most_held(memory_mib=2100.0)) == (4000, 3000, 1000)


def test_a_job_that_is_put_back_keeps_its_place_in_the_queue_but_not_against_a_priority():
    cluster = Cluster(sims := seeds(3, length_s=30), truth=always(2.3)).run()
    assert sorted(sims, key=lambda sim: sim.ends[-1]) == sims
    cluster = Cluster(sims := seeds(3, length_s=30), truth=always(2.3)).run(until=25)
    cluster.engine.update(2, 1.3, priority=1)
    assert [sim.name for sim in sorted(cluster.run().sims, key=lambda sim: sim.ends[-1])] == [
        "job0",
        "job2",
        "job1",
    ]


@pytest.mark.parametrize("declared", [True, False])
def test_the_last_job_is_not_stranded_behind_a_long_one(declared):
    sims = [
        Sim(name, 0.9, length_s, declared=declared)
        for name, length_s in (("long", 200), ("short", 40), ("last", 60))
    ]
    Cluster(sims, devices=2, truth=always(2.3)).run()
    assert sims[2].ends[-1] < 106


def test_a_job_with_a_limit_of_one_is_never_tried():
    cluster = Cluster([Sim("free", 0.01, 20, math.inf), Sim("strict", 0.01, 20, 1.0)]).run(until=15)
    assert refused(cluster, 1).reason == "strict runs alone"
    assert cluster.run().sims[0].status.partners == ()


def test_a_heavier_sibling_is_put_back_though_nothing_sets_it_apart():
    sims = seeds(12, 0.12, 20, startup_s=0.2)
    for sim in sims[3::4]:
        sim.busy = 0.6
    cluster = Cluster(sims, in_group=taking_turns, memory_mib=80_000.0).run()
    assert max(sim.slowdown for sim in sims) <= 1.3
    assert {"job3", "job7"} <= {name for name, _ in cluster.said("put back")}
    assert cluster.predictor.profile("test", "sweep job3").busy_share == pytest.approx(0.6)
    assert cluster.predictor.profile("test", "sweep").busy_share == pytest.approx(0.12)
    assert cluster.now < 240 / 1.8


def test_a_stale_timing_is_taken_again():
    cluster = Cluster(sims := seeds(2, length_s=300, profiled=True, step_s=0.2), truth=always(1.08))
    cluster.predictor.add(CoRun(-1, -2, "test", "sweep", "sweep", 2.3, 3600.0, None, None))
    assert "as measured" in refused(cluster.run(until=30), 1).reason
    assert "to take an old timing again" in cluster.run().said("started")[1][1]
    assert cluster.now < 0.72 * 600
    assert max(sim.slowdown for sim in sims) < 1.12


@pytest.mark.parametrize("noticed", [True, False])
def test_a_timing_that_another_program_disturbed_is_taken_again(noticed):
    """The program is there only during the first trial. The device may or may not see it."""
    cluster = Cluster(
        sims := seeds(2, length_s=300, step_s=0.1), truth=lambda *_: 2.3 if cluster.now < 30 else 1.08
    )
    while len(sims[1].ends) < 2:
        cluster.run(until=cluster.now + 0.05)
    cluster.devices[0].disturbed = noticed
    cluster.run(until=30).devices[0].disturbed = False
    assert cluster.engine.running[1].put_back
    assert (cluster.predictor.measured("test") == {}) == noticed
    assert cluster.run().now < (0.62 if noticed else 0.76) * 600


def test_a_trial_waits_while_the_running_job_validates():
    """Timed beside a job that takes no steps, any newcomer would seem to fit."""
    sims = [
        Sim("validates", 0.9, 40, after_steps=200, gap_s=25, declared=False),
        Sim("new", 0.9, 30, declared=False, startup_s=5),
    ]
    cluster = Cluster(sims, truth=always(2.3)).run()
    assert ("new", "validates is taking no steps just now") in cluster.said("put back")
    assert max(sim.slowdown for sim in sims) <= 1.3


def test_jobs_that_rest_between_bursts_share_and_are_not_said_to_be_slowed():
    sims = seeds(6, 0.1, 32, after_steps=80, gap_s=4, startup_s=0.2)
    cluster = Cluster(sims, in_group=taking_turns).run()
    assert 360 / cluster.now > 4.5
    assert [sim.status.slowdown for sim in sims] == pytest.approx([sim.slowdown for sim in sims], rel=0.02)


@pytest.mark.parametrize("workload", ["sweep", None])
def test_a_job_that_its_own_clock_cut_short_is_never_done_and_its_like_then_run_alone(workload):
    """A sibling has a few seconds left when it goes on. The other job's time has long run out."""
    sims = seeds(4, length_s=1000, clock_s=40, workload=workload)
    if workload is None:
        sims[0].clock_s, sims[2:] = 100, [Sim("again", 0.9, 1000, clock_s=40, workload="job1", **UNKNOWN)]
    cluster = Cluster(sims, truth=always(2.3)).run()
    cut = [sim for sim in sims if len(sim.ends) < 600]
    assert sims[1] in cut
    assert [(sim.status.state, sim.status.cut_short) for sim in cut] == [("failed", True)] * len(cut)
    assert "own wall clock" in sims[1].status.error
    assert (sims[-1].status.state, sims[-1].status.put_back_s) == ("done", 0)
    assert cluster.predictor.profile("test", workload or "job1").own_clock


def test_a_job_that_stops_early_after_being_put_back_is_done():
    sims = seeds(3, length_s=40)
    sims[1].length_s, sims[2].length_s = 15, 5
    Cluster(sims, truth=always(2.3)).run()
    assert sims[1].put_back_s > 10
    assert [sim.status.state for sim in sims] == ["done"] * 3


def test_a_put_back_job_can_be_cancelled_and_survives_a_new_supervisor():
    cluster = Cluster(sims := seeds(2), truth=always(2.3)).run(until=30)
    sims[1].pause = sims[1].held = False  # The pause has lapsed.
    cluster.restart()
    steps = len(sims[1].ends)
    assert cluster.run(until=45).engine.running[1].status().put_back_s > 25
    assert len(sims[1].ends) <= steps + 1
    cluster.engine.cancel(1, cluster.now)
    assert [sim.status.state for sim in cluster.run().sims] == ["done", "cancelled"]


def test_jobs_with_no_steps_share_only_if_they_have_no_limit():
    cluster = Cluster(seeds(8, 0.25, 60, shows_steps=False, limit=math.inf), in_group=taking_turns).run()
    assert (cluster.devices[0].most_jobs, cluster.now < 480 / 2.2) == (4, True)
    cluster = Cluster(seeds(3, 0.25, 20, shows_steps=False)).run(until=30)
    assert "With max_slowdown=math.inf, such jobs share" in refused(cluster, 2).reason
    assert cluster.run().devices[0].most_jobs == 1


@pytest.mark.parametrize(("max_jobs", "devices", "sizes"), [(2, 1, [2]), (5, 1, [5]), (4, 2, [4, 3])])
def test_blind_fills_a_device_up_to_the_size_limit(max_jobs, devices, sizes):
    cluster = Cluster(seeds(7), "blind", devices, max_jobs).run(until=0.05)
    assert [len(device.jobs) for device in cluster.devices] == sizes
