"""A job runs its code and configuration as they were at submission."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import rows, until

import tensorshare as ts
from tensorshare.runtime import control
from tensorshare.runtime.isolation import library, snapshot

GATE = ts.Job("until [ -e go ]; do sleep 0.05; done", "gate")
PROJECT = {
    "run.sh": "echo old; python train.py",
    "train.py": "import sys; sys.path.append('../common')\nimport shared, models.net\n"
    "print(shared.V, models.net.V, open('configs/base.yaml').read(), open('data.csv').read(), __file__)\n"
    "open('result', 'w')",
    "models/net.py": "V = 'old'",
    "configs/base.yaml": "old",
    "data.csv": "old",
    "../common/shared.py": "V = 'old'",
    "../pyproject.toml": "",
}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.fixture(autouse=True)
def work(tmp_path, monkeypatch):
    (work := tmp_path / "project" / "work").mkdir(parents=True)
    monkeypatch.chdir(work)
    monkeypatch.setenv("PATH", sys.executable.rpartition("/")[0], prepend=":")
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    return work


def gated(lab, command, **options):
    gate = ts.Job(GATE.cmd, GATE.name)
    return lab.run([gate, ts.Job(command, "job", after=gate, **options)])


def copied(work, *jobs):
    folder = Path(snapshot.take(jobs or [ts.Job("true")], work.parents[1] / "snapshots") + str(work))
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("change", ["edited", "deleted"])
def test_a_queued_job_runs_the_code_as_submitted_on_the_data_as_it_is(lab, work, change):
    write(work, PROJECT)
    run = gated(lab, "bash run.sh")
    write(work, {name: text.replace("old", "new") for name, text in PROJECT.items()})
    if change == "deleted":
        shutil.rmtree("models"), shutil.rmtree("configs"), Path("train.py").unlink(), Path("run.sh").unlink()
    (work / "go").touch()
    assert run.wait().notes == []
    assert run.logs("job").splitlines() == ["old", f"old old old new {work}/train.py"]
    assert (work / "result").exists()
    if change == "edited":  # The edit has the same size and second, so Python would trust the job's bytecode.
        assert subprocess.check_output(["python", "train.py"], text=True).startswith("new new new")


def test_a_traceback_shows_the_submitted_line_and_a_retry_runs_the_fix(lab, work):
    write(work, {"train.py": "print(1 / 0)"})
    run = gated(lab, "python train.py")
    write(work, {"train.py": "print(1 / 2)", "go": ""})
    assert f'File "{work}/train.py", line 1, in <module>\n    print(1 / 0)' in rows(run.wait()).error.job
    run.retry(), run.wait()
    assert run.logs("job") == "0.5"


def test_a_function_imports_a_module_as_it_was_submitted(lab, work, monkeypatch):
    def train():
        import snapshot_settings

        return snapshot_settings.V

    write(work, {"snapshot_settings.py": "V = 'old'"})
    monkeypatch.syspath_prepend(work)
    run = gated(lab, train)
    write(work, {"snapshot_settings.py": "V = 'newer'", "go": ""})
    assert run.result("job") == "old"


def test_every_trial_of_a_search_has_the_code_of_its_start(lab, work, monkeypatch):
    optuna = pytest.importorskip("optuna")

    def objective(trial):
        return float(Path("base.yaml").read_text())

    write(work, {"base.yaml": "1"})
    monkeypatch.setattr("tensorshare.api.tuning.optimizing._LEAST_WAITING", 0.5)
    study = optuna.create_study()
    lab.optimize(study, objective, n_trials=4, callbacks=[lambda *_: write(work, {"base.yaml": "2"})])
    assert [trial.value for trial in study.trials] == [1] * 4


def test_code_and_configuration_are_copied_and_data_and_environments_are_not(work):
    own = ["a.py", "params.json", "src/pkg/deep/b.py", "conf/model/c.yaml", "conf/d.json", "tools/run"]
    others = ["table.csv", "model.pt", ".env", "env/pyvenv.cfg", "env/e.py", "old/.nosnapshot", "old/f.py"]
    write(work, dict.fromkeys([*own, *others, *(f"data/labels/{n}.json" for n in range(400))], "#!"))
    write(work, {"large.json": "0" * 300_000})
    (
        (work / "tools/run").chmod(0o700),
        (work / "loop").symlink_to(work),
        (work / "broken.py").symlink_to("gone"),
    )
    assert copied(work) == set(own)


def test_a_script_outside_the_working_folder_is_copied_with_its_neighbours(work, tmp_path):
    write(other := tmp_path / "other", {"train.py": "", "model.py": ""})
    folder = snapshot.take([ts.Job(f"python {other}/train.py")], tmp_path / "snapshots")
    assert sorted(os.listdir(f"{folder}{other}")) == ["model.py", "train.py"]  # noqa: PTH208


def test_a_data_set_is_not_listed_whole(work, monkeypatch):
    write(work, {"a.py": "", **{f"data/train/class-{n}/0.png": "" for n in range(200)}})
    listed, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: listed.append(path) or scandir(path))
    assert copied(work) == {"a.py"}
    assert len([path for path in listed if "class-" in str(path)]) == 20


def test_of_a_home_folder_only_its_own_files_and_packages_are_copied(work, monkeypatch):
    monkeypatch.setenv("HOME", str(work))
    write(work, dict.fromkeys(["a.py", "pkg/__init__.py", "other-project/b.py"], ""))
    assert copied(work) == {"a.py", "pkg/__init__.py"}


def test_too_much_code_is_refused_before_anything_is_queued(lab, work, monkeypatch):
    monkeypatch.setattr(snapshot, "MOST_FILES", 2)
    write(work, dict.fromkeys(["a.py", "b.py", "c.py"], ""))
    with pytest.raises(ts.InputError, match=r"over 2 files .* named \.nosnapshot"):
        lab.run(ts.Job("true"))
    assert (lab.runs(), (lab.path / "tensorshare-snapshots").exists()) == ([], False)


def test_batches_share_a_snapshot_until_an_edit_and_clean_deletes_those_of_no_job(lab, work):
    write(work, {"a.py": ""})
    for _ in range(2):
        lab.run([ts.Job("true", name) for name in "ab"]).wait()
    write(work, {"a.py": "1"})
    gated(lab, "true")
    assert len(list(lab.path.glob("tensorshare-snapshots/*"))) == 2
    lab.clean(older_than_days=0, delete=True)
    assert [path.read_text() for path in lab.path.glob("tensorshare-snapshots/**/a.py")] == ["1"]


def test_with_no_compiler_a_batch_is_refused_with_a_remedy(lab, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(library, "_COMPILERS", [("no-such-compiler",), ("false",)])
    with pytest.raises(ts.DeviceError, match=r"needs a C compiler .*pip install ziglang"):
        lab.run(ts.Job("true"))
    assert lab.runs() == []


def test_a_lab_in_the_projects_folder_leaves_the_users_folders_alone(open_lab, work):
    write(work, own := {"claims/2020.csv": "data", "snapshots/epoch-1/model.pt": "model", "a.py": ""})
    lab = open_lab(folder=work)
    lab.run(ts.Job("true")).wait()
    until(lambda: not control.is_held(work / control.LOCK))
    lab.clean(older_than_days=0, delete=True)
    assert [name for name in own if not (work / name).exists()] == []
