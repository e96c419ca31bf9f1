import math
from itertools import combinations
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
import synthetic
import vl_convert
from helpers import profiled, rows, stepper
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorshare as ts
from tensorshare.datasets.tables.measurements import Measurements, Solo
from tensorshare.scheduling.engine import engine
from tensorshare.scheduling.policies import POLICIES
from tensorshare.simulation import loop

FULL = synthetic.table(families=5, jobs=2)
CLASHES = {pair for a, b in combinations(FULL.jobs[:4], 2) for pair in ((a, b), (b, a))}
TRUTH = Measurements(
    FULL.device,
    FULL.solo,
    {pair: slowdown for pair, slowdown in FULL.slowdowns.items() if pair not in CLASHES},
    dict.fromkeys(CLASHES, False),
)
PREDICTIONS = ts.fit(TRUTH.hold_out("f4", synthetic.PROBES), "completion").predict()
TRACE = ts.synthetic_trace(80, load=4, median_s=600)


def world(**slowdowns):
    """Jobs "a" and "b", at ten steps a second. `ab` is the slowdown of a beside b."""
    solo = [Solo(name, name, {"steps_per_s": 10}) for name in "ab"]
    return Measurements("made-up", solo, {tuple(pair): slowdown for pair, slowdown in slowdowns.items()})


def batch(**lengths_s):
    return pd.DataFrame(
        {"name": job, "job": job, "steps": 10 * s, "arrival_s": 0} for job, s in lengths_s.items()
    )


traces = st.lists(
    st.fixed_dictionaries(
        {
            "job": st.sampled_from(TRUTH.jobs),
            "steps": st.sampled_from([1, 2, 30, 1000, 20_000, 10**6]),
            "arrival_s": st.sampled_from([0, 0, 3, 100, 5000]),
            "max_slowdown": st.sampled_from([1, 1.1, 1.5, math.inf]),
            "workers": st.sampled_from([1, 1, 1, 2, 3]),
            "owner": st.sampled_from([None, None, "x", "y"]),
        }
    ),
    min_size=1,
    max_size=9,
).map(pd.DataFrame)


