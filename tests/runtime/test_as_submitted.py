"""A job runs as it would have from its submitter's shell, or the report says how it did not."""

import json
import os
import subprocess
import sys

import pytest
from helpers import python, rows, until

import tensorshare as ts

GATE = "until [ -e go ]; do sleep 0.05; done"
SHOWS = """import json, os, resource, signal, sys
open(sys.argv[1], "w")
ignored = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
print(json.dumps([resource.getrlimit(resource.RLIMIT_NOFILE)[0], os.nice(0), ignored]))"""


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", sys.executable.rpartition("/")[0], prepend=":")


def submit(lab, prelude, *words):
    command = ["python", "-m", "tensorshare", "submit", "--lab", lab.path, "--devices", "cpu:0", *words]
    subprocess.run(["bash", "-c", f'{prelude} "$@"', "bash", *command], check=True, capture_output=True)


def all_at_once(view):
    return {job.id: ts.Placement(view.devices[0].address) for job in view.waiting}


def test_each_job_has_its_own_submitters_umask_limits_and_niceness(lab, tmp_path):
    submit(lab, "umask 027; ulimit -Sn 200; nohup", "--", GATE)  # This one starts the supervisor.
    shells = {
        "a": "umask 022; ulimit -Sn 300;",
        "b": "umask 077; ulimit -n 100;",
        "c": "umask 002; nice -n 3",
    }
    for name, prelude in shells.items():
        submit(lab, f"ulimit -Sn 400; {prelude}", "--name", name, "--", "python", "-c", SHOWS, name)
    (tmp_path / "go").touch()
    runs, nice = dict(zip(shells, lab.runs()[1:], strict=True)), os.nice(0)
    assert [run.wait().notes for run in runs.values()] == [[]] * 3
    assert [(tmp_path / name).stat().st_mode & 0o777 for name in shells] == [0o644, 0o600, 0o664]
    shown = [json.loads(run.logs(name)) for name, run in runs.items()]
    assert shown == [[300, nice, False], [100, nice, False], [400, min(19, nice + 3), False]]


def test_a_setting_that_cannot_be_taken_on_is_told():
    code = """import os, resource
from tensorshare.runtime.keeper.inheritance import own_settings, take_on
resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))
settings = own_settings()
resource.setrlimit(resource.RLIMIT_NOFILE, (50, 100)), os.nice(2), os.getuid() or os.setuid(65534)
print(take_on(settings), resource.getrlimit(resource.RLIMIT_NOFILE))"""
    told = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert f"without its submitter's niceness of {os.nice(0)} and `ulimit -n`" in told
    assert told.endswith("(100, 100)\n")


def test_the_report_says_which_jobs_ran_which_version_of_a_script_a_module_and_settings(lab, tmp_path):
    files = {
        "train.py": "import model",
        "model.py": "",
        "base.yaml": "lr: 1",
        "same.toml": "",
        "out.json": "",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    line = "python train.py --config=base.yaml same.toml --output out.json"
    run = lab.run([ts.Job(line, "a"), ts.Job(GATE, "gate", after="a"), ts.Job(line, "b", after="gate")])
    until(lambda: rows(run).state.a == "done")
    for name, text in files.items():
        (tmp_path / name).write_text(text + "\n" * (name != "same.toml"))
    run.add(ts.Job(line, "c", after="b"))
    (tmp_path / "go").touch()
    report = run.wait()
    edited = [str(tmp_path / name) for name in ("base.yaml", "model.py", "train.py")]
    frame = rows(report)
    assert [sorted(edit.split()[0] for edit in edits) for edits in frame.edits] == [[], [], edited, []]
    [note] = [note for note in report.notes if note.startswith(edited[2])]
    assert "started before that; b ran the version of 20" in note
    assert ": a" in note


@pytest.mark.parametrize(
    "name",
    [
        "datetime.datetime.now().strftime('outputs/%Y-%m-%d/%H-%M-%S')",
        "'outputs/run/' + str(int(time.time()))",
        None,
    ],
)
def test_jobs_that_name_their_folder_by_the_second_each_get_their_own(open_lab, tmp_path, name):
    # Those that the hook can see wait for each other first, as jobs that import a large library do.
    meet = "open(f'here-{os.getpid()}', 'w')\nwhile len(glob.glob('here-*')) < 4: time.sleep(0.01)"
    (tmp_path / "train.py").write_text(
        f"import datetime, glob, os, time\n{meet * ('strftime' in str(name))}\n"
        f"os.makedirs(out := {name}, exist_ok=True)\nopen(out + '/result', 'w')"
    )
    line = "python train.py" if name else 'D=outputs/run/$(date +%H%M%S); mkdir -p "$D"; touch "$D/result"'
    open_lab(max_jobs_per_device=4).run([ts.Job(line, str(n)) for n in range(4)], all_at_once).wait()
    assert len(list(tmp_path.glob("outputs/*/*/result"))) == 4


def test_other_times_are_formatted_as_ever(lab):
    code = """import datetime, logging, pickle, time
logging.basicConfig(format="%(asctime)s"), logging.warning("")
assert pickle.loads(pickle.dumps(time.strftime)) is time.strftime
time.strftime("%H:%M:%S"), datetime.datetime.now().strftime("%H%M%S.%f")
print(datetime.datetime(2020, 1, 2, 3, 4, 5).strftime("%Y%m%d-%H%M%S"))"""
    run = lab.run(python(code))
    assert run.wait().notes == []
    assert run.logs("job", 1) == "20200102-030405"
    assert not (lab.path / "seconds").exists()
