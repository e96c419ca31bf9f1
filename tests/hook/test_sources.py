"""Steps are seen from each source, and no weaker source spoils the count of a stronger one."""

import shlex
import sys
import time
from importlib.util import find_spec

import pytest
from helpers import until
from hooked import LIBRARIES, Forked, Outcome, job_folder, outcome, start, write_scripts

from tensorshare.hook._tensorshare_precedence import WRONG_GUESS
from tensorshare.runtime.keeper.folder import Stop
from tensorshare.runtime.keeper.reports import StepReports

# Each move of `slow` takes 1/8 s on the bars' clock, so a bar's trial ends at its ninth, with no real wait.
COMMON = """
import sys
from tqdm import tqdm, trange
from tqdm.auto import tqdm as auto
from _tensorshare import _tensorshare_timeouts
clock, _tensorshare_timeouts._monotonic = [0.0], lambda: clock[0]
def slow(items):
    for item in items:
        clock[0] += 0.125
        yield item
def run_through(bar):
    for _ in slow(bar): pass
"""
TORCH = """
import torch
from torch.utils.checkpoint import checkpoint
model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 1))
def loss(inputs=None):
    return model(torch.ones(2) if inputs is None else inputs).square().sum()
def update():
    for weight in model.parameters():
        weight.data.add_(weight.grad, alpha=-0.01)
    model.zero_grad()
def sgd(kind=torch.optim.SGD):
    return kind([torch.zeros(1, requires_grad=True)], lr=0.1)
def optimize(steps, passes=1):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(steps):
        for _ in slow(trange(passes)): loss().backward()
        optimizer.step()
"""
KERAS = """
import keras, numpy
x, model = numpy.ones((20, 1)), keras.Sequential([keras.layers.Dense(1)])
model.compile("sgd", "mse")
"""
JAX = """
import jax
gradient = jax.jit(jax.grad(lambda w: w * w))
def train(bar):
    for _ in slow(bar): gradient(1.0)
"""
SKLEARN = """
from sklearn.linear_model import SGDRegressor
x, y, model = [[0.0], [1.0]], [0.0, 1.0], SGDRegressor()
"""
WRONG = f"uncountable {WRONG_GUESS}\n"

