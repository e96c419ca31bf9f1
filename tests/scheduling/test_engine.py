"""The engine and the policies on a virtual device, judged by that device's own record."""

import math

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from virtual import Cluster, Sim, like_the_prior

from tensorshare.core.device import Exit
from tensorshare.core.errors import TensorShareError
from tensorshare.core.records import CoRun
from tensorshare.core.scheduling import Placement
from tensorshare.scheduling.policies import POLICIES

specs = st.lists(
    st.fixed_dictionaries(
        {
            "busy": st.sampled_from([0.05, 0.2, 0.35, 0.5, 1.0]),
            "length_s": st.sampled_from([8.0, 14.0, 30.0]),
            "limit": st.sampled_from([1.0, 1.1, 1.3, 1.5, 3.0, math.inf]),
            "step_s": st.sampled_from([0.02, 0.1, 0.25]),
            "startup_s": st.sampled_from([0.2, 4.0]),
            "memory_mib": st.sampled_from([1000.0, 1000.0, 9000.0]),
            "declared": st.booleans(),
        }
    ),
    min_size=2,
    max_size=5,
)


def make(batch):
    return [Sim(f"job{index}", **spec) for index, spec in enumerate(batch)]


def constant(**slowdowns):
    return lambda job, partner: slowdowns[job.name]


@pytest.mark.parametrize("policy", POLICIES)
@settings(max_examples=6)
@given(specs, st.integers(1, 2))
def test_every_policy_ends_every_job_within_memory_and_reports_the_truth(policy, batch, devices):
    cluster = Cluster(make(batch), policy, devices).run()
    for sim in cluster.sims:
        assert (sim.status.state, sim.status.steps_done) == ("done", sim.steps)
        assert sim.status.slowdown == pytest.approx(sim.slowdown, rel=0.02)
        assert sim.status.wait_s >= sim.started_at
    assert all(device.most_memory_mib <= device.memory_mib for device in cluster.devices)


@settings(max_examples=30)
@given(specs, st.sampled_from([0.5, 1.0, 1.5]))
def test_no_limit_is_broken_while_the_truth_is_within_the_bound(batch, severity):
    def truth(job, partner):
        return 1 + severity * (like_the_prior(job, partner) - 1)

    for sim in Cluster(make(batch), truth=truth).run().sims:
        # A job that ends within its allowance has had no time to make up for a trial.
        assert sim.slowdown <= sim.limit * (1.005 if sim.length_s > 10 else 1.04)


@pytest.mark.parametrize(
    ("slow_long", "slow_short"),
    [(1.29, 1.29), (1.0, 1.5), (1.5, 1.0), (1.4, 1.9), (6.0, 1.1), (1.1, 6.0), (6.0, 6.0)],
)
def test_a_job_that_can_wait_its_partner_out_is_safe_however_wrong_the_prediction(slow_long, slow_short):
    sims = [Sim("long", length_s=100), Sim("short", length_s=20)]
    Cluster(sims, truth=constant(long=slow_long, short=slow_short)).run()
    assert sims[0].status.partners == ("short",)
    assert max(sim.slowdown for sim in sims) <= 1.3


# None of these is the prior's formula, which is a product of the two busy shares.
STRANGE_TRUTHS = {
    "a cache that two large jobs overflow": lambda job, partner: (
        1.02 if min(job.busy, partner.busy) < 0.2 else 2.4
    ),
    "a disk that idle jobs wait for": lambda job, partner: 1 + (1 - job.busy) * (1 - partner.busy),
    "long kernels that starve short ones": lambda job, partner: min(5, 1 + partner.step_s / job.step_s / 4),
}


def until(sim, moment):
    ends = [end for end in sim.ends if end <= moment]
    return (ends[-1] - ends[0]) / ((len(ends) - 1) * sim.step_s) if len(ends) > 1 else 1.0


BRIEF = {"busy": 0.05, "length_s": 8.0, "limit": 1.1, "startup_s": 0.2, "declared": False}


