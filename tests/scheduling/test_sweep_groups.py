"""With nothing declared, a sweep finds its group size, keeps its limits, and says what stops one more."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from virtual import Cluster, Sim, taking_turns

from tensorshare.core.records import GroupRun


def sweep(count, busy=0.12, length_s=20, **changes):
    options = {"declared": False, "profiled": False, "workload": "sweep", "startup_s": 0.2} | changes
    return [Sim(f"job{n}", busy, length_s, **options) for n in range(count)]


def cluster_of(sims, **options):
    return Cluster(sims, **{"in_group": taking_turns, "memory_mib": 80_000.0} | options)


def worst(sims):
    return max(sim.slowdown / sim.limit for sim in sims)


def reasons(cluster, until):
    """The lasting refusals that a user would have been shown, the latest last."""
    found = []
    while cluster.run(until=cluster.now + 1).now < until:
        found += [why for *_, why in cluster.scheduler.refusals() if not why.passing]
    return found


@pytest.mark.parametrize(("busy", "jobs", "sooner"), [(0.12, 32, 4.6), (0.25, 12, 2.1), (0.4, 8, 1.45)])
def test_a_first_sweep_shares_within_seconds_and_keeps_every_limit(busy, jobs, sooner):
    cluster = cluster_of(sims := sweep(jobs, busy)).run()
    assert sims[1].started_at < 8
    assert worst(sims) <= 1.01
    assert 20 * jobs / cluster.now > sooner
    assert [sim.status.slowdown for sim in sims] == pytest.approx([sim.slowdown for sim in sims], rel=0.03)


@settings(max_examples=6)
@given(
    st.lists(
        st.tuples(st.sampled_from([0.05, 0.2, 0.35, 0.8]), st.sampled_from([1.1, 1.3, 2]), st.integers(1, 4)),
        min_size=2,
        max_size=4,
    )
)
def test_several_sweeps_at_once_miss_no_limit_by_more_than_a_trial_may(sweeps):
    sims = [
        s
        for n, (b, limit, count) in enumerate(sweeps)
        for s in sweep(count, b, 15, limit=limit, workload=f"{n}")
    ]
    assert worst(cluster_of(sims).run().sims) <= 1.06


def test_a_group_grows_in_steps_so_that_a_cliff_costs_little():
    """Beyond three jobs a cache overflows, which the prior cannot know."""
    sims = sweep(14, 0.05)
    cluster = cluster_of(sims, in_group=lambda job, partners: 1.02 if len(partners) < 3 else 1.36).run(
        until=20
    )
    assert cluster.devices[0].most_jobs == 5
    assert len(cluster.engine.polled["V-0"].jobs) == 3
    assert worst(cluster.run().sims) <= 1


def test_a_size_that_was_timed_before_is_reached_at_once():
    cluster = cluster_of(sweep(8, profiled=True))
    cluster.predictor.add_group_run(GroupRun("test", "sweep", ("sweep",) * 5, 1.1, 60.0))
    assert len(cluster.run(until=0.05).engine.running) >= 6


def test_with_no_limit_a_group_grows_until_the_device_is_full():
    cluster = cluster_of(sweep(30, 0.2, limit=math.inf))
    why = reasons(cluster, 60)[-1]
    assert 6 <= why.jobs <= 9
    assert why.reason.startswith("the device is full")


@pytest.mark.parametrize(
    ("changes", "options", "jobs", "reason"),
    [
        ({}, {"max_jobs": 3}, 3, "max_jobs_per_device is 3"),
        ({}, {"memory_mib": 5000.0}, 3, "memory: 6,600 MiB with headroom, 5,000 MiB free"),
        ({"declared": True}, {"memory_mib": 5000.0}, 4, "memory: 5,500 MiB with headroom, 5,000 MiB free"),
        ({"host_share": 0.3}, {}, 3, "host cores: the jobs would want 120% of them"),
    ],
)
def test_each_bound_ends_a_groups_growth_and_is_named(changes, options, jobs, reason):
    cluster = cluster_of(sweep(8, 0.02, 60, **changes), **options)
    why = reasons(cluster, 25)[-1]
    assert (cluster.devices[0].most_jobs, why.jobs, why.reason) == (jobs, jobs, reason)


def test_the_looser_limit_that_is_offered_does_let_one_more_in():
    why = reasons(cluster_of(sweep(8, 0.25, 100)), 40)[-1]
    assert "limit of 1.3" in why.reason
    assert why.looser_gain > 0.03
    looser = cluster_of(sweep(8, 0.25, 100, limit=why.looser_limit)).run(until=40)
    assert len(looser.engine.running) > why.jobs


def test_one_check_serves_all_siblings():
    cluster = cluster_of(sweep(8, 0.1, 90)).run(until=80)
    checks = {event.at for event in cluster.events if event.detail.startswith("to time")}
    assert 1 <= len(checks) <= 5
    assert max(sim.status.paused_s for sim in cluster.run().sims) < 5


def test_a_sibling_of_another_speed_gets_a_profile_of_its_own():
    sims = sweep(8, 0.1, 40)
    sims[2].step_s = 0.025
    cluster = cluster_of(sims, max_jobs=4).run()
    assert cluster.predictor.profile("test", "sweep job2").step_s == pytest.approx(0.025, rel=0.02)
    assert sims[2].status.slowdown == pytest.approx(sims[2].slowdown, rel=0.03)
    assert {event.job for event in cluster.events if event.kind == "profiled"} == {0, 2}


def test_different_commands_are_profiled_beside_each_other_on_earned_slack():
    shares = [0.15, 0.8, 0.2, 0.1, 0.25, 0.15]
    sims = [Sim(f"job{n}", busy, 50, declared=False, profiled=False) for n, busy in enumerate(shares)]
    cluster = cluster_of(sims).run()
    assert worst(sims) <= 1.01
    assert 300 / cluster.now > 1.7
    assert [cluster.predictor.profile("test", sim.name).step_s for sim in sims] == pytest.approx(
        [0.05] * 6, rel=0.02
    )


def test_a_job_of_unknown_size_joins_only_a_device_that_is_nearly_empty():
    sims = [
        Sim("first", declared=False, memory_mib=20_000.0),
        Sim("stranger", declared=False, profiled=False),
    ]
    assert not cluster_of(sims).run().sims[0].status.partners


def test_two_siblings_that_agree_give_the_rest_their_length():
    cluster = cluster_of(sweep(4, 1.0, 10), max_jobs=1)
    assert [task.steps for task in cluster.run(until=15).engine.waiting] == [None, None]
    assert [task.steps for task in cluster.run(until=25).engine.waiting] == [200]


def test_jobs_that_stop_early_are_given_no_length():
    cluster = cluster_of(sweep(4, 1.0, 10, stops_early=True), max_jobs=1)
    assert [task.steps for task in cluster.run(until=25).engine.waiting] == [None]


@pytest.mark.parametrize(("length_s", "note"), [(5, "ended after 100 steps"), (20, "went on past 21")])
def test_a_learned_length_that_proves_wrong_is_dropped_with_a_note(length_s, note):
    sims = sweep(5, 1.0, 10)
    sims[2].length_s = length_s
    cluster_of(sims, max_jobs=1).run()
    assert sims[2].status.note.startswith(note)
    assert "where 200 were expected" in sims[2].status.note
    assert [sim.status.steps for sim in sims[3:]] == [None, None]


def test_a_total_gives_the_time_left_at_once_and_a_length_only_near_its_end():
    cluster = cluster_of(sweep(2, 1.0, 100, total=2000), max_jobs=1).run(until=20.2)
    job = cluster.engine.running[0]
    assert job.status().remaining_s == pytest.approx(80, rel=0.02)
    assert job.budget.remaining_s is None  # It may stop early, so it spends only what it has earned.
    assert [task.steps for task in cluster.run(until=95).engine.waiting] == [2000]