@pytest.mark.parametrize("policy", [*POLICIES, "oracle"])
@settings(max_examples=14)
@given(traces, st.integers(1, 4), st.booleans(), st.booleans(), st.booleans(), st.booleans())
def test_every_job_ends_within_memory_and_work_is_conserved(
    policy, trace, devices, informed, hidden, imperfect, suspendable
):
    trace = trace.assign(workers=trace.workers.clip(upper=devices))
    options = {"hide_lengths": hidden, "imperfect": imperfect, "suspendable": suspendable, "per_machine": 2}
    result = ts.simulate(trace, TRUTH, PREDICTIONS if informed else None, devices, policy, **options)
    frame, speeds = result.to_frame(), TRUTH.solo_frame().set_index("job").steps_per_s
    assert frame.job.str.partition(" on ")[0].tolist() == trace.job.tolist()
    assert suspendable or not frame.suspensions.any()
    assert frame.max_slowdown.tolist() == trace.max_slowdown.tolist()
    assert ((trace.arrival_s <= frame.launch_s) & (frame.launch_s < frame.start_s)).all()
    alone_s = (trace.steps - 1) / speeds[trace.job].to_numpy() / trace.workers
    close = {"rel": 0.1, "abs": 0.5} if imperfect else {"rel": 1e-5, "abs": 1e-5}
    assert frame.solo_s.tolist() == pytest.approx(alone_s.tolist(), **close)
    assert (frame.end_s - frame.start_s - frame.put_back_s).tolist() == pytest.approx(
        (frame.solo_s * frame.slowdown).tolist(), 1e-5
    )

    stays = result.stays().join(frame[["job", "partners", "workers"]], on="row")
    for _, segment in stays.groupby(["row", "launch_s"]):
        assert segment.device.nunique() == segment.workers.iloc[0]
        assert (segment.device // 2).nunique() == math.ceil(len(segment) / 2)
    held_s = 0
    for _, jobs in stays.sort_values("launch_s").groupby("device"):
        for job in jobs.itertuples():
            present = jobs[(jobs.launch_s <= job.launch_s) & (job.launch_s < jobs.end_s)]
            stepping = jobs[(jobs.start_s <= job.start_s) & (job.start_s < jobs.end_s)]
            assert CLASHES.isdisjoint(combinations(stepping.job, 2))
            if policy not in ("tensorshare", "oracle"):  # These also keep put-back jobs on a device.
                assert len(present) <= 2
                assert len(set(present.workers) - {1}) <= 1
                assert set(present.name) - {job.name} <= set(job.partners)
        free_at = jobs.end_s.cummax().shift(fill_value=0)
        held_s += (jobs.end_s - jobs.launch_s.clip(lower=free_at)).clip(lower=0).sum()
    crashed_s = 20 * devices * result.summary()["out_of_memory_events"]  # A crashed start-up is in no stay.
    assert 3600 * result.summary()["gpu_hours"] == pytest.approx(held_s, rel=1e-6, abs=crashed_s)


def test_a_worked_example():
    # a takes 1.25 x 100 s. By then b has done 125 / 2 s of its 200, and it does the rest alone.
    result = ts.simulate(batch(a=100, b=200), world(ab=1.25, ba=2), None, 1, "blind", 1.3, imperfect=False)
    frame, summary = rows(result), result.summary()
    assert frame.end_s.tolist() == pytest.approx([125, 262.5], abs=0.3)
    assert frame.slowdown.tolist() == pytest.approx([1.25, 1.3125], abs=0.002)
    assert frame.partners.tolist() == [["b"], ["a"]]
    figures = [summary[name] for name in ("violation_rate", "gpu_hours", "mean_jct_s", "p99_jct_s")]
    assert figures == pytest.approx([0.5, 262.5 / 3600, 193.75, 261.1], rel=0.002)


@given(st.floats(1, 8), st.floats(1, 8), st.sampled_from([30, 3000, 300_000]), st.integers(0, 9))
def test_a_job_that_can_wait_is_safe_however_wrong_the_prediction(ab, ba, short_s, seed):
    rosy = ts.fit(world(ab=1, ba=1), "completion")
    trace = batch(a=6 * short_s, b=short_s)
    flaws = ts.Imperfections(drift=0.005)
    frame = ts.simulate(trace, world(ab=ab, ba=ba), rosy, 1, seed=seed, imperfect=flaws).to_frame()
    assert frame.partners[0] == ["b"]
    assert frame.slowdown.max() <= 1.3


@pytest.mark.parametrize(("ab", "ba"), [(1.1, 1.1), (1.1, 1.8), (1.6, 1.2), (2.5, 2.5)])
def test_skipping_polls_gives_what_polling_as_the_supervisor_does_gives(ab, ba):
    rosy, trace = ts.fit(world(ab=1, ba=1), "completion"), batch(a=400, b=80)
    sparse, dense = (
        ts.simulate(trace, world(ab=ab, ba=ba), rosy, 1, imperfect=False, poll_s=poll_s).to_frame()
        for poll_s in (math.inf, 0.1)
    )
    assert sparse.end_s.tolist() == pytest.approx(dense.end_s.tolist(), abs=4)  # It times each trial later.


def test_the_policy_is_told_nothing_of_the_truth_until_it_has_met_it():
    seen = []

    def spy(view):
        [device], tasks = view.devices, list(view.waiting)
        if tasks:
            seen.append(([task.steps for task in tasks], *view.estimates(device, *tasks)))
        return {task.id: ts.Placement(device.address) for task in tasks}

    ts.simulate(batch(a=50, b=50), world(ab=3, ba=3), None, 1, spy, hide_lengths=True)
    [(steps, *estimates)] = seen
    assert (steps, [estimate.source for estimate in estimates]) == ([None, None], ["unknown", "unknown"])


def test_a_pair_that_does_not_fit_is_found_out_by_a_crash_unless_the_predictor_knows():
    unfit = Measurements("made-up", world().solo, {}, {("a", "b"): False, ("b", "a"): False})
    trace = pd.DataFrame({"job": list("abab"), "steps": 1000, "arrival_s": [0, 10, 300, 310]})
    for predictor, crashes in ((None, 1), (ts.fit(unfit, "completion"), 0)):
        result = ts.simulate(trace, unfit, predictor, 1, "blind")
        assert result.summary()["out_of_memory_events"] == crashes
        assert result.to_frame().partners.tolist() == [[]] * 4


def test_profiled_peaks_keep_a_pair_apart_as_they_do_in_a_lab():
    truth, memory = world(ab=1, ba=1), {"a": 500, "b": 450}
    for device_mib, partners in ((1100, ["b"]), (1000, [])):
        options = {"memory": memory, "device_memory_mib": device_mib}
        result = ts.simulate(batch(a=100, b=100), truth, ts.fit(truth, "completion"), 1, **options)
        assert result.to_frame().partners[0] == partners


@pytest.fixture(scope="module")
def comparison():
    return ts.compare(TRACE, TRUTH, PREDICTIONS, devices=3, max_slowdown=1.3)


def test_the_policies_trade_as_they_should(comparison):
    frame = comparison.to_frame().set_index("policy")
    assert frame.violations.tensorshare <= 1 < frame.violations.reactive < frame.violations.blind
    assert frame.gpu_hours_saved.tensorshare > 0.8 * frame.gpu_hours_saved.oracle > 0.1
    assert frame.gpu_hours_saved.dedicated == 0
    assert frame.shared_rate.paper > 0 == frame.shared_rate["shortest-first"]
    assert frame.mean_jct_s["shortest-first"] < frame.mean_jct_s.dedicated > frame.mean_jct_s.tensorshare
    assert "synthetic" in repr(comparison)


@pytest.mark.parametrize(("ab", "ba", "shares"), [(1.04, 2, True), (1.15, 1.15, True), (1.15, 1.2, False)])
def test_lucid_pairs_scores_that_total_two(ab, ba, shares):
    truth = world(aa=ab, ab=ab, ba=ba, bb=ba)
    frame = ts.simulate(batch(a=50, b=50), truth, ts.fit(truth, "completion"), 1, "lucid").to_frame()
    assert bool(frame.partners[0]) == shares


def test_the_paper_trusts_its_prediction_and_reactive_parts_a_pair():
    rosy, truth, trace = ts.fit(world(ab=1.2, ba=1.2), "completion"), world(ab=2, ba=2), batch(a=1000, b=200)
    paper, reactive = (rows(ts.simulate(trace, truth, rosy, 1, policy)) for policy in ("paper", "reactive"))
    assert paper.slowdown.b > 1.8 > 1.1 > reactive.slowdown.b
    assert reactive.paused_s.a > 180
    assert rows(ts.simulate(trace, truth, rosy, 1, "paper", 1.1)).partners.a == []


def test_with_nothing_measured_it_learns_to_share():
    frame = ts.compare(TRACE, TRUTH, None, 3, ["tensorshare", "oracle"], 1.5).to_frame()
    assert frame.violations[0] <= 1
    assert frame.gpu_hours_saved[0] > 0.6 * frame.gpu_hours_saved[1]


def test_a_job_that_pairs_with_nothing_is_not_passed_over_for_ever():
    truth = world(aa=1.0)
    stream = [{"job": "a", "steps": 10_000, "arrival_s": 500.0 * n} for n in range(40)]
    trace = pd.DataFrame([*stream, {"job": "b", "steps": 100, "arrival_s": 10}])
    assert ts.simulate(trace, truth, ts.fit(truth, "completion"), 1).to_frame().start_s.iloc[-1] < 4000


def test_a_wrong_profile_does_not_break_the_limits_of_short_jobs_with_slow_steps():
    truth = Measurements("made-up", [Solo("a", "a", {"steps_per_s": 3})], {("a", "a"): 1.4})
    trace = pd.DataFrame({"job": "a", "steps": [60_000, *[600] * 20], "arrival_s": 0})
    flaws = ts.Imperfections(profile_error=0.08, drift=0.005, step_noise=0.01)
    results = ts.compare(trace, truth, None, 1, "oracle", 1.3, range(6), imperfect=flaws).to_frame()
    assert results.shared_rate.min() > 0.9
    assert results.violations.max() <= 1


@pytest.mark.parametrize(("apart_s", "learned"), [(0, True), (5000, False)])
def test_two_lengths_that_agree_are_trusted_only_of_jobs_that_were_submitted_together(apart_s, learned):
    lengths = []

    def in_turn(view):
        lengths.extend(task.steps for task in view.waiting if task.id == 2)
        return newest_first(view._replace(waiting=list(view.waiting)[:1]))

    trace = pd.DataFrame({"job": "a", "steps": 1000, "arrival_s": [0, apart_s, 10_000]})
    ts.simulate(trace, world(), None, 1, in_turn, hide_lengths=True)
    assert lengths == [1000 if learned else None]


def test_seeds_differ_and_multi_worker_jobs_need_their_devices():
    trace = TRACE.head(10).assign(workers=[1] * 9 + [4])
    first, second = ts.compare(trace, TRUTH, policy="dedicated", seed=[0, 1]).results
    assert first.summary()["gpu_hours"] == pytest.approx((trace.duration_s @ trace.workers) / 3600, rel=0.03)
    with pytest.raises(ts.InputError, match="a job of 4 workers, so devices=3 is too few"):
        ts.simulate(trace, TRUTH, devices=3)
    assert first.to_frame().job.tolist() != second.to_frame().job.tolist()
    assert first.to_frame().solo_s.tolist() == pytest.approx(trace.duration_s.tolist(), rel=0.03)
    assert ts.simulate(TRACE.head(0), TRUTH).summary()["jobs"] == 0


def test_devices_needed_is_the_fewest_that_keep_the_wait():
    scene = (TRACE.head(25), TRUTH, PREDICTIONS)
    needed = ts.devices_needed(*scene, p95_wait_s=600).to_frame().set_index("policy")
    assert needed.devices.tensorshare < needed.devices.dedicated
    for policy, count in needed.devices.items():
        waits = ts.compare(*scene, [count - 1, count], policy).to_frame().p95_wait_s
        assert waits[0] > 600 >= waits[1]
    with pytest.raises(ts.InputError, match="Raise p95_wait_s"):
        ts.devices_needed(TRACE.head(5), TRUTH, p95_wait_s=1)


def test_a_sweep_on_two_cores_gives_what_one_does():
    sweep = (TRACE.head(10), TRUTH, None, [1, 2], ["dedicated", "blind"])
    assert ts.compare(*sweep, processes=2).to_frame().equals(ts.compare(*sweep).to_frame())


def newest_first(view):
    idle = [device for device in view.devices if not device.jobs]
    queue = sorted(view.waiting, key=lambda task: -task.id)
    return {task.id: ts.Placement(device.address) for device, task in zip(idle, queue, strict=False)}


def test_one_policy_of_a_users_plugs_in_to_the_simulator_and_to_a_lab(lab):
    frame = rows(ts.simulate(batch(a=10, b=10), world(), None, 1, newest_first))
    assert frame.end_s.b < frame.start_s.a
    report = lab.run([stepper(name, 20) for name in "ab"], policy=newest_first).wait()
    assert rows(report).wait_s.a > rows(report).wait_s.b + 0.4
    assert '2 done under "newest_first"' in repr(report)


def test_a_simulation_shows_where_a_policy_has_failed():
    with pytest.raises(ts.PolicyError, match="raised ZeroDivisionError") as caught:
        ts.simulate(ts.synthetic_trace(2), TRUTH, policy=lambda view: 1 / 0)
    assert caught.value.__cause__.__traceback__.tb_next.tb_frame.f_code.co_filename == __file__


def test_a_policy_that_fails_fails_its_own_jobs_alone(lab):
    broken, sound = lab.run(stepper("a", 5), lambda view: 1 / 0), lab.run(stepper("b", 5))
    assert "raised ZeroDivisionError" in rows(broken.wait()).error.a
    assert rows(sound.wait()).state.b == "done"
    with pytest.raises(ts.InputError, match="cannot be sent"):
        lab.run(stepper("c", 5), lambda view: lab)


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (lambda view: {}, "leaves 2 jobs waiting or paused for ever"),
        (lambda view: {0: ts.Placement("sim:0", paused=True)}, "for ever"),
        (lambda view: None, "must return"),
        (lambda view: {0: ts.Placement("cuda:0")}, "no such device"),
        (lambda view: {task.id: ts.Placement("sim:0") for task in view.waiting}, "does not fit"),
    ],
)
def test_a_policy_that_cannot_work_says_why(policy, message, monkeypatch):
    monkeypatch.setattr(loop, "PATIENCE_S", 1e4)
    with pytest.raises(ts.PolicyError, match=message):
        ts.simulate(batch(a=10, b=10), world(), None, 1, policy)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"devices": 0}, "devices must be"),
        ({"devices": 10**6}, "the limit is"),
        ({"policy": "best"}, "Unknown policy 'best'.*oracle"),
        ({"max_slowdown": 0.5}, "max_slowdown"),
        ({"predictor": TRUTH}, "predictor must be"),
        ({"truth": None}, "Expected a table"),
        ({"trace": batch(c=1)}, "job 1: unknown job 'c'"),
        ({"imperfect": 0.1}, "imperfect must be"),
    ],
)
def test_bad_arguments_name_the_cause(options, message):
    with pytest.raises(ts.InputError, match=message):
        ts.simulate(**{"trace": TRACE, "truth": TRUTH} | options)


