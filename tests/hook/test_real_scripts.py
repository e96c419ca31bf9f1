"""Scripts as people write them: frameworks, mixed precision, validation and checkpoints."""

import shlex
import subprocess
import sys
import time
from bisect import bisect
from importlib.util import find_spec

import pytest
from helpers import TESTS, python, rows

import tensorshare as ts
from tensorshare.core.device import JobSample
from tensorshare.hook._tensorshare_hook import FOLDER_VARIABLE
from tensorshare.runtime.keeper.folder import JobFolder, Stop
from tensorshare.runtime.keeper.launch import prepare
from tensorshare.runtime.keeper.reports import StepReports
from tensorshare.scheduling.budget.ledger import Ledger
from tensorshare.scheduling.engine.profiler import Profiler

SEEDED = """if True:
    import hashlib, random, time, torch
    torch.manual_seed(0), random.seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
    optimizer, scaler = torch.optim.Adam(net.parameters()), torch.amp.GradScaler("cpu")
    for batch in range(120):
        overflow = float("inf") if batch in (0, 50) else 1
        scaler.scale(net(torch.randn(4, 8)).square().mean() * random.random() * overflow).backward()
        if batch % 2:
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad(), time.sleep(0.02)
    print(hashlib.sha256(str([weights.tolist() for weights in net.parameters()]).encode()).hexdigest())
"""


@pytest.mark.parametrize("framework", ["lightning", "transformers"])
def test_a_frameworks_steps_are_counted_and_a_dry_run_spares_its_checkpoints(lab, tmp_path, framework):
    if find_spec(framework) is None:
        pytest.skip(f"needs {framework}")
    job = ts.Job([sys.executable, TESTS / "scripts/frameworks.py", framework], "job", cwd=tmp_path)
    run = lab.run(job, "dedicated")
    assert (rows(run.wait()).steps_done.job, run.logs("job", 1)) == (12, "steps: 12 of 12")

    def saved():
        return {path: path.stat().st_mtime_ns for path in (tmp_path / "out").rglob("*")}

    before = saved()
    assert "touched a checkpoint" in rows(lab.profile(job, refresh=True)).note.job
    assert saved() == before != {}


def test_accumulated_and_skipped_steps_count_once_and_throttling_changes_no_weight(lab, tmp_path):
    run = lab.run(python(SEEDED))
    assert rows(run.wait()).steps_done.job == 60

    folder, launch = JobFolder(tmp_path), prepare(python(SEEDED), dry_run=False)
    folder.steps.mkdir()
    folder.write_control(0, 0, Stop.NO)
    env, held = launch.env | {FOLDER_VARIABLE: str(tmp_path), "OMP_NUM_THREADS": "1"}, 0
    with subprocess.Popen(launch.argv, env=env, stdout=subprocess.PIPE, text=True) as throttled:
        reports = StepReports(folder.steps)
        while throttled.poll() is None:
            folder.write_control(time.monotonic() + 0.2, 0, Stop.NO)
            time.sleep(0.15)
            held += reports.read(False).standing_still
            time.sleep(0.2)
        assert throttled.stdout.read().strip() == run.logs("job", 1)
    assert held > 1


def test_a_dry_run_skips_torch_save_but_for_new_caches(lab, tmp_path):
    code = """if True:
        import os, torch, tensorshare as ts
        torch.save(1, "cache.pt"), torch.load("cache.pt"), torch.save(2, "best.pt")
        for step in range(9):
            ts.step(), torch.save(step, "draft")
        os.replace("draft", "weights")
    """
    for name in ("best.pt", "weights"):
        (tmp_path / name).write_text("a week of training")
    assert rows(lab.profile(python(code, cwd=tmp_path))).step_s.job > 0
    assert {(tmp_path / name).read_text() for name in ("best.pt", "weights")} == {"a week of training"}
    assert [(tmp_path / name).exists() for name in ("cache.pt", "draft")] == [True, False]


@pytest.mark.parametrize(
    "harm", ["open('last.ckpt', 'wb')", "os.remove('last.ckpt')", "shutil.rmtree('checkpoint-5')"]
)
def test_a_dry_run_ends_before_it_touches_a_checkpoint(lab, tmp_path, harm):
    (tmp_path / "last.ckpt").write_text("kept")
    (tmp_path / "checkpoint-5").mkdir()
    code = f"import os, shutil, tensorshare as ts; open('last.ckpt').read(); ts.step(); ts.step(); {harm}"
    job = ts.Job(f"{shlex.join([sys.executable, '-c', code])}; touch uploaded", "job", cwd=tmp_path)
    assert "touched a checkpoint" in rows(lab.profile(job)).note.job
    assert not (tmp_path / "uploaded").exists()
    assert (tmp_path / "last.ckpt").read_text() == "kept"
    assert (tmp_path / "checkpoint-5").exists()


@pytest.mark.parametrize("phase_s", [0.7, 60])
def test_validation_is_in_neither_a_step_time_nor_a_pairs_slowdown(phase_s):
    ends = [0.02 * step + phase_s * (step // 100) for step in range(1, 1000)]
    ledger, profiler = Ledger(), Profiler("w", "test", 0.0, 4.0)
    profiler.add(JobSample(len(ends), ends[0], ends[-1], step_ends=ends))
    assert profiler.profile().step_s == pytest.approx(0.02)
    for poll in range(1, int(10 * ends[-1])):
        step = bisect(ends, poll / 10)
        ledger.advance(poll / 10, "alone" if step < 300 else "shared", step, ends[0], ends[step - 1])
    assert ledger.slowdown_at(ledger.shared) == pytest.approx(1, abs=0.01)
