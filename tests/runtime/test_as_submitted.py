"""A job runs as it would have from its submitter's shell, or the report says how it did not."""

import json
import os
import subprocess
import sys

import pytest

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
