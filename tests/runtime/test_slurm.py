"""Labs under Slurm. Only the first test has a real one. The others set the variables that it sets."""

import errno
import os
import subprocess
import sys
from types import SimpleNamespace

import loopback_slurm
import psutil
import pytest
from helpers import TESTS, rows, until

import tensorshare as ts
from tensorshare.cli import file_system
from tensorshare.core import files
from tensorshare.runtime import tenancy
from tensorshare.runtime.allocation import Allocation, Tenant
from tensorshare.runtime.hardware import booking

# This queues three jobs, of which the second waits for the file "go", and prints its lab.
SCRIPT = """if True:
    import os, tensorshare as ts
    lab = ts.Lab()
    line = "echo {n} $SLURM_JOB_ID $CUDA_VISIBLE_DEVICES >>$TALLY; [ {n} != 1 -o -e go ] || sleep 99"
    run = lab.run(ts.sweep(line, {"n": range(3)}), "dedicated", on_finish="echo $SLURM_JOB_ID >>finished")
    if os.path.exists("go"):
        run.wait()
    print(lab.path)
"""


@pytest.mark.skipif("TENSORSHARE_TEST_CLUSTERS" not in os.environ, reason="set TENSORSHARE_TEST_CLUSTERS=1")
@pytest.mark.timeout(900)
def test_on_a_real_slurm_that_is_cut_off_from_the_network(tmp_path):
    assert loopback_slurm.possible(), "This needs root, and Debian's slurm-wlm."
    paths = [TESTS, TESTS / "fakes", TESTS.parent / "scripts", *filter(None, [os.environ.get("PYTHONPATH")])]
    done = subprocess.run(
        [*loopback_slurm.ISOLATED, sys.executable, TESTS / "scripts/on_slurm.py", tmp_path],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))},
        capture_output=True,
        text=True,
        timeout=880,
        check=False,
    )
    assert "all is well" in done.stdout, done.stdout + done.stderr


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    """`enter(job)` moves this process into an allocation, or with None to a login node."""
    (squeue := tmp_path / "squeue").write_text(f"#!/bin/sh\nexec cat {tmp_path}/queue\n")
    squeue.chmod(0o700)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.chdir(tmp_path)

    def enter(job, others="", **more):
        (tmp_path / "queue").write_text(f"{job} RUNNING\n" * bool(job) + others)
        for name in [name for name in os.environ if name.startswith("SLURM")]:
            monkeypatch.delenv(name)
        given = {"JOB_ID": job, "JOB_NAME": "job.sh", "SUBMIT_DIR": tmp_path, **more} if job else {}
        for name, value in given.items():
            monkeypatch.setenv(f"SLURM_{name}", str(value))
            monkeypatch.setenv("SLURMD_NODENAME", f"node{job}")

    return enter


def test_each_allocation_has_a_lab_of_its_own_and_the_same_work_gets_the_same_again(slurm):
    def lab_of(job, others="", **more):
        slurm(job, others, **more)
        [path] = {ts.Lab().path for _ in range(2)}
        return path.name

    assert lab_of(1) == "job.sh"
    assert lab_of(2, "1 RUNNING\n") == "job.sh+2"
    assert lab_of(2, RESTART_COUNT=1) == "job.sh+2"
    assert lab_of(3, "2 PENDING\n") == "job.sh"
    assert lab_of(4, "2 PENDING\n3 SUSPENDED\n") == "job.sh+3"
    assert lab_of(5, ARRAY_TASK_ID=0) == "job.sh_0"
    assert lab_of(6, EXPORT_ENV="ALL,MODEL=a") != lab_of(7, EXPORT_ENV="ALL,MODEL=b") != "job.sh"
    assert lab_of(8, JOB_NAME="../a b/*") == "a-b"
    assert [path.name for path in booking.folder().iterdir()] == ["slurm-8-0-node8@"]


def test_with_no_squeue_a_lab_is_taken_over_only_once_it_is_silent(slurm, tmp_path, monkeypatch):
    slurm(1)
    tenant = Tenant.of(lab := ts.Lab().path)
    slurm(2)
    (tmp_path / "queue").unlink()
    assert tenancy.standing(lab, tenant, tenancy.job_states()) == "unsure"
    monkeypatch.setattr(tenancy, "SILENT_S", -1)
    assert ts.Lab().path == lab


