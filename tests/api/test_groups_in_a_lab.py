"""Groups as a user meets them: the size limit, the forecast, the report, and real undeclared jobs."""

import json
import sys

import pytest
from helpers import STEPPER, logged, profiled, python, rows, stepper, until

import tensorshare as ts
from tensorshare.api.results.groups import most_at_once, sentences
from tensorshare.cli import main
from tensorshare.core.records import Refusal


def light_sweep(count, steps):
    return ts.sweep([sys.executable, STEPPER, "--steps", steps, "--mib", "{seed}"], {"seed": range(count)})


@pytest.mark.quiet
def test_a_sweep_with_nothing_declared_fills_a_device_and_says_what_stops_it(tmp_path, capsys):
    run = ts.Lab(tmp_path, ["cpu:0"], max_jobs_per_device=4).run(light_sweep(8, 400))
    try:
        until(lambda: "4 jobs now. The next job waits: max_jobs_per_device is 4." in repr(run), 60)
        main(["status", "--lab", str(tmp_path), "--json"])
        assert json.loads(capsys.readouterr().out)["runs"][0]["groups"][0].startswith("cpu:0: 4 jobs now")
        left_s, now_s = until(lambda: run.status().left_s), run.to_frame().end_s.max()
        report = run.wait()
    finally:
        run.cancel()
    assert now_s + left_s == pytest.approx(rows(report).end_s.max(), rel=0.25)
    assert report.groups().most_jobs.tolist() == [4]
    assert report.group_notes[0].startswith("cpu:0: up to 4 jobs at once. At 4 jobs, the next one waited")
    times = [logged(run, name) for name in rows(report).index]
    assert max(each["ended"] - each["began"] for each in times) < 1.3 * 400 * 0.021


def test_a_stranger_that_finds_no_memory_for_its_first_step_runs_again_alone(lab, tmp_path):
    first = stepper("first", declare=False, max_slowdown=3, until=tmp_path / "go")
    code = "import os, sys; os.path.exists('go') or sys.exit('RuntimeError: CUDA out of memory')"
    run = lab.run([first, python(code, "stranger", cwd=tmp_path, max_slowdown=3)])
    until(lambda: rows(run).attempt.stranger == 2, 60)
    assert rows(run).state.stranger == "queued"
    (tmp_path / "go").touch()
    assert rows(run.wait()).state.tolist() == ["done", "done"]


def test_a_forecast_shows_groups_on_any_number_of_devices(tmp_path):
    def forecast(cap, **options):
        lab = ts.Lab(tmp_path, ["cpu:0"], max_jobs_per_device=cap)
        key = profiled(lab, "light", busy=0.1, peak_memory_mib=10.0).workload
        jobs = [ts.Job("true", f"job{n}", steps=3000, workload=key) for n in range(24)]
        return lab.forecast(jobs, "tensorshare", **options).to_frame().iloc[0]

    free, pairs, more = forecast(None), forecast(2), forecast(2, devices=4)
    assert (free.largest_group >= 6, pairs.largest_group, more.devices) == (True, 2, 4)
    assert free.makespan_s < pairs.makespan_s / 2.2
    assert more.makespan_s == pytest.approx(pairs.makespan_s / 4, rel=0.15)


@pytest.mark.parametrize("cap", [0, 2.5, "4", True, 49])
def test_a_size_limit_that_cannot_be_used_is_refused_by_name(tmp_path, cap):
    with pytest.raises(ts.InputError, match="max_jobs_per_device"):
        ts.Lab(tmp_path, max_jobs_per_device=cap)
    with pytest.raises(ts.InputError, match="max_jobs_per_device"):
        ts.simulate(ts.synthetic_trace(2), ts.datasets.bundled(), max_jobs_per_device=cap)


def test_a_policy_of_ones_own_gets_pairs_unless_a_size_is_given():
    def fill(view):
        [device], plan = view.devices, {}
        group = [job.task for job in device.jobs]
        for job in view.waiting:
            if view.fit(device, *group, job):
                plan[job.id], group = ts.Placement(device.address), [*group, job]
        return plan

    def largest(policy, **options):
        trace, truth = ts.synthetic_trace(12, load=50), ts.datasets.bundled()
        return ts.simulate(trace, truth, None, 1, policy, **options).summary()["largest_group"]

    assert [largest(fill), largest(fill, max_jobs_per_device=3), largest("blind", max_jobs_per_device=3)] == [
        2,
        3,
        3,
    ]


def test_parameters_whose_names_say_that_they_change_the_work_get_profiles_of_their_own():
    grid = {"lr": [1, 2], "train.batch_size": [8, 16], "alpha": [1, 2]}
    assert len({job.profile_key for job in ts.sweep("train", grid)}) == 2
    assert len({job.profile_key for job in ts.sweep("train", grid, profile_by=())}) == 1


def test_devices_that_are_alike_share_a_sentence_that_says_what_a_looser_limit_saves():
    why = {f"cuda:{n}": [Refusal(3, "it is too slow", "limit", False, 1.45, 0.25)] for n in range(5)}
    assert sentences(dict.fromkeys(why, (3, 4)) | {"cuda:9": (1, 1)}, why, waiting=True) == [
        "cuda:0, cuda:1, cuda:2 and 2 more: 3 jobs now, and up to 4 so far. The next job waits: "
        "it is too slow. max_slowdown=1.45 would let it in, and is predicted to save 20% of the time."
    ]


def test_jobs_that_follow_each_other_are_not_counted_as_a_group():
    assert [most_at_once(spans) for spans in ([], [(0, 5.01), (5, 9)], [(0, 9), (1, 3), (2, 4)])] == [0, 1, 3]
