"""Runs scripts under the hook with no lab, and tells what the hook has reported of each."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

from helpers import TESTS

import tensorshare as ts
from tensorshare.hook._tensorshare_files import FOLDER_VARIABLE
from tensorshare.runtime.keeper.folder import JobFolder, Stop
from tensorshare.runtime.keeper.launch import prepare
from tensorshare.runtime.keeper.reports import StepReports

LIBRARIES = TESTS / "scripts" / "libraries"
EVERY_STEP_REPORTED = """
from _tensorshare import _tensorshare_hook
_tensorshare_hook._REPORT_EVERY_S = 0
"""


class Outcome(NamedTuple):
    steps: int
    total: int | None = None
    remarks: str = ""


def job_folder(path):
    folder = JobFolder(path)
    folder.steps.mkdir(parents=True)
    folder.scripts.mkdir()
    folder.write_control(0, 0, Stop.NO)
    return folder


def start(command, folder, paths=(), env=None, dry_run=False, **options):
    env = {"PYTHONPATH": os.pathsep.join(map(str, [*paths, TESTS.parent])), **(env or {})}
    launch = prepare(ts.Job(command, env=env), dry_run=dry_run)
    return subprocess.Popen(launch.argv, env=launch.env | {FOLDER_VARIABLE: str(folder.path)}, **options)


def outcome(folder):
    sample = StepReports(folder.steps).read(False)
    remarks = folder.remarks.read_text() if folder.remarks.exists() else ""
    return Outcome(sample.steps, sample.total_steps, remarks)


def write_scripts(path, setup, codes):
    for name, code in codes.items():
        (path / f"{name}.py").write_text(EVERY_STEP_REPORTED + setup + textwrap.dedent(code))
    return [path / f"{name}.py" for name in codes]


class Forked:
    """Runs each of some scripts in a fork of one process, which has imported the slow libraries."""

    def __init__(self, path, imports, setup, codes, **options):
        self._path = path
        command = [sys.executable, TESTS / "scripts/cases.py", imports, *write_scripts(path, setup, codes)]
        assert start(command, job_folder(path / "job"), cwd=path, **options).wait() == 0

    def output(self, name):
        """Return the last line that a script has printed. The script must have succeeded."""
        output = Path(self._path, name, "output").read_text()
        assert output.endswith("exit code 0\n"), output
        return output.strip().splitlines()[-2]

    def outcome(self, name):
        self.output(name)
        return outcome(JobFolder(self._path / name))
