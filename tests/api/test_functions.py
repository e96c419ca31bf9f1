"""Functions run as jobs, and give back their values, exceptions and metrics."""

import functools
import math
import os
import subprocess
import sys
import threading
import traceback

import numpy
import pytest
from helpers import rows

import tensorshare as ts
from tensorshare.core import pickling


def cell(source, namespace=None, file="<cell>"):
    """Run source as a notebook would, and return its variables."""
    namespace = {"__name__": "__main__", "ts": ts} if namespace is None else namespace
    exec(compile(source, file, "exec"), namespace)
    return namespace


def test_a_sweep_of_a_function_gives_its_best_run(lab):
    def train(lr, seed, out):
        for epoch in range(3):
            ts.step()
            ts.log(loss=lr / (1 + epoch))
        with open(f"{out}/model", "w") as file:  # noqa: PTH123
            file.write(os.environ["TENSORSHARE_OUT"])
        return {"accuracy": math.nan if lr > 1 else 1 - lr, "curve": [1, 2]}

    jobs = ts.sweep(train, {"lr": [2.0, 0.5, 0.25], "seed": 0, "out": "{out}"})
    assert len({job.profile_key for job in jobs}) == 1
    run = lab.run(jobs)
    assert run.result(jobs[1]) == {"accuracy": 0.5, "curve": [1, 2]}
    assert list(run.wait().to_frame().steps_done) == [3, 3, 3]
    results = run.results()
    assert list(results) == ["name", "state", "lr", "seed", "loss", "accuracy", "out"]
    assert list(results.loss) == [2 / 3, 0.5 / 3, 0.25 / 3]
    assert all((lab.path / out / "model").read_text() == out for out in results.out)
    assert run.best("accuracy", mode="max")["name"] == run.best("loss")["name"] == "lr=0.25 seed=0"
    assert run.best("accuracy", mode="min").lr == 0.5
    assert run.metrics("lr=2.0 seed=0")[["step", "value"]].values.tolist() == [[0, 2], [1, 1], [2, 2 / 3]]


def test_the_notebooks_classes_go_there_and_back(lab):
    notebook = cell("""
import pickle
SCALE = 2
class Model:
    def size(self): return SCALE
class Diverged(Exception):
    def __init__(self, step, loss):
        super().__init__(f"{loss} at {step}")
        self.step = step
def build(): return pickle.loads(pickle.dumps(Model()))
def fail(): raise Diverged(7, "nan")
""")
    run = lab.run([ts.Job(notebook["build"]), ts.Job(notebook["fail"])])
    model = run.result("build")
    notebook["SCALE"] = 3
    assert (type(model), model.size()) == (notebook["Model"], 3)
    with pytest.raises(notebook["Diverged"], match=r"^nan at 7$") as raised:
        run.result("fail")
    assert raised.value.step == 7
    assert 'File "<cell>", line 11, in fail' in "".join(traceback.format_exception(raised.value))


def test_after_a_restart_a_result_is_read_and_a_function_is_retried(lab, tmp_path):
    (tmp_path / "beside.py").write_text("ANSWER = 42")
    first = """
import os, sys, beside, tensorshare as ts
class Score:
    def value(self): return beside.ANSWER
def flaky():
    out = os.environ["TENSORSHARE_OUT"]
    open(f"{out}/{len(os.listdir(out))}", "w").close()
    if len(os.listdir(out)) < 3:
        raise KeyError(out)
    return Score()
ts.Lab(sys.argv[1], ["cpu:0"]).run(ts.Job(flaky, retries=1)).wait()
"""
    subprocess.run([sys.executable, "-c", first, lab.path], cwd=tmp_path, check=True)
    [run] = lab.runs()
    with pytest.raises(KeyError) as raised:
        run.result()
    assert rows(run).attempt["flaky"] == 2
    assert {file.stat().st_mode & 0o777 for file in lab.path.glob("jobs/*/call-*")} == {0o600}
    run.retry("flaky")
    with pytest.raises(ts.JobFailed, match=r"cannot be loaded here.*beside"):
        run.result()
    assert run.results().out[0] == raised.value.args[0]
    second = "import sys, tensorshare as ts; print(ts.Lab(sys.argv[1], ['cpu:0']).runs()[0].result().value())"
    assert subprocess.check_output([sys.executable, "-c", second, lab.path], cwd=tmp_path) == b"42\n"


