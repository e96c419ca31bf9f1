"""`lab.optimize` does as `study.optimize` does, with a job for each trial."""

import math
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import optuna
import pytest
from helpers import until

import tensorshare as ts

OLD_OPTUNAS_PYTHON = Path(sys.prefix, "sweeper", "bin", "python")  # scripts/install-sweeper makes this.


def states(study):
    return [trial.state.name for trial in study.trials]


def summary(study):
    return [(t.state, t.params, t.values, t.intermediate_values, t.user_attrs) for t in study.trials]


def test_one_at_a_time_it_gives_the_very_trials_that_optuna_does(lab, tmp_path):
    def objective(trial):
        x, layers = trial.suggest_float("x", -9, 9), trial.suggest_int("layers", 1, 3)
        trial.set_user_attr("seen", [trial.params["x"], trial.suggest_categorical("kind", ["a", None])])
        if trial.number == 1:
            raise ZeroDivisionError
        for step in range(3):
            trial.report(x * x + layers / (1 + step), step)
            if trial.should_prune():
                raise optuna.TrialPruned
        return math.nan if trial.number == 2 else x * x

    def new_study(storage):
        sampler = optuna.samplers.TPESampler(n_startup_trials=2, seed=3)
        pruner = optuna.pruners.MedianPruner(n_startup_trials=2)
        study = optuna.create_study(storage=storage, sampler=sampler, pruner=pruner)
        study.enqueue_trial({"x": 5.0, "layers": 2})
        return study

    (plain := new_study(None)).optimize(objective, 7, catch=(ZeroDivisionError,))
    ours, called = new_study(f"sqlite:///{tmp_path}/study.db"), []
    callbacks = [lambda _, trial: called.append(trial.number)]
    run = lab.optimize(ours, objective, 7, catch=ZeroDivisionError, callbacks=callbacks, alone=True)
    assert summary(ours) == summary(plain)
    assert (set(states(ours)), called) == ({"COMPLETE", "FAIL", "PRUNED"}, list(range(7)))
    results = run.results()
    assert results.state.tolist() == ["done", "failed", *5 * ["done"]]
    assert results[["trial", "x"]].values.tolist() == [[t.number, t.params["x"]] for t in ours.trials]
    assert results.pruned.eq(True).tolist() == [state == "PRUNED" for state in states(ours)]
    assert run.best("result", "min").x == ours.best_params["x"]
    assert run.metrics("objective-0").value.tolist() == list(ours.trials[0].intermediate_values.values())


def test_light_trials_share_a_device_and_waiting_jobs_have_no_trial(lab):
    def objective(trial):
        trial.suggest_float("x", 0, 1)
        deadline = time.monotonic() + 100
        while not trial.study.user_attrs and time.monotonic() < deadline:
            time.sleep(0.05)
            ts.step()
        return 0

    def watch(done, total, doing):
        trials, jobs = states(study), lab.runs()[-1].results().state
        assert len(trials) <= (jobs != "queued").sum()
        if trials.count("RUNNING") >= 3:
            study.set_user_attr("three at once", True)
            stop[:] = [lambda study, _: study.stop()]

    study, stop = optuna.create_study(), []
    callbacks = [lambda *args: stop[0](*args)]
    run = lab.optimize(study, objective, callbacks=callbacks, max_slowdown=math.inf, progress=watch)
    assert set(states(study)) == {"COMPLETE"}
    assert run.finished
    assert set(run.results().state) == {"done", "cancelled"}


def test_several_objectives_a_global_study_and_a_forked_process(lab):
    study = optuna.create_study(directions=["minimize", "maximize"])

    def objective(trial):
        import numpy

        assert isinstance(trial, optuna.Trial)
        if (child := os.fork()) == 0:
            trial.set_user_attr("child", trial.number)
            os._exit(0)
        os.waitpid(child, 0)
        with pytest.raises(NotImplementedError, match="multi-objective"):
            trial.report(1, 1)
        if len(study.trials) == 2:
            study.stop()
        return trial.suggest_int("n", 4, 4), numpy.array(0.5)

    run = lab.optimize(study, objective, 9, alone=True)
    assert [(t.values, t.user_attrs) for t in study.trials] == [([4, 0.5], {"child": n}) for n in (0, 1)]
    assert run.results()["result.1"][0] == 0.5
    assert "__reduce_ex__" not in vars(study)


