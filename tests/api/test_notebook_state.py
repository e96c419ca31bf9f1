"""A function sees in its job what it would see in the notebook."""

import base64
import functools
import importlib
import pickle
import random
import subprocess
import sys
import threading
import warnings
from pathlib import Path

import numpy
import optuna
import pytest

import tensorshare as ts
from tensorshare.core import pickling
from tensorshare.hook import _tensorshare_changes as changes
from tensorshare.runtime.keeper.launch import HOOK_FOLDER, files_of

SETTINGS = """
import dataclasses, logging, os, threading
DATASET = os.environ.get("DATASET", "toy")
SHARD = int(os.environ.get("SHARD", 0))
CONFIG = {"layers": [1], "old": 1, "lock": threading.Lock()}
HOOK = None
LOG, LOCK, FILE, UNSET = logging.getLogger("own"), threading.Lock(), open(os.devnull, "w"), object()
_lazy = None
@dataclasses.dataclass
class Options:
    rate: float = 0.1
    WIDTH = 8
    def size(self): return self.WIDTH
OPTIONS = Options()
def scale(): return 1
def lazy():
    global _lazy
    _lazy = _lazy or threading.Lock()
    return _lazy
def describe(config=CONFIG, extra=UNSET):
    with LOCK, lazy(), config["lock"]:
        print("used", file=FILE)
    return DATASET, config["layers"], "old" in config, OPTIONS.rate, Options().size(), scale(), extra is UNSET
"""


@pytest.fixture
def notebook(tmp_path, monkeypatch):
    """Call it with a cell, and the text of any modules, for the notebook's variables after that cell."""
    monkeypatch.syspath_prepend(tmp_path)
    names, written = {"__name__": "__main__"}, []

    def run_cell(source, **modules):
        for name, text in modules.items():
            (tmp_path / f"{name}.py").write_text(text)
            written.append(name)
        sys.path_importer_cache.pop(str(tmp_path), None)
        exec(compile(source, "<cell>", "exec"), names)
        return names

    states = random.getstate(), numpy.random.get_state()
    yield run_cell
    random.setstate(states[0])
    numpy.random.set_state(states[1])
    for name in written:
        if file := getattr(sys.modules.pop(name, None), "FILE", None):
            file.close()


@pytest.fixture
def call(tmp_path_factory):
    """Call it with a job, to run just that job's program. It returns the value, or the traceback."""

    def run(job):
        folder = tmp_path_factory.mktemp("job")
        for name, text in files_of(job).items():
            (folder / name).write_bytes(base64.b64decode(text))
        env = {"PYTHONPATH": HOOK_FOLDER, "TENSORSHARE_JOB_DIR": str(folder), **job.env}
        ended = subprocess.run(job.cmd, env=env, cwd=job.cwd, capture_output=True, text=True, timeout=150)
        if ended.returncode:
            return ended.stderr
        return pickling.unpacked(pickle.loads((folder / "returned").read_bytes())[1])

    return run


def test_a_job_has_the_settings_of_the_notebooks_modules(notebook, lab, call):
    names = notebook(
        """
import functools, settings
from settings import CONFIG, LOCK
settings.DATASET, settings.OPTIONS.rate, settings.Options.WIDTH = "full", 0.5, 64
CONFIG["layers"].append(2)
del CONFIG["old"]
settings.HOOK = seen = set()
settings.lazy()
original = settings.scale
settings.scale = functools.wraps(original)(lambda: 3 * original())
def at_the_top(given):
    import settings as own
    return own.describe(), (CONFIG is own.CONFIG, LOCK is own.LOCK, given is seen is own.HOOK), own.SHARD
def inside():
    import later
    return later.describe()
def given(function): return function()
""",
        settings=SETTINGS,
        later="from settings import describe",
    )
    expected = names["settings"].describe()
    assert expected == ("full", [1, 2], False, 0.5, 64, 3, True)
    assert lab.run(ts.Job(names["settings"].describe)).result() == expected
    job = ts.Job(functools.partial(names["at_the_top"], names["seen"]), env={"SHARD": 3})
    assert call(job) == (expected, (True, True, True), 3)
    assert call(ts.Job(names["inside"])) == expected
    assert call(ts.sweep(names["given"], {"function": [int, names["settings"].describe]})[1]) == expected
    key = ts.Job(names["inside"]).profile_key
    assert ts.Job(names["inside"]).profile_key == key
    names["settings"].DATASET = "huge"
    assert ts.Job(names["inside"]).profile_key != key


