"""Priorities, dependencies, retries, time limits, sweeps and learned lengths."""

import io
import math
import shlex
import subprocess

import pytest
from helpers import process_of, profiled, python, rows, stepper, until

import tensorshare as ts
from tensorshare.core import batch_checks as chores


def order(report):
    return rows(report).sort_values("launch_s").index.tolist()


def test_priority_goes_first_across_runs_and_added_jobs_join_a_run_that_is_going(lab):
    run = lab.run(
        [
            ts.Job("echo pid $$; sleep 600", "first"),
            ts.Job("true", "low", priority=-1),
            ts.Job("true", "plain"),
        ],
        "dedicated",
    )
    process_of(run, "first")
    run.add([ts.Job("true", "high", priority=2)])
    other = lab.run(ts.Job("true", "other", priority=1), "blind")
    with pytest.raises(ts.InputError, match="already has a job named 'low'"):
        run.add([ts.Job("true", "new"), ts.Job("true", "low")])
    assert run.cancel("first") == ["first"]
    assert order(run.wait()) == ["first", "high", "plain", "low"]
    other.wait()
    began = {path.parent.name: path.stat().st_mtime_ns for path in lab.path.glob("jobs/*/device")}
    assert sorted(began, key=began.get) == ["1", "4", "5", "3", "2"]
    assert not list(lab.path.glob("jobs/*/launch.json"))


def test_a_job_that_runs_alone_shares_with_nobody_even_blindly(lab, tmp_path):
    meet = "touch {}; until [ -e a ] && [ -e b ]; do sleep 0.05; done"
    jobs = [ts.Job("sleep 0.3", "solo", alone=True), *(ts.Job(meet.format(n), n, cwd=tmp_path) for n in "ab")]
    assert rows(lab.run(jobs, "blind").wait()).partners.tolist() == [[], ["b"], ["a"]]


def test_selection_knows_of_alone_and_of_dependencies_through_others(lab):
    profiled(lab, "w", 0.1)
    options = {"a": {}, "b": {"after": "a"}, "c": {"after": ["b"]}, "d": {"alone": True}}
    pairs = lab.select_pairs(
        [ts.Job("true", name, 2, workload="key of w", **own) for name, own in options.items()]
    )
    assert set(pairs.to_frame().reason) == {
        "b comes after a",
        "c comes after a",
        "c comes after b",
        "d runs alone",
    }


def test_a_job_waits_for_those_it_comes_after_and_fails_with_them(lab, tmp_path):
    slow, bad = ts.Job("until [ -e go ]; do sleep 0.05; done", "slow", cwd=tmp_path), ts.Job("exit 3", "bad")
    jobs = [
        ts.Job("true", "last", after=[slow, "middle"]),
        ts.Job("true", "middle", after=slow),
        slow,
        bad,
        ts.Job("true", "child", after=bad),
        ts.Job("true", "grandchild", after="child"),
        ts.Job("true", "dropped", after=slow),
    ]
    run = lab.run(jobs, "blind")
    run.cancel("dropped")
    (tmp_path / "go").touch()
    frame = rows(run.wait())
    assert frame.state.tolist() == ["done"] * 3 + ["failed"] * 3 + ["cancelled"]
    assert frame.end_s.slow <= frame.launch_s.middle < frame.end_s.middle <= frame.launch_s["last"]
    assert "comes after child, which ended as failed" in frame.error.grandchild
    run.add([ts.Job("true", "late", after="slow"), ts.Job("true", "too late", after="bad")])
    assert rows(run.wait()).state.tolist()[-2:] == ["done", "failed"]


@pytest.mark.parametrize(
    ("after", "cause"),
    [({"a": "z"}, "'z', which is not a job of this run"), ({"a": "b", "b": "a"}, "wait for each other")],
)
def test_a_dependency_that_cannot_be_met_is_refused(lab, after, cause):
    with pytest.raises(ts.InputError, match=cause):
        lab.run([ts.Job("true", name, after=after.get(name, ())) for name in "ab"])
    assert not lab.runs()


@pytest.mark.parametrize(
    "options",
    [
        {"priority": 0.5},
        {"retries": -1},
        {"time_limit_s": 0},
        {"memory_cap_mib": math.nan},
        {"alone": "no"},
        {"after": 3},
    ],
)
def test_a_bad_option_is_refused_by_name(options):
    with pytest.raises(ts.InputError, match=f"Job 'true': {next(iter(options))}"):
        ts.Job("true", **options)


def test_retries_are_counted_keep_their_env_and_hold_up_dependents(lab, tmp_path):
    def tries(name, needed, retries):
        line = f"echo $MARK >> {name}; test $(wc -l < {name}) -ge {needed}"
        return ts.Job(line, name, cwd=tmp_path, env={"MARK": "m"}, retries=retries)

    jobs = [tries("lucky", 3, 5), tries("unlucky", 9, 1), ts.Job("true", "child", after="lucky")]
    frame = rows(lab.run(jobs, "blind").wait())
    assert frame.state.to_dict() == {"lucky": "done", "unlucky": "failed", "child": "done"}
    assert frame.attempt.to_dict() == {"lucky": 3, "unlucky": 2, "child": 1}
    assert (tmp_path / "lucky").read_text() == "m\n" * 3
    until(lambda: not list(lab.path.glob("jobs/*/launch.json")))