# Each case has its code, and then its steps, its last total, and any remarks.
OPTIMIZER_CASES = {
    "replaced_then_a_subclass_and_a_critic": (
        """
        class Wrapped(torch.optim.SGD):
            def step(self): super().step()
        plain = sgd()
        for _ in range(10): plain.step()
        del plain
        generator, critic = sgd(Wrapped), sgd(torch.optim.Adam)
        for _ in range(100): generator.step(), critic.step(), critic.step()
        """,
        110,
    ),
    "one_group_at_a_time_as_in_deepspeed": (
        """
        optimizer = torch.optim.SGD([{"params": [weight]} for weight in model.parameters()], lr=0.1)
        for group in optimizer.param_groups * 40:
            optimizer.param_groups = [group]
            optimizer.step()
        """,
        40,
    ),
    "one_for_each_parameter_in_backward": (
        """
        model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(60)))
        optimizers = {weight: torch.optim.SGD([weight], lr=0.1) for weight in model.parameters()}
        for weight in optimizers:
            weight.register_post_accumulate_grad_hook(lambda weight: optimizers[weight].step())
        for _ in range(10): loss().backward()
        """,
        10,
    ),
    "folds": ("for optimizer in [sgd() for _ in range(5)]:\n    for _ in range(40): optimizer.step()", 200),
    "at_random_but_marked": (
        """
        import random, tensorshare as ts
        for optimizer in random.Random(0).choices([sgd() for _ in range(4)], k=300):
            optimizer.step(), ts.step()
        """,
        300,
    ),
    "mentioned_but_never_marked": ("import tensorshare as ts\noptimize(5), False and ts.step()", 5),
    "compiled_optimizer": (
        """
        torch._dynamo.config.fail_on_recompile_limit_hit = True
        optimizer = torch.optim.Adam(model.parameters())
        step = torch.compile(lambda: optimizer.step(), backend="eager")
        for _ in range(30): loss().backward(), step()
        assert not any("monotonic" in reason for reason in torch._dynamo.utils.counters["graph_break"])
        """,
        30,
    ),
    "skipped_by_the_scaler_and_paused": (
        """
        import os, random, time
        from _tensorshare_files import CONTROL, this_job
        def train(pause_s):
            torch.manual_seed(0), random.seed(0)
            net = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
            optimizer, scaler = torch.optim.Adam(net.parameters()), torch.amp.GradScaler("cpu")
            for batch in range(20):
                overflow = float("inf") if batch in (0, 10) else random.random()
                scaler.scale(net(torch.randn(4, 8)).square().mean() * overflow).backward()
                if batch % 2:
                    until = time.monotonic() + pause_s
                    os.pwrite(os.open(this_job().control, os.O_WRONLY), CONTROL.pack(until, 0, 0, 0), 0)
                    scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
                    assert time.monotonic() >= until
            return [weights.tolist() for weights in net.parameters()]
        assert train(0) == train(0.03)
        """,
        20,
    ),
}
AT_RANDOM = """
import random
for optimizer in random.Random(0).choices([sgd() for _ in range(4)], k=300): optimizer.step()
"""
BACKWARD_CASES = {
    "by_hand": ("for _ in range(20): loss().backward(), update()", 20, None),
    "under_a_bar": ("run_through(trange(30))\nfor _ in trange(20): loss().backward(), update()", 20, 20),
    "accumulated": ("for n in range(20): loss().backward(), n % 4 == 3 and update()", 20, None),
    "plain_tensors": (
        """
        w = torch.ones(3, requires_grad=True)
        for _ in range(20): w.data -= 0.1 * torch.autograd.grad(w.square().sum(), w)[0]
        """,
        20,
        None,
    ),
    "penalty_and_checkpointing": (
        """
        for _ in range(20):
            x = torch.ones(2, requires_grad=True)
            [slope] = torch.autograd.grad(loss(x), x, create_graph=True)
            (slope.sum() + checkpoint(loss, x, use_reentrant=True)).backward(), update()
        """,
        20,
        None,
    ),
    "compiled": (
        """
        torch._dynamo.config.fail_on_recompile_limit_hit = True
        step = torch.compile(lambda: loss().backward(), backend="eager")
        for _ in range(20): step(), update()
        """,
        20,
        None,
    ),
    "late_optimizer": (
        """
        run_through(trange(30))
        for _ in slow(trange(40)): loss().backward()
        model.requires_grad_(False)
        for _ in range(40): loss(torch.rand(2, requires_grad=True)).backward()
        model.requires_grad_(True)
        optimize(5, passes=12)
        assert torch.autograd._engine_run_backward is torch.autograd.graph._engine_run_backward
        assert not hasattr(torch.optim.Optimizer.__init__, "__wrapped__")
        """,
        5,
        None,
    ),
    "then_an_optimizer": ("for _ in range(20): loss().backward(), update()\noptimize(5, 2)", 25, None),
    "marked_by_epoch": (
        """
        import tensorshare as share
        for n in range(20): loss().backward(), update(), n % 10 == 9 and share.step()
        """,
        2,
        None,
    ),
    "loader_workers": (
        """
        def collate(_): return run_through(trange(30))
        list(torch.utils.data.DataLoader(range(2), num_workers=1, collate_fn=collate))
        optimize(5)
        """,
        5,
        None,
    ),
}
LIBRARY_CASES = {
    "keras": {
        "fit": ("run_through(trange(30)), model.fit(x, x, 4, 3, 0, validation_data=(x, x))", 15, 15),
        "resumed": ("model.fit(x, x, 4, 5, 0, initial_epoch=3)", 10, 10),
        "fused": ("model.compile('sgd', 'mse', steps_per_execution=2), model.fit(x, x, 4, 3, 0)", 15, 15),
        "folds": ("for _ in range(2): model.fit(x, x, 4, 1, 0)", 10, None),
        "after_an_error": (
            """
            try: model.fit(x, x, 4, 3, 0, [keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: 1 / 0)])
            except ZeroDivisionError: pass
            __import__("gc").collect(), model.train_on_batch(x, x)
            """,
            6,
        ),
        "lone_batches": ("for _ in trange(8): model.train_on_batch(x, x)", 8, 8),
        "marked": (
            """
            import tensorshare as ts
            marker = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: ts.step())
            model.fit(x, x, 4, 3, 0, [marker])
            """,
            3,
            None,
        ),
    },
    "jax": {
        "among_other_bars": ("run_through(trange(30))\ntrain(trange(20))\nrun_through(trange(30))", 20, 20),
        "nested": ("for _ in trange(4):\n    train(trange(5))\n    run_through(trange(12))", 20, 20),
        "epochs": ("for _ in trange(4):\n    train(range(5)), run_through(trange(12))", 4, 4),
        "warmed_up": ("gradient(1.0), train(trange(20))", 20, 20),
        "second_phase": ("train(trange(5))\nfor _ in slow(trange(30)): gradient(1.0)", 35, None),
        "torchs_loader": ("sys.modules['torch'] = sys\ntrain(trange(5))", 5, 5),
    },
    "sklearn": {
        "partial_fit": (
            "model.fit(x, y), run_through(trange(30))\nmodel = SGDRegressor()\n"
            "for _ in trange(5): model.partial_fit(x, y)",
            5,
            5,
        ),
        "before_torch": ("for _ in slow(trange(20)): model.partial_fit(x, y)\nif 0: import torch", 0, None),
    },
}
BAR_CASES = {
    "plain": ("list(trange(1000))\nrun_through(auto(range(20), disable=True))", 20, 20),
    "brief": ("run_through(trange(5))", 5, None),
    "in_samples": ("with tqdm(total=640) as bar:\n    for _ in slow(range(20)): bar.update(32)", 20, 20),
    "nested": ("for _ in trange(6): run_through(trange(5)), list(trange(50))", 30, 30),
    "labelled": ("run_through(trange(30, desc='Loading data')), run_through(trange(20))", 20, 20),
    "then_evaluation": ("run_through(trange(20))\nfor _ in slow(trange(15)): pass", 20, 20),
    "outlasted": ("run_through(trange(10))\nfor _ in slow(trange(50)): pass", 60, None, WRONG),
    "then_no_bar": ("run_through(trange(10)), run_through(range(200))", 10, 10, WRONG),
    "late_import": ("run_through(trange(20))\ndef train():\n    import torch", 0, None),
    "marked": ("run_through(trange(20))\nfrom tensorshare import step\nstep()", 1, None),
    "marked_in_a_module": ("import marking\nrun_through(trange(20))", 0),
    "unforeseen": ("run_through(trange(20)), __import__('tensorshare').step()", 20, 20, WRONG),
}


