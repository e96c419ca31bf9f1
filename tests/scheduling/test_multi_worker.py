"""The rules for jobs of several workers, and the pipeline's schedule. No process runs."""

import pandas as pd
import pytest
from helpers import profile
from hypothesis import given
from hypothesis import strategies as st

import tensorshare as ts
from tensorshare.core.device import JobSample, RankSample
from tensorshare.core.memory import Memory
from tensorshare.core.queue import Queue, Task
from tensorshare.core.records import DeviceInfo, Estimate
from tensorshare.core.scheduling import ClusterView, DeviceView
from tensorshare.prediction.predictor import SlowdownPredictor
from tensorshare.scheduling.engine.multi_worker import Ranks
from tensorshare.scheduling.policies.placing import cheapest_devices
from tensorshare.scheduling.selection import Candidate, judge

SLOWDOWNS = {("big", "big"): 1.2, ("big", "small"): 1.1, ("small", "big"): 1.2, ("small", "small"): 1.9}
TRUTH = ts.read_measurements(
    pd.DataFrame({"job": ["big", "small"], "steps_per_s": 10.0, "family": "f", "device": "d"}),
    pd.DataFrame(
        [(*pair, s) for pair, s in SLOWDOWNS.items()], columns=["job", "partner", "slowdown"]
    ).assign(device="d", fits=True),
)


def simulated(jobs, devices, policy="oracle", limit=1.6):
    trace = pd.DataFrame(jobs, columns=["name", "job", "workers", "arrival_s", "duration_s"])
    result = ts.simulate(trace, TRUTH, None, devices, policy, limit, imperfect=False)
    return result, result.to_frame().set_index("name")


@pytest.mark.parametrize("policy", ["oracle", "blind"])
def test_jobs_of_equal_size_share_all_of_their_devices(policy):
    result, jobs = simulated([(name, "big", 2, 0, 1000) for name in "ab"], 2, policy)
    assert jobs.slowdown.tolist() == pytest.approx([1.2, 1.2], abs=0.03)
    assert result.summary()["gpu_hours"] == pytest.approx(2 * 1200 / 3600, rel=0.03)
    assert "assumed" in " ".join(result.notes)


def test_small_jobs_join_a_large_one_and_its_slowest_rank_sets_the_pace():
    batch = [("large", "big", 2, 0, 1000), ("x", "small", 1, 1, 900), ("y", "small", 1, 1, 900)]
    _, jobs = simulated(batch, 2)
    assert jobs.partners.tolist() == [["x", "y"], ["large"], ["large"]]
    assert jobs.slowdown.tolist() == pytest.approx([1.1, 1.2, 1.2], abs=0.03)
    assert simulated(batch, 2, "blind")[1].partners["large"] == []


def test_a_stream_of_small_jobs_does_not_starve_a_large_one():
    stream = [(f"s{n}", "big", 1, 50 * n, 300) for n in range(40)]
    for policy in ("oracle", "blind"):
        assert simulated([*stream, ("large", "big", 2, 120, 100)], 2, policy)[1].start_s["large"] < 900


@pytest.mark.parametrize(
    ("workers", "allowed"), [((2, 2), True), ((2, 1), True), ((16, 1), False), ((4, 2), False)]
)
def test_a_small_job_must_pay_for_every_rank_that_it_slows(workers, allowed):
    a, b = (Candidate.fresh(str(n), "w", profile("w"), 2, 1000, n) for n in workers)
    assert judge(a, b, *[Estimate(1.1, 1.15, "measured", "")] * 2, Memory(16000)).allowed == allowed


def test_a_room_is_of_one_kind_and_on_as_few_machines_as_can_be():
    cards = {"a1": "A", "a2": "A", "b1": "A", "b2": "A", "c1": "C", "c2": "C", "c3": "C"}
    infos = [DeviceInfo(name, name, kind, machine=name[0]) for name, kind in cards.items()]
    views = {info.address: DeviceView(info, None, (), 0.0, ()) for info in infos}

    def room(workers, idle, spawns=False):
        task = Task(0, "", "", 2, None, tuple(cards), "", workers=workers, spawns=spawns)
        found = cheapest_devices(
            ClusterView(0, views, (), Queue(), [], SlowdownPredictor(), {}), task, dict.fromkeys(idle, 0.0)
        )
        return found and " ".join(found)

    assert room(2, ["a1", "b1", "b2"]) == "b1 b2"
    assert room(2, ["a1", "b1", "c1"]) is None
    assert room(3, ["a1", "a2", "b1", "c1"]) == "a1 a2 b1"
    assert room(4, cards, spawns=True) is None


def test_ranks_sleep_only_at_the_step_that_the_furthest_is_in():
    def hold_from(now, *ranks):
        samples = [RankSample(at, 2, steps, 1.0, asleep, None) for at, (steps, asleep) in enumerate(ranks)]
        return lockstep.hold_from(JobSample(ranks=samples), now)

    lockstep = Ranks()
    assert hold_from(0, (7, True), (7, False)) == 8
    assert hold_from(0, (8, True), (8, True)) == hold_from(99, (8, True), (8, True)) == 8
    assert hold_from(100, (9, True), (8, False)) == 9
    assert hold_from(102, (9, True), (8, False)) == 10  # the second may be waiting for the first


def test_the_pipelines_worked_example():
    assert [ts.pipeline_schedule(4, 8, v, 1, 2).iteration for v in (1, 2, 4)] == [33, 28.5, 26.25]
    with pytest.raises(ts.InputError, match="must divide by stages"):
        ts.pipeline_schedule(4, 6, 2)


@given(st.integers(1, 6), st.integers(1, 4), st.integers(1, 4), st.integers(1, 3))
def test_a_played_schedule_has_the_formulas_bubble(p, groups, v, backward):
    schedule, m = ts.pipeline_schedule(p, p * groups, v, 1, backward), p * groups
    assert schedule.idle_share == pytest.approx((p - 1) / (v * m + p - 1))
    passes = schedule.to_frame()
    assert len(passes.drop_duplicates(["stage", "chunk", "microbatch", "direction"])) == 2 * p * m * v
    assert not (passes.start < passes.groupby("stage").end.shift()).any()
