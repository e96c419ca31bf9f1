"""Steps are seen in scripts that know nothing of tensorshare."""

import os
import shlex
import subprocess
import sys
import sysconfig
import textwrap
import venv

import pytest
from helpers import python, rows

import tensorshare as ts

TRAINING = """
import importlib.util, torch
assert importlib.util.find_spec("tensorshare") is None

def weights():
    return [torch.zeros(1, requires_grad=True)]

class Wrapped(torch.optim.SGD):
    def step(self):
        super().step()

plain = torch.optim.SGD(weights(), lr=0.1)
for _ in range(10):
    plain.step()
del plain

generator, critic = Wrapped(weights(), lr=0.1), torch.optim.Adam(weights())
for _ in range(100):
    generator.step()
    critic.step()
    critic.step()
"""


@pytest.fixture
def other_python(tmp_path):
    """An environment that has torch and lacks tensorshare."""
    venv.create(tmp_path / "env", symlinks=True)
    [packages] = (tmp_path / "env").glob("lib/*/site-packages")
    with os.scandir(sysconfig.get_path("purelib")) as entries:
        for entry in entries:
            if "tensorshare" not in entry.name:
                (packages / entry.name).symlink_to(entry.path)
    return tmp_path / "env" / "bin" / "python"


def test_iterations_are_counted_in_another_environment(lab, other_python, tmp_path):
    """With an optimizer that is replaced, a subclass that calls its parent, and two optimizers at once."""
    (tmp_path / "train.py").write_text(TRAINING)
    job = rows(lab.run(ts.Job([other_python, "train.py"], "job", cwd=tmp_path)).wait()).loc["job"]
    assert (job.state, job.error, job.steps_done) == ("done", "", 110)


def test_a_compiled_optimizer_is_counted_and_the_hook_is_not_compiled_with_it(lab):
    code = """
        import torch
        torch._dynamo.config.fail_on_recompile_limit_hit = True
        model = torch.nn.Linear(2, 2)
        optimizer = torch.optim.Adam(model.parameters())
        step = torch.compile(lambda: optimizer.step(), backend="eager")
        for _ in range(30):
            model(torch.ones(2)).sum().backward()
            step()
    """
    run = lab.run(python(textwrap.dedent(code)))
    job = rows(run.wait()).loc["job"]
    assert (job.error, job.steps_done) == ("", 30)
    assert "monotonic" not in run.logs("job")


def test_explicit_steps_replace_the_optimizers(lab):
    code = """
        import torch, tensorshare as ts
        optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.1)
        for _ in range(20):
            optimizer.step()
            ts.step()
    """
    assert rows(lab.run(python(textwrap.dedent(code))).wait()).steps_done.job == 20


@pytest.mark.parametrize(
    "prefix", ["PYTHONPATH=site", "export PYTHONPATH='site' &&", "env PYTHONPATH=site", ""]
)
def test_the_users_own_path_and_sitecustomize_still_apply(lab, tmp_path, prefix):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("MARK = 'theirs'")
    code = "import sys, sitecustomize as s; print(s.MARK, '_tensorshare_hook' in sys.modules, sys.argv[1])"
    line = f"{prefix} {shlex.join([sys.executable, '-c', code, 'a PYTHONPATH=b'])}"
    run = lab.run(ts.Job(line, "job", cwd=tmp_path, env={} if prefix else {"PYTHONPATH": "site"}))
    run.wait()
    assert run.logs("job") == "theirs True a PYTHONPATH=b"


def test_explicit_steps_are_seen_even_in_isolated_mode(lab):
    code = "import tensorshare; tensorshare.step()"
    assert rows(lab.run(ts.Job([sys.executable, "-I", "-c", code], "job")).wait()).steps_done.job == 1


def test_a_step_outside_a_run_does_nothing(tmp_path):
    code = "import sys, tensorshare as ts; ts.step(); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path) == b"False\n"
    assert not list(tmp_path.iterdir())