def test_defaults_follow_the_notebook_and_what_follows_from_the_environment_is_the_jobs(notebook, call):
    model = """
import collections, dataclasses, os, base
OPTIONS = collections.OrderedDict(rate=1)
PLACE = {"shard": os.environ.get("SHARD"), "size": 1}
if "SHARD" in os.environ:
    ROLE = "worker"
else:
    ROLE = "main"
LOG = open("/dev/null", "w")
@dataclasses.dataclass
class Net:
    data: str = base.DATA
    first: list = dataclasses.field(default_factory=list)
    second: list = dataclasses.field(default_factory=list)
def look(options=OPTIONS, *, role=ROLE):
    return options["rate"], vars(Net()), PLACE, role, LOG.name
"""
    source = "import base; base.DATA = 'full'; import net; net.OPTIONS['rate'] = net.PLACE['size'] = 2"
    net = notebook(source, base="DATA = 'toy'", net=model)["net"]
    expected = (
        2,
        {"data": "full", "first": [], "second": []},
        {"shard": "3", "size": 2},
        "worker",
        "/dev/null",
    )
    assert call(ts.Job(net.look, env={"SHARD": 3})) == expected
    net.LOG.close()
    with Path(net.__file__).open("a") as net.LOG, pytest.raises(ts.InputError, match=r"uses 'net\.LOG'"):
        ts.Job(net.look)


def test_an_edited_module_must_be_reloaded_and_what_it_has_lost_is_not_looked_for(notebook, call, tmp_path):
    text = "class Old: pass\ndef old(): pass\nALIAS, THING, SIZE = old, Old(), 1\ndef size(): return SIZE"
    edited = notebook("import edited; edited.SIZE = 2", edited=text)["edited"]
    (tmp_path / "edited.py").write_text("SIZE = 1\ndef size(): return 10 * SIZE")
    with pytest.raises(ts.InputError, match=r"edited.size has been edited .* importlib.reload\(edited\)"):
        ts.Job(edited.size)
    importlib.reload(edited).SIZE = 2
    (tmp_path / "edited.py").write_text(
        "# A remark changes no code.\nSIZE = 1\ndef size():\n return 10 * SIZE"
    )
    assert call(ts.Job(edited.size)) == 20


def test_what_a_module_makes_is_not_sent_and_a_change_to_it_is_refused(notebook, call, monkeypatch):
    monkeypatch.setattr(pickling, "MOST_MIB", 1)
    data = """
import os
ROWS, NOISE = list(range(400_000)), os.urandom(2**21)
EXTRA = None
def total(): return ROWS[0] + len(NOISE), EXTRA
"""
    module = notebook("import rows", rows=data)["rows"]
    assert call(ts.Job(module.total)) == (2**21, None)
    module.ROWS[0] = 5
    assert "The notebook has changed rows.ROWS" in call(ts.Job(module.total))
    for value, fault in [(threading.Lock(), "cannot be pickled"), (bytes(2**21), "is over the limit")]:
        module.EXTRA, module.unused = value, value
        with pytest.raises(ts.InputError, match=f"total uses 'rows.EXTRA', which {fault}"):
            ts.Job(module.total)
    module.EXTRA = None
    assert ts.Job(module.total).name == "total"


def test_the_libraries_have_the_notebooks_settings_and_seeds_but_only_if_used(notebook, call):
    pandas, torch = pytest.importorskip("pandas"), pytest.importorskip("torch")
    names = notebook("""
import sys
def look():
    unused = {"torch", "numpy", "pandas"}.isdisjoint(sys.modules)
    import numpy, pandas, torch
    flags = torch.backends.cudnn.deterministic, torch.get_float32_matmul_precision()
    options = numpy.geterr()["divide"], pandas.get_option("compute.use_numexpr")
    return unused, str(torch.ones(1).dtype), *flags, *options, torch.initial_seed()
""")
    jobs = []
    with numpy.errstate(divide="raise"), pandas.option_context("compute.use_numexpr", False):
        try:
            torch.set_default_dtype(torch.float64)
            torch.set_float32_matmul_precision("high")
            torch.backends.cudnn.deterministic = True
            for _ in range(2):
                notebook("import numpy, random, torch; random.seed(0); numpy.random.seed(0)")
                torch.manual_seed(0)
                jobs.append(ts.Job(names["look"]))
        finally:
            torch.set_default_dtype(torch.float32)
            torch.set_float32_matmul_precision("highest")
            torch.backends.cudnn.deterministic = False
    *seen, seed = call(jobs[0])
    assert seen == [True, "torch.float64", True, "high", "raise", False]
    assert files_of(jobs[0]) == files_of(jobs[1])
    assert 0 < seed < 2**32  # torch's own choice has 64 bits.


