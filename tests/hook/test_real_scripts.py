"""Scripts as people write them: frameworks, mixed precision, validation and checkpoints."""

import sys
from bisect import bisect

import pytest
from helpers import TESTS, rows
from hooked import Forked, Outcome

import tensorshare as ts
from tensorshare.core.device import JobSample
from tensorshare.scheduling.budget.ledger import Ledger
from tensorshare.scheduling.engine.profiler import Profiler

# Each case has the folder in which it trains, its arguments, and its steps, which are also its total.
FRAMEWORKS = {
    "fit": ("lightning", "lightning", 12),
    "resumed": ("lightning", "lightning, max_epochs=5, resumed='out/last.ckpt'", 8),
    "max_steps": ("other", "lightning, max_steps=7", 7),
    "two_optimizers": ("other", "lightning, calls=1, optimizers=2", 24),
    "trainer": ("transformers", "transformers", 12),
}
SEVERAL_STEPS_A_BATCH = {"several": ("other", "lightning, calls=3", 72)}


@pytest.fixture(scope="module")
def projects(tmp_path_factory):
    return tmp_path_factory.mktemp("projects")


@pytest.fixture(scope="module")
def trained(tmp_path_factory, projects):
    codes = {}
    for name, (folder, arguments, _) in (FRAMEWORKS | SEVERAL_STEPS_A_BATCH).items():
        (projects / folder).mkdir(exist_ok=True)
        codes[name] = f"os.chdir({str(projects / folder)!r}); print('\\n', set(totals_during({arguments})))"
    setup = "import os\nfrom frameworks import *\n"
    imports = "lightning transformers.trainer"
    return Forked(tmp_path_factory.mktemp("cases"), imports, setup, codes, paths=[TESTS / "scripts"])


@pytest.mark.parametrize("case", FRAMEWORKS)
def test_a_frameworks_steps_are_counted_and_its_total_is_known_from_the_first(trained, case):
    steps = FRAMEWORKS[case][2]
    assert trained.outcome(case) == Outcome(steps, steps)
    assert trained.output(case).strip() == str({steps})


def test_the_total_follows_a_script_that_takes_several_steps_for_each_batch(trained):
    assert trained.outcome("several") == Outcome(72, pytest.approx(74, abs=2))  # It errs high by a batch.


@pytest.mark.usefixtures("trained")
@pytest.mark.parametrize("framework", ["lightning", "transformers"])
def test_a_dry_run_spares_a_frameworks_checkpoints(lab, projects, framework):
    def saved():
        return {path: path.stat().st_mtime_ns for path in (projects / framework / "out").rglob("*")}

    before, command = saved(), [sys.executable, TESTS / "scripts/frameworks.py", framework]
    profile = lab.profile(ts.Job(command, "job", cwd=projects / framework))
    assert rows(profile).steps.job > 0
    assert saved() == before != {}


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