def codes(cases):
    return {name: code for name, (code, *_) in cases.items()}


def expected(cases):
    return {name: Outcome(*values) for name, (_, *values) in cases.items()}


@pytest.fixture(scope="module")
def with_torch(tmp_path_factory):
    scripts = codes(OPTIMIZER_CASES | BACKWARD_CASES) | {"at_random": AT_RANDOM}
    return Forked(tmp_path_factory.mktemp("torch"), "torch._dynamo tqdm.auto", COMMON + TORCH, scripts)


@pytest.mark.parametrize("case", OPTIMIZER_CASES)
def test_optimizers_are_counted_by_iteration(with_torch, case):
    assert with_torch.outcome(case) == expected(OPTIMIZER_CASES)[case]


def test_optimizers_that_are_called_at_random_cannot_be_counted(with_torch):
    assert with_torch.outcome("at_random").remarks.startswith("uncountable its optimizers are called in no")


@pytest.mark.parametrize("case", BACKWARD_CASES)
def test_backward_passes_count_only_where_weights_are_updated_by_hand(with_torch, case):
    assert with_torch.outcome(case) == expected(BACKWARD_CASES)[case]


@pytest.mark.parametrize("real", [False, True], ids=["stand-in", "real"])
@pytest.mark.parametrize(
    ("library", "setup"), {"keras": KERAS, "jax": JAX, "sklearn": SKLEARN}.items(), ids=LIBRARY_CASES
)
def test_other_libraries_steps_are_counted(tmp_path, library, setup, real):
    if real and not (find_spec(library) and find_spec("jax")):
        pytest.skip(f"needs {library} and jax")
    cases, options = (
        LIBRARY_CASES[library],
        {"paths": [] if real else [LIBRARIES], "env": {"KERAS_BACKEND": "jax"}},
    )
    forked = Forked(tmp_path, "numpy tqdm.auto", COMMON + setup, codes(cases), **options)
    assert {name: forked.outcome(name) for name in cases} == expected(cases)


def test_a_bar_with_no_sign_of_training_counts_if_nothing_better_is_expected(tmp_path):
    (tmp_path / "marking.py").write_text("def unused():\n    import tensorshare as ts; ts.step()")
    found = {}
    for script in write_scripts(tmp_path, COMMON, codes(BAR_CASES)):
        folder = job_folder(script.with_suffix(""))
        assert start([sys.executable, script], folder).wait() == 0
        found[script.stem] = outcome(folder)
    assert found == expected(BAR_CASES)


@pytest.mark.parametrize("line", ["{bar} && {train}", "{train} && {bar}", "bash {both}", "{parent}"])
def test_the_bar_of_another_program_in_the_job_does_not_count(tmp_path, line):
    programs = {
        "bar": "run_through(trange(20))",
        "train": "import tensorshare as ts\nfor _ in range(3): ts.step()",
        "parent": "import os\nfor name in ('bar', 'train'): os.system(f'{sys.executable} {name}.py')",
    }
    scripts = write_scripts(tmp_path, COMMON, programs)
    commands = {script.stem: shlex.join([sys.executable, str(script)]) for script in scripts}
    (tmp_path / "both.sh").write_text("{bar}\n{train}\n".format(**commands))
    folder = job_folder(tmp_path / "job")
    assert start(line.format(**commands, both=tmp_path / "both.sh"), folder, cwd=tmp_path).wait() == 0
    assert outcome(folder) == Outcome(3)


def test_a_bars_first_steps_keep_their_times_and_the_job_sleeps_between_two(tmp_path):
    code = "import time, tqdm\nfor _ in tqdm.trange(10**6, disable=True): time.sleep(0.02)"
    folder = job_folder(tmp_path)
    folder.write_control(time.monotonic() + 600, 0, Stop.NO)
    with start([sys.executable, "-c", code], folder) as job:
        try:
            until(lambda: StepReports(folder.steps).read(False).standing_still)
        finally:
            job.kill()
    sample = StepReports(folder.steps).read(True)
    assert sample.step_at - sample.first_step_at >= 1
    assert sample.step_ends[0] == pytest.approx(sample.first_step_at, abs=1e-6)
    assert (sample.step_ends[1] - sample.step_ends[0]) >= 0.02