def test_a_new_allocation_goes_on_with_what_is_not_done_on_its_own_gpu(
    slurm, fake_gpus, tmp_path, monkeypatch
):
    def allocation(job):
        slurm(job)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", str(job))
        done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines()

    fake_gpus([{"uuid": f"GPU-{n}", "bus": n} for n in range(3)])
    monkeypatch.setenv("PYTHONPATH", str(TESTS / "fakes"), prepend=os.pathsep)
    monkeypatch.setenv("TALLY", str(tally := tmp_path / "tally"))
    [path] = allocation(1)
    first = Allocation.of(os.environ)
    try:
        until(lambda: tally.exists() and len(tally.read_text().splitlines()) == 2)
        slurm(None, "1 RUNNING\n")
        [run] = (lab := ts.Lab(path)).runs()
        assert not run.finished
        with pytest.raises(ts.InputError, match="can only be read"):
            run.cancel()
        slurm(2, "1 RUNNING\n")
        with pytest.raises(ts.InputError, match="in use by Slurm job 1 on node1"):
            ts.Lab(path).run(ts.Job("true"))
    finally:
        slurm(None)
        monkeypatch.setattr(tenancy, "_GRACE_S", 0)
        for process in psutil.process_iter(["cmdline"]):  # The node dies, and no keeper has a last word.
            if any(word.startswith(path) for word in process.info["cmdline"] or ()):
                process.suspend()
        tenancy.end_processes(tmp_path / path, first)
    slurm(None)
    assert rows(ts.Lab(path).runs()[0]).state.tolist() == ["done", "interrupted", "interrupted"]
    (tmp_path / "go").touch()
    assert "2 queued, 1 skipped as done" in allocation(2)[0]
    assert tally.read_text().splitlines() == ["0 1 1", "1 1 1", "1 2 2", "2 2 2"]
    assert until(lambda: (tmp_path / "finished").exists() and (tmp_path / "finished").read_text()) == "2\n"
    slurm(None)
    until(lambda: rows(run).state.tolist() == ["done"] * 3)  # The visitor from before has followed.
    assert rows(run).device.str.startswith("cuda:0").all()
    assert not list(lab.path.glob("lab.sqlite-*"))


def test_a_script_that_comes_again_finds_its_runs_in_the_same_order(slurm, monkeypatch):
    monkeypatch.setattr("tensorshare.runtime.control.ensure_running", lambda lab: False)

    def script(job):
        slurm(job)
        lab = ts.Lab()
        for name in "aab":
            (run := lab.run(ts.Job("true", name))).add(ts.Job("false"))
            yield run.id, ts.Lab().runs()[-1].id

    assert list(script(1)) == list(script(2)) == [(1, 1), (2, 2), (3, 3)]


def test_a_lab_that_was_made_outside_slurm_stays_an_ordinary_one(slurm, tmp_path):
    slurm(None)
    ts.Lab("own")
    slurm(1)
    assert Tenant.of(ts.Lab("own").path) is None
    assert "not made under Slurm" in list(file_system.findings(tmp_path / "own"))[1].detail


@pytest.mark.parametrize(
    ("job", "kind", "state"),
    [
        (None, "ext4", "ok"),
        (None, "nfs4", "warning"),
        (None, "tmpfs", "warning"),
        (1, "nfs4", "ok"),
        (1, "ext4", "warning"),
    ],
)
def test_the_doctor_says_whether_a_lab_is_safe_on_its_file_system(
    slurm, tmp_path, monkeypatch, job, kind, state
):
    mounts = [("/", "xfs"), (str(tmp_path), "autofs"), (str(tmp_path), kind)]
    found = [SimpleNamespace(mountpoint=at, fstype=each) for at, each in mounts]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: found)
    slurm(job)
    finding = next(file_system.findings(ts.Lab("lab").path))
    assert (finding.state, finding.detail.partition(",")[0]) == (state, kind)


def test_the_doctor_finds_locks_that_fail_or_keep_nobody_out(tmp_path, monkeypatch):
    def as_on_lustre_without_flock(_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    for lock, words in ((as_on_lustre_without_flock, "not implemented"), (lambda _: None, "keep out")):
        monkeypatch.setattr(files, "hold_lock", lock)
        finding = next(file_system.findings(tmp_path))
        assert (finding.state, words in finding.detail) == ("fault", True)
    assert not list(tmp_path.iterdir())