def test_a_lab_forecasts_its_batch_and_runs_nothing(lab):
    for name in "ab":
        profiled(lab, name, 0.1, 0.1)
    jobs = [ts.Job("true", name, steps=1000, workload=f"key of {name}") for name in "ab"]
    makespan_s = lab.forecast(jobs).to_frame().set_index("policy").makespan_s
    assert makespan_s.dedicated == pytest.approx(202, rel=0.02)
    assert 101 < makespan_s.tensorshare < 112
    assert lab.runs() == []
    with pytest.raises(ts.InputError, match="Give it its steps"):
        lab.forecast(ts.Job("true", workload="key of a"))
    with pytest.raises(ts.InputError, match=r"lab\.profile"):
        lab.forecast(ts.Job("true", steps=5))


def test_the_charts_draw_and_say_that_they_are_simulated(comparison):
    empty = ts.compare(TRACE.head(0), TRUTH, policy="blind")
    for chart, pick in [
        (ts.widgets.timeline, lambda c: c.results[0]),
        (ts.widgets.slowdown_distribution, lambda c: c),
        (ts.widgets.tradeoff, lambda c: c),
    ]:
        assert "Simulated from" in vl_convert.vegalite_to_svg(chart(pick(comparison)).to_dict())
        assert "No jobs" in vl_convert.vegalite_to_svg(chart(pick(empty)).to_dict())


def test_long_jobs_that_are_never_alone_to_be_profiled_take_few_polls(monkeypatch):
    monkeypatch.setattr(engine, "quiet_s", counted := Mock(wraps=engine.quiet_s))
    trace = pd.DataFrame({"job": ["f3 job0", "f1 job1"], "steps": 10**5, "arrival_s": 0})
    assert ts.simulate(trace, TRUTH, None, 1, "blind").summary()["shared_rate"] == 1
    assert 0 < counted.call_count < 1000


def test_numpy_numbers_give_what_pythons_do():
    trace, table = ts.synthetic_trace(12), ts.datasets.bundled("cpu")
    plain, of_numpy = (
        ts.compare(
            trace, table, None, 1, "tensorshare", kind(1.3), imperfect=ts.Imperfections(startup_s=kind(3))
        )
        for kind in (float, np.float64)
    )
    assert of_numpy.to_frame().equals(plain.to_frame())
