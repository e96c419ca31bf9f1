"""What keeps keepers small and polls cheap. benchmarks/ has the figures."""

import os
import signal
import subprocess
import sys
import time

import pytest
from helpers import python, until
from on_device import Jobs

from tensorshare.runtime.keeper import process_tree
from tensorshare.runtime.keeper.folder import JobFolder
from tensorshare.runtime.keeper.process_tree import Process, ProcessTree


@pytest.fixture
def device(tmp_path, monkeypatch):
    """A device with jobs 1 and 2 on it, whose keepers log what they import."""
    job = python("import time; time.sleep(60)", env={"PYTHONPROFILEIMPORTTIME": ""})
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    with Jobs(tmp_path) as jobs:
        jobs.start(job), jobs.start(job)
        until(
            lambda: all(sample.usage for sample in jobs.device.poll(time.monotonic(), [1, 2]).jobs.values())
        )
        yield jobs.device


def test_a_keeper_loads_nothing_large_to_start_pause_and_end_its_job(device, tmp_path):
    device.stop(1, time.monotonic(), abruptly=True)
    until(lambda: 1 not in device.poll(time.monotonic()).jobs)
    loaded = {line.split()[-1] for line in JobFolder.of(tmp_path, 1).log.read_text().splitlines()}
    assert "tensorshare.runtime.keeper.folder" in loaded
    assert not loaded & {"psutil", "dataclasses", "hashlib", "shutil", "pickle", "site"}


def test_only_a_detailed_job_is_read_often(device):
    def read(now):
        return [job for job, sample in device.poll(now, [1]).jobs.items() if sample.usage]

    began = time.monotonic() + 1000
    assert [read(began + s) for s in (0, 0.1, 0.3, 0.4, 0.6, 1000)] == [[1, 2], [], [1], [], [1], [1, 2]]


def test_the_process_tree_follows_changes_and_reads_no_process_twice(monkeypatch):
    tree, command = ProcessTree().refresh(), ["sh", "-c", '"$0" -c "print(); input()"; true', sys.executable]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env={"A": "b=c"}) as shell:
        shell.stdout.readline()
        [child] = tree.refresh().children(shell.pid)
        assert {Process.of(shell.pid), child} <= set(tree.descendants(os.getpid()))
        assert child.environ()["A"] == "b=c"
        assert not child._replace(started=child.started - 1).send_signal(signal.SIGKILL)

        read, stat = [], process_tree._stat
        monkeypatch.setattr(process_tree, "_stat", lambda pid: read.append(pid) or stat(pid))
        shell.kill()
        shell.wait()
        assert tree.refresh().children(shell.pid) == []
        assert (child.pid in read, os.getpid() in read, child.is_alive()) == (True, False, True)
    until(lambda: not child.is_alive())