def test_a_grid_stops_once_it_is_exhausted_and_a_timeout_begins_no_more(lab):
    study = optuna.create_study(sampler=optuna.samplers.GridSampler({"n": [1, 2]}))
    lab.optimize(study, lambda trial: trial.suggest_int("n", 1, 2), alone=True)
    assert sorted(trial.value for trial in study.trials) == [1, 2]
    assert lab.optimize(study, lambda trial: trial.number, timeout=0).finished
    assert lab.optimize(study, lambda trial: trial.number, 0).finished
    assert len(study.trials) == 2


def test_an_error_is_raised_with_its_traceback_once_the_running_trials_have_ended(lab):
    def objective(trial):
        number = trial.number
        while len(trial.study.trials) < 2 or (number and not trial.study.trials[0].state.is_finished()):
            time.sleep(0.05)
        return 1 / number

    study = optuna.create_study()
    with pytest.raises(ZeroDivisionError) as raised:
        lab.optimize(study, objective, 50, policy="blind")
    assert "return 1 / number" in str(raised.value.__cause__)
    assert states(study) == ["FAIL", "COMPLETE"]
    assert lab.runs()[-1].finished


def test_a_retry_goes_on_with_its_trial_and_a_killed_job_fails_its_own(lab):
    def objective(trial):
        trial.set_user_attr("xs", [*trial.user_attrs.get("xs", []), trial.suggest_float("x", 0, 1)])
        if trial.number or len(trial.user_attrs["xs"]) == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return 0

    study = optuna.create_study()
    run = lab.optimize(study, objective, 2, catch=ts.JobFailed, retries=1, alone=True)
    assert states(study) == ["COMPLETE", "FAIL"]
    assert [t.user_attrs["xs"] for t in study.trials] == [2 * [t.params["x"]] for t in study.trials]
    assert run.results().x.tolist() == [t.params["x"] for t in study.trials]


def test_an_objective_that_never_uses_its_trial_and_a_study_that_cannot_begin_one(lab):
    class Broken(optuna.samplers.RandomSampler):
        def before_trial(self, study, trial):
            raise KeyError("broken")

    lab.optimize(study := optuna.create_study(), lambda trial: 7, 1)
    assert study.best_value == 7
    pytest.importorskip("optuna", "3.3", reason="Earlier samplers have no before_trial.")
    with pytest.raises(KeyError, match="broken"):
        lab.optimize(optuna.create_study(sampler=Broken()), lambda trial: trial.number, 3)
    assert lab.runs()[-1].finished


@pytest.mark.parametrize("how", ["interrupt", "cancel"])
def test_an_interrupt_or_a_cancel_leaves_no_trial_running_and_no_job(lab, how, ctrl_c):
    def end_it():
        until(lambda: states(study) == ["RUNNING", "RUNNING"], 100)
        os.kill(os.getpid(), signal.SIGINT) if how == "interrupt" else lab.runs()[-1].cancel()

    study = optuna.create_study()
    threading.Thread(target=end_it).start()
    with pytest.raises(KeyboardInterrupt if how == "interrupt" else ts.JobFailed):
        lab.optimize(study, lambda trial: time.sleep(trial.suggest_int("s", 200, 300)), policy="blind")
    assert states(study) == ["FAIL", "FAIL"]
    assert set(lab.runs()[-1].results().state) == {"cancelled"}