@pytest.mark.parametrize("truth", STRANGE_TRUTHS)
@settings(max_examples=10)
@given(specs)
@example([BRIEF | {"step_s": 0.02}, BRIEF | {"step_s": 0.1}])
def test_whatever_the_truth_the_first_job_misses_its_limit_only_to_share_a_miss(truth, batch):
    sims = Cluster(make(batch), truth=STRANGE_TRUTHS[truth]).run().sims
    first = min(sims, key=lambda sim: sim.ends[0])
    partners = [sim for sim in sims if sim.name in first.status.partners]
    # A partner that outlasts the first job recovers afterwards, so its slowdown until then counts too.
    worst_partner = max((max(s.slowdown, until(s, first.ends[-1])) / s.limit for s in partners), default=0)
    assert first.slowdown / first.limit <= max(1.02, 1.05 * worst_partner)
    for sim in sims:
        assert sim.status.slowdown == pytest.approx(sim.slowdown, rel=0.03)


@pytest.mark.parametrize("profile_error", [0.88, 1.1, 1.15, 1.3])
def test_a_short_jobs_report_agrees_with_its_own_clock_though_its_profile_is_stale(profile_error):
    sims = [Sim("stale", 0.7, 30, 1.5, 0.1, profile_error=profile_error), Sim("filler", 0.2, 30, 1.5)]
    stale = Cluster(sims, truth=lambda job, partner: 1.12).run().sims[0]
    assert stale.slowdown > 1.12
    assert stale.status.slowdown == pytest.approx(stale.slowdown, rel=0.03)


def test_sharing_ends_a_batch_sooner_and_blind_sharing_breaks_limits():
    def outcome(policy):
        sims = [Sim(f"job{i}", busy, 20) for i, busy in enumerate([1, 1, 0.5, 0.5, 0.2, 0.2])]
        return Cluster(sims, policy).run().now, sum(sim.slowdown > 1.3 for sim in sims)

    dedicated, ours, blind = map(outcome, ["dedicated", "tensorshare", "blind"])
    assert (dedicated[1], ours[1]) == (0, 0)
    assert blind[1] >= 2
    assert dedicated[0] / ours[0] > 1.25


@pytest.mark.parametrize("declared", [True, False])
def test_the_guard_holds_a_limit_that_free_running_would_break(declared):
    sims = [Sim("tight", declared=declared), Sim("loose", limit=3, length_s=100, declared=declared)]
    Cluster(sims, truth=constant(tight=1.7, loose=1.1)).run()
    assert 1.2 < sims[0].slowdown <= 1.3
    assert sims[1].status.paused_s > 10


def test_a_stale_profile_is_corrected_by_timing_the_job_alone():
    # By the profile's step time, 1.5x would pass for 1.07x.
    sims = [Sim("tight", length_s=120, profile_error=1.4), Sim("loose", limit=4, length_s=200)]
    Cluster(sims, truth=constant(tight=1.5, loose=1.1)).run()
    assert sims[0].slowdown <= 1.3
    assert sims[0].status.slowdown == pytest.approx(sims[0].slowdown, rel=0.03)


@pytest.mark.parametrize("profile_error", [0.6, 0.75, 0.82, 0.9])
def test_a_pair_that_only_looks_bad_is_cleared_by_timing_the_job_alone(profile_error):
    sims = [Sim("stale", length_s=30, profile_error=profile_error), Sim("partner", length_s=30)]
    cluster = Cluster(sims, truth=constant(stale=1.1, partner=1.1)).run()
    assert max(sim.slowdown for sim in sims) <= 1.3
    assert cluster.predictor.predict("test", [("stale", "partner")])[0].slowdown == pytest.approx(
        1.1, rel=0.08
    )


@pytest.mark.parametrize("slowdown", [1.2, 1.24, 1.27])
def test_a_pair_near_its_limit_is_not_tried_over_and_over(slowdown):
    sims = [Sim(name, busy=0.1, length_s=12) for name in "ab"]
    cluster = Cluster(sims, truth=constant(a=slowdown, b=slowdown)).run()
    assert len(cluster.said("put back")) <= 1
    assert max(sim.slowdown for sim in sims) <= 1.3
    assert [sim.status.slowdown for sim in sims] == pytest.approx([sim.slowdown for sim in sims], rel=0.01)


def test_a_check_that_has_begun_is_finished():
    sims = [Sim("a", 0.1, 400, step_s=0.1), Sim("b", 0.1, 80, step_s=0.1)]
    cluster = Cluster(sims, truth=constant(a=1.1, b=1.1)).run()
    assert 4 <= len(cluster.said("paused")) <= 8


