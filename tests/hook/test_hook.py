"""Steps are seen in scripts that know nothing of tensorshare."""

import shlex
import subprocess
import sys
import venv

import pytest
from helpers import rows
from hooked import LIBRARIES

import tensorshare as ts

TRAINING = """
import importlib.util, keras
from _tensorshare_serving import report_latency
assert importlib.util.find_spec("tensorshare") is None
model = keras.Sequential([])
model.compile("sgd", "mse")
model.fit(range(20), range(20), batch_size=2, epochs=3), report_latency(0.1)
"""


def test_steps_are_counted_in_an_environment_that_lacks_tensorshare(lab, tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    command, env = [tmp_path / "env/bin/python", "-c", TRAINING], {"PYTHONPATH": str(LIBRARIES)}
    job = rows(lab.run(ts.Job(command, "job", cwd=tmp_path, env=env)).wait()).loc["job"]
    assert (job.state, job.error, job.steps_done) == ("done", "", 30)


@pytest.mark.parametrize(
    "prefix", ["PYTHONPATH=site", "export PYTHONPATH='site' &&", "env PYTHONPATH=site", ""]
)
def test_the_users_own_path_and_sitecustomize_still_apply(lab, tmp_path, prefix):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("MARK = 'theirs'")
    code = "import sys, sitecustomize as s; print(s.MARK, '_tensorshare' in sys.modules, sys.argv[1])"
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