def test_other_endings_are_explained(lab):
    def unpicklable_error():
        raise ValueError(threading.Lock())

    def no_memory():
        raise RuntimeError("CUDA out of memory. Tried to allocate 2 GiB")

    functions = {
        "lock": lambda: {"loss": 1.5, "lock": threading.Lock()},
        "error": unpicklable_error,
        "killed": lambda: os.kill(os.getpid(), 9),
        "memory": no_memory,
    }
    jobs = [ts.Job(function, name) for name, function in functions.items()]
    run = lab.run([*jobs, ts.Job("true", "command")], "blind")
    for name, message in [("lock", "cannot be pickled"), ("error", "ValueError: <unl"), ("killed", "KILL")]:
        with pytest.raises(ts.JobFailed, match=message):
            run.result(name)
    assert rows(run.wait()).error["memory"].endswith("Tried to allocate 2 GiB")
    assert run.results().loc[0, ["state", "loss"]].tolist() == ["done", 1.5]
    with pytest.raises(ts.InputError, match="is a command"):
        run.result("command")
    with pytest.raises(ts.InputError, match="has 5 jobs"):
        run.result()


def test_a_dry_run_leaves_no_results_and_its_profile_serves_the_sweep(lab):
    def train(seed):
        import time

        with open(os.environ["TENSORSHARE_OUT"] + "/mark", "x"):  # noqa: PTH123
            ts.log(dry="TENSORSHARE_PROFILING" in os.environ)
        while "TENSORSHARE_PROFILING" in os.environ:
            time.sleep(0.01)
            ts.step()

    jobs = ts.sweep(train, {"seed": [0, 1]})
    lab.profile(jobs[0], seconds=0.3)
    assert len(lab.profiles(jobs).to_frame()) == 2
    run = lab.run(jobs[0])
    assert run.result() is None
    assert run.metrics().value.tolist() == [False]


def test_what_cannot_be_sent_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(pickling, "MOST_MIB", 1)
    notebook = cell("""
import threading, numpy
lock, data = threading.Lock(), numpy.zeros(2**18)
def helper(): return [lock for _ in "a"]
def train(): helper()
def big(): return data
def takes(x): pass
async def later(): pass
""")
    for make, message in [
        (
            lambda: ts.Job(notebook["train"]),
            "train uses 'helper', which uses 'lock', which cannot be pickled",
        ),
        (lambda: ts.Job(notebook["big"]), "big uses 'data', which is over the limit of 1 MiB"),
        (lambda: ts.sweep(notebook["takes"], [{"x": notebook["lock"]}]), "call of takes uses 'x'"),
        (lambda: ts.Job(notebook["takes"]), "missing a required argument: 'x'"),
        (lambda: ts.sweep(notebook["takes"], {"x": 1, "y": 2}), "unexpected keyword argument 'y'"),
        (lambda: ts.Job(notebook["later"]), "async"),
    ]:
        with pytest.raises(ts.InputError, match=message):
            make()


def test_a_profile_follows_the_functions_code_and_variables_but_not_its_cell():
    source = "N = 5\nclass Net:\n    def size(self): return 1\ndef train(lr=1): return Net().size() * N"

    def key(text, file="<cell>"):
        return ts.sweep(cell(text, file=file)["train"], {"lr": [0.1]})[0].profile_key

    assert key(source) == key("\n\n" + source, "<another cell>")
    edits = [("N = 5", "N = 6"), ("return 1", "return 2"), ("* N", "+ N")]
    assert len({key(source), *(key(source.replace(*edit)) for edit in edits)}) == 4


def test_partials_are_named_and_found_to_be_siblings_and_keep_their_secrets(lab):
    def train(lr, seed, api_key):
        pass

    jobs = [ts.Job(functools.partial(train, numpy.float32(0.5), n, api_key="hunter22")) for n in range(2)]
    assert (jobs[1].name, jobs[1].parameters) == (
        "train(lr=0.5, seed=1, api_key=...)",
        {"lr": 0.5, "seed": 1},
    )
    assert "hunter22" not in repr(jobs)
    assert len({job.profile_key for job in lab._batch(jobs)}) == 1