def test_a_slow_start_up_is_put_back_and_counted_as_waiting():
    sims = [Sim("first", busy=0.6, length_s=30, limit=1.2), Sim("late", busy=0.05, startup_s=25, length_s=30)]
    cluster = Cluster(sims).run()
    assert ("late", "first has no slack left for the start-up of late") in cluster.said("put back")
    assert sims[0].slowdown <= 1.2
    assert sims[1].status.wait_s > sims[1].started_at + 3


def test_jobs_do_not_share_while_a_device_is_free():
    sims = [Sim(name) for name in "abc"]
    Cluster(sims, devices=2).run()
    assert [sim.started_at for sim in sims] == [0, 0, 0]
    assert sorted(len(sim.status.partners) for sim in sims) == [0, 1, 1]
    sims = [Sim(name) for name in "ab"]
    Cluster(sims, devices=2).run()
    assert [sim.status.partners for sim in sims] == [(), ()]


def test_a_freed_slot_is_refilled_in_the_same_step():
    sims = [Sim("long", length_s=100), Sim("a", length_s=20), Sim("b", length_s=20)]
    events = [
        (e.at, e.kind)
        for e in Cluster(sims, max_jobs=2).run().events
        if e.job and e.kind in ("started", "ended")
    ]
    assert [kind for _, kind in events] == ["started", "ended", "started", "ended"]
    assert events[1][0] == events[2][0]


def test_a_job_with_no_profile_starts_alone_and_is_profiled_in_place():
    sims = [Sim("new", profiled=False), Sim("known")]
    cluster = Cluster(sims).run()
    [profiled] = [event for event in cluster.events if event.kind == "profiled"]
    assert (profiled.record.step_s, profiled.record.busy_share) == pytest.approx((0.05, 0.2))
    assert profiled.at <= sims[1].started_at < 10


def test_a_co_run_is_measured_in_both_directions_and_overrides_the_prediction():
    cluster = Cluster([Sim("a", limit=2), Sim("b", limit=2)], truth=constant(a=1.5, b=1.1)).run()
    a_by_b, b_by_a = cluster.predictor.predict("test", [("a", "b"), ("b", "a")])
    assert (a_by_b.source, b_by_a.source) == ("measured", "measured")
    assert (a_by_b.slowdown, b_by_a.slowdown) == pytest.approx((1.5, 1.1), rel=0.02)
    assert {round(e.record.predicted, 3) for e in cluster.events if isinstance(e.record, CoRun)} == {1.052}


def test_a_slowdown_that_cannot_be_known_is_missing():
    sims = [Sim("short", profiled=False, length_s=10), Sim("long", profiled=False, startup_s=0.1)]
    Cluster(sims, "blind", truth=constant(short=2, long=2)).run()
    assert sims[0].status.slowdown is None
    assert sims[1].status.slowdown == pytest.approx(sims[1].slowdown, rel=0.02)  # timed alone afterwards


def test_a_dedicated_job_gets_no_partner_from_another_run():
    sims = [Sim("a", policy="dedicated"), Sim("b", policy="blind"), Sim("c", policy="tensorshare")]
    Cluster(sims).run()
    assert [sim.status.partners for sim in sims] == [(), (), ()]
    assert sims[0].started_at < sims[1].started_at < sims[2].started_at


def test_an_account_survives_being_stored_and_restored():
    cluster = Cluster([Sim("a"), Sim("b")], truth=constant(a=1.2, b=1.1)).run(until=30)
    for sim in cluster.restart().run().sims:
        assert sim.status.slowdown == pytest.approx(sim.slowdown, rel=0.02)


def test_a_plan_that_overfills_a_device_is_refused_before_anything_starts():
    class Greedy:
        def decide(self, view):
            return {task.id: Placement(task.devices[0]) for task in view.waiting}

    cluster = Cluster([Sim(name) for name in "abc"], max_jobs=2)
    cluster.engine._policy = Greedy()
    with pytest.raises(TensorShareError, match="cannot go"):
        cluster.run()
    assert not cluster.devices[0].jobs


@pytest.mark.parametrize(("fail_fast", "kinds"), [({0}, ["ended"]), (set(), ["ended", "started"])])
def test_no_job_starts_before_the_driver_has_seen_a_failure_that_may_cancel_it(fail_fast, kinds):
    cluster = Cluster([Sim("fails"), Sim("next")], "dedicated").run(until=2)
    cluster.engine.fail_fast |= fail_fast
    cluster.sims[0].exit = Exit(cluster.now, 1)
    assert [event.kind for event in cluster.engine.step(cluster.now)] == kinds