def test_a_function_may_set_the_flags_of_cudnn_itself(notebook):
    pytest.importorskip("torch")
    names = notebook("import torch\ndef train(): torch.backends.cudnn.benchmark = True")
    assert ts.Job(names["train"]).name == "train"


def test_a_seeded_notebook_gives_the_same_numbers_on_each_run_and_others_to_each_job(notebook, call):
    def run_notebook(seed):
        names = notebook(f"""
import random, numpy
from random import random as bare
random.seed({seed}); numpy.random.seed({seed})
rng, own = numpy.random.default_rng({seed}), random.Random({seed})
def draw(n):
    numbers = [random.random(), numpy.random.rand(), rng.random(), own.random()]
    random.seed(7)
    return numbers, bare()
""")
        return [job for _ in range(2) for job in ts.sweep(names["draw"], {"n": [0, 1]})]

    first, second, unseeded = run_notebook(0), run_notebook(0), [run_notebook(None) for _ in range(2)]
    results = [call(job) for job in first]
    assert len({number for numbers, _ in results for number in numbers}) == 16
    assert results[0][0][2] == numpy.random.default_rng(0).random()
    assert {own for _, own in results} == {random.Random(7).random()}
    assert call(second[3]) == results[3]
    assert set(call(unseeded[0][0])[0]).isdisjoint(call(unseeded[1][0])[0])
    assert len({job.profile_key for job in (*first, *second, *unseeded[0])}) == 1


def test_spawned_workers_have_the_notebooks_functions_classes_and_settings(notebook, lab):
    names = notebook(
        """
import multiprocessing, tuned
from concurrent.futures import ProcessPoolExecutor
tuned.POWER, OFFSET = 3, 1
class Box:
    def __init__(self, value): self.value = value
def main(box): return Box(box.value ** tuned.POWER + OFFSET)
def train():
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        box = pool.apply(main, [Box(2)])
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(main, box).result().value
""",
        tuned="POWER = 2",
    )
    assert lab.run(ts.Job(names["train"])).result(timeout=150) == 9**3 + 1


def test_a_model_that_a_trial_keeps_in_the_notebooks_dict_is_named(notebook, lab):
    names = notebook("""
models = {}
def objective(trial):
    models[trial.number] = "model"
    return 1.0
""")
    with pytest.warns(UserWarning, match="own copy of 'models'. To keep a value, return it"):
        run = lab.optimize(optuna.create_study(), names["objective"], n_trials=1)
    with warnings.catch_warnings(action="ignore"):
        assert "objective-0 changed only its own copy of 'models'" in str(run.wait())


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ("global best; best = 1", "'best'"),
        ("global new; new = 1", "'new'"),
        ("history['loss'].append(1)", "'history'"),
        ("array[-1] = 1", "'array'"),
        ("Tracker.best = 1", "'Tracker'"),
        ("model.weight.data += 1", "'model'"),
        ("model.eval(); model(torch.ones(1)).sum().backward(); array.sum(); frame.a.sum()", None),
        ("rng.gauss(); _cache[1] = 1; logging.getLogger('another'); log.info(''); path.exists()", None),
    ],
)
def test_only_a_variable_that_has_changed_is_named(notebook, body, named):
    pytest.importorskip("torch")
    function = notebook(f"""
import logging, pathlib, random, numpy, pandas, torch
best, history, array, model = None, {{"loss": []}}, numpy.zeros(10**5), torch.nn.Linear(1, 1)
rng, _cache, log, path = random.Random(), {{}}, logging.getLogger("own"), pathlib.Path()
frame = pandas.DataFrame({{"a": [1], "b": ["x"]}})
class Tracker: best = None
def train(): {body}
""")["train"]
    variables = changes.Variables([function])
    function()
    assert f"copy of {named}." in variables.note() if named else not variables.note()