def test_jobs_do_not_wait_for_a_caller_that_was_killed(lab):
    code = f"""if True:
        import os, optuna, tensorshare as ts
        me = os.getpid()
        def objective(trial):
            trial.number
            os.kill(me, 9)
            while not trial.should_prune(): pass
        ts.Lab({str(lab.path)!r}, ["cpu:0"]).optimize(optuna.create_study(), objective, 2, alone=True)"""
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == -9
    errors = lab.runs()[-1].wait(100).to_frame().error
    assert ["lost its study" in error for error in errors] == [True, True]


def test_a_stored_study_gets_the_results_of_a_caller_that_was_killed(lab, tmp_path):
    code = f"""if True:
        import os, optuna, tensorshare as ts
        me = os.getpid()
        def objective(trial):
            x = trial.suggest_float("x", 0, 1)
            if trial.number == 0:
                os.kill(me, 9)
            trial.report(x, 1)
            return x / (trial.number != 2)
        study = optuna.create_study(storage="sqlite:///study.db", study_name="s")
        ts.Lab({str(lab.path)!r}, ["cpu:0"]).optimize(study, objective, 3, alone=True)"""
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=False).returncode == -9
    assert lab.runs()[-1].wait(100).to_frame().state.tolist() == ["done", "done", "failed"]
    study = optuna.load_study(storage=f"sqlite:///{tmp_path}/study.db", study_name="s")
    until(lambda: states(study) == ["COMPLETE", "COMPLETE", "FAIL"])
    assert [t.value for t in study.trials[:2]] == lab.runs()[-1].results().x.tolist()[:2]
    until(lambda: not list(lab.path.glob("runs/*/study.pickle")))


def test_trials_get_no_length_from_earlier_ones(lab):
    def objective(trial):
        for _ in range(5):
            time.sleep(0.02)
            ts.step()
        return 0

    for n_trials in (2, 1):
        rows = lab._store.jobs(lab.optimize(optuna.create_study(), objective, n_trials, alone=True).id)
        assert [(row.status.steps_done, row.status.steps) for row in rows] == [(5, None)] * n_trials


def test_bad_arguments_are_refused_before_anything_is_queued(lab):
    study, lock = optuna.create_study(), threading.Lock()
    cases = {
        "optuna.create_study": {"study": "name"},
        "only one thread": {"study": optuna.create_study(storage="sqlite:///:memory:")},
        "function of a trial": {"objective": "python train.py"},
        "uses 'lock', which cannot be pickled": {"objective": lambda trial: lock},
        "n_trials": {"n_trials": -1},
        "timeout": {"timeout": "1h"},
        "catch": {"catch": "ValueError"},
        "callbacks": {"callbacks": print},
        "n_jobs": {"n_jobs": 4},
        "one worker": {"workers": 2},
        "no such folder": {"cwd": Path("/no/such")},
        "fastest": {"policy": "fastest"},
    }
    for words, change in cases.items():
        with pytest.raises(ts.InputError, match=words):
            lab.optimize(**{"study": study, "objective": abs, "n_trials": 1} | change)
    assert (lab.runs(), study.trials) == ([], [])


@pytest.mark.skipif(not OLD_OPTUNAS_PYTHON.exists(), reason="needs scripts/install-sweeper")
def test_the_oldest_optuna_runs_trials_at_once_and_a_search(lab):
    code = f"""if True:
        import time, optuna, tensorshare as ts
        def objective(trial):
            x = trial.suggest_float("x", 0, 1)
            while len(trial.study.trials) < 2:
                time.sleep(0.05)
            return x
        lab, study = ts.Lab({str(lab.path)!r}, ["cpu:0"]), optuna.create_study()
        lab.optimize(study, objective, 2, policy="blind")
        space = dict(x=optuna.distributions.LogUniformDistribution(0.1, 1), n="int(1, 3)")
        run = lab.search("echo loss={{x}} {{n}}", space, "loss", trials=2, prune=True, policy="blind")
        run.wait(100)
        print(optuna.__version__[0], len(study.best_params), run.results().loss.between(0.1, 1).sum())"""
    assert subprocess.check_output([OLD_OPTUNAS_PYTHON, "-c", code], text=True) == "2 1 2\n"