def test_a_time_limit_or_a_cancel_ends_a_job_for_good(lab):
    run = lab.run(
        [ts.Job("sleep 60", "slow", time_limit_s=0.5, retries=3), ts.Job("sleep 60", "next", retries=3)]
    )
    until(lambda: rows(run).state["next"] == "running")
    run.cancel("next")
    frame = rows(run.wait())
    assert (frame.state.tolist(), frame.attempt.tolist()) == (["failed", "cancelled"], [1, 1])
    assert frame.error.slow.startswith("reached its time limit of 0.5 s")


def test_a_length_is_learned_from_runs_that_agree(lab):
    def learned(steps):
        run = lab.run(stepper("job", steps, declare=False, wait=0), "dedicated")
        return rows(run.wait()).steps.fillna(0).job

    assert [learned(steps) for steps in (100, 100, 101, 50, 100)] == [0, 100, 100, 100, 0]
    other = [lab.run(stepper("other", n, declare=False, wait=0), "dedicated").wait() for n in (30, 10)]
    assert rows(other[1]).steps.isna().other  # one run of another command says nothing


def test_a_learned_length_is_marked_and_needs_the_same_env(lab):
    def job(token, **options):
        code = "import tensorshare as ts; ts.step(); ts.step()"
        return python(code, workload="same", env={"TOKEN": token}, **options)

    def tell(view):
        raise ValueError([(task.steps, task.steps_learned) for task in view.waiting])

    def seen(job):
        return rows(lab.run(job, tell).wait()).error.job

    lab.run(job("first secret"), "dedicated").wait()
    assert "[(2, True)]" in seen(job("first secret"))
    assert "[(None, False)]" in seen(job("second secret"))
    assert "[(2, False)]" in seen(job("first secret", steps=2))
    assert "first secret" not in "".join(lab._store.db.connection.iterdump())


def test_a_sweep_shares_one_profile_but_for_the_parameters_that_change_it():
    grid = {"lr": [0.1, 0.01], "batch": (32, 64), "seed": 1}
    jobs = ts.sweep("python a.py --rate={lr} ${lr}", grid, profile_by="batch", name="net", steps=9)
    assert (jobs[1].name, jobs[1].steps) == ("net lr=0.1 batch=64 seed=1", 9)
    assert jobs[1].cmd == "python a.py --rate=0.1 ${lr} --batch 64 --seed 1"
    assert [job.profile_key == jobs[0].profile_key for job in jobs] == [True, False, True, False]
    assert ts.sweep("python b.py {lr}", grid, profile_by="batch")[0].profile_key != jobs[0].profile_key
    assert ts.sweep(["echo", "a {x}"], {"x": ["b c"], "y": [1]})[0].cmd == ("echo", "a b c", "--y", "1")


@pytest.mark.parametrize("template", ["printf %s {x}", "printf %s '{x}'", 'printf %s "{x}"'])
def test_a_sweeps_values_stay_text_in_the_shell(template):
    value = """a b'; echo "$(no)" `no` {x} \\"""
    [job] = ts.sweep(template, {"x": [value]})
    assert subprocess.check_output(["bash", "-c", job.cmd], text=True) == value


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("true", {"a": []}), "a is empty"),
        (("true", {"a": [1, 1]}), "Duplicate"),
        (("true | tee log", {"a": [1]}), r"Write \{a\}"),
        (("true", dict.fromkeys("abcdefghij", range(10))), "the limit is 100,000"),
    ],
)
def test_a_bad_sweep_is_refused(arguments, cause):
    with pytest.raises(ts.InputError, match=cause):
        ts.sweep(*arguments)


def test_a_list_of_commands_can_carry_chores():
    [job] = ts.read_jobs(
        io.StringIO(f"true # {shlex.join(['after=a,b c', 'fail_fast=True', 'priority=-2'])}")
    )
    assert (job.after, job.fail_fast, job.priority) == (("a", "b c"), True, -2)


def test_a_full_queue_and_a_huge_log_are_refused_at_once(lab, monkeypatch):
    monkeypatch.setattr(chores, "MOST_QUEUED", 2)
    run = lab.run([python("print('x\\n' * 2**20); import time; time.sleep(60)"), ts.Job("true")])
    with pytest.raises(ts.InputError, match="3 jobs in the queue; the limit is 2"):
        lab.run(ts.Job("true"))
    monkeypatch.setattr("tensorshare.core.files.MOST_MIB", 1)
    until(lambda: run.logs("job", 2) and (lab.path / "jobs/1/output.log").stat().st_size > 2**21)
    with pytest.raises(ts.InputError, match="fewer lines"):
        run.logs("job")
