"""What a job is measured to need of memory, and how a failure for want of it is recognised."""

import subprocess
import sys
import tempfile
import time

import pytest
from helpers import python, rows, until
from on_device import Jobs

from tensorshare.cli import doctor
from tensorshare.core.device import Exit
from tensorshare.runtime.hardware import cgroups, footprint
from tensorshare.runtime.hardware.shortages import DYING_S, Shortages
from tensorshare.runtime.keeper.folder import JobFolder

A = {"uuid": "GPU-a"}
# Three workers share 100 MiB with the script. Each has 30 MiB of its own, and 8 MiB wait in its queue. The
# script holds a batch of 16 MiB, and maps a data set that is not the job's.
FORKS = """if True:
    import mmap, os, sys, time
    def segment(mib, name=None):
        descriptor = os.open(path := name or f"/dev/shm/torch_{os.getpid()}_1_0", os.O_RDWR | os.O_CREAT)
        name or os.unlink(path)
        os.posix_fallocate(descriptor, 0, mib << 20)
        return descriptor
    shared = b"x" * (100 << 20)
    for _ in range(3):
        if not os.fork():
            own, queued = b"y" * (30 << 20), segment(8)
            time.sleep(600)
    batch, data = mmap.mmap(segment(16), 0), mmap.mmap(segment(4, os.environ["DATA"]), 0)
    batch.write(bytes(16 << 20))
    time.sleep(600)
"""
LOADER = """if True:
    import torch
    for _ in torch.utils.data.DataLoader([torch.zeros(4 << 20)] * 8, batch_size=2, num_workers=1): pass
"""
CONVOLVES = """if True:
    import time, torch, tensorshare as ts
    torch.backends.cudnn.benchmark = True
    model, ballast = torch.nn.Conv2d(1, 1, 3).cuda(), torch.zeros(100 << 20, dtype=torch.uint8, device="cuda")
    for step in range(80):
        model(torch.zeros(2 + (step > 15), 1, 8, 8, device="cuda")), time.sleep(0.01), ts.step()
"""


def test_all_processes_count_and_each_page_once(fake_gpus, tmp_path):
    fake_gpus([A])
    with tempfile.NamedTemporaryFile(dir=footprint.SHM) as data, Jobs(tmp_path, "cuda:0") as jobs:
        job = jobs.start(python(FORKS, env={"DATA": data.name}))

        def measured():
            usage = jobs.device.poll(time.monotonic(), [job.number]).jobs[job.number].usage
            return usage and usage.shm_mib == 3 * 8 + 16 and usage.host_memory_mib > 230 and usage

        assert until(measured).host_memory_mib < 270  # The resident sizes add up to over 500 MiB.


def test_a_real_loader_that_fills_shared_memory_is_recognised(tmp_path):
    confined = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=8m none /dev/shm && exec "$@"', "sh"]
    if subprocess.run([*confined, "true"], capture_output=True).returncode:
        pytest.skip("needs user namespaces")
    with (folder := JobFolder(tmp_path)).log.open("w") as log:
        code = subprocess.run([*confined, sys.executable, "-c", LOADER], stderr=log).returncode
    assert Shortages().applied_to(Exit(0, code), folder, False, 0).explained == "ran out of shared memory"


BUS_ERROR = (
    "RuntimeError: DataLoader worker (pid 7) is killed by signal: Bus error. It is possible that "
    "dataloader's workers are out of shared memory. Please try to raise your shared memory limit."
)
NO_ENGINE = "RuntimeError: FIND was unable to find an engine to execute this computation"


@pytest.mark.parametrize(
    ("code", "log", "had_company", "killed_s_ago", "explained"),
    [
        (1, BUS_ERROR, False, None, "ran out of shared memory"),
        (-9, "", False, 1, "ran out of host memory"),
        (137, "", False, 1, "ran out of host memory"),
        (1, "DataLoader worker (pid 7) is killed by signal: Killed. ", False, 1, "ran out of host memory"),
        (-9, "", False, None, "was killed by SIGKILL"),
        (-9, "", False, 2 * DYING_S, "was killed by SIGKILL"),
        (1, "ValueError", True, 1, "exited with code 1"),
        (1, NO_ENGINE, True, None, "ran out of memory"),
        (1, NO_ENGINE, False, None, "exited with code 1"),
    ],
)
def test_other_shortages(tmp_path, monkeypatch, code, log, had_company, killed_s_ago, explained):
    monkeypatch.setattr(cgroups, "PROCESS", tmp_path)
    monkeypatch.setattr(cgroups, "VMSTAT", counts := tmp_path / "vmstat")
    counts.write_text("pgfault 9\noom_kill 3\n")
    shortages, folder = Shortages(), JobFolder(tmp_path)
    folder.log.write_text(log)
    if killed_s_ago:
        counts.write_text("pgfault 9\noom_kill 4\n")
        shortages.watch(100 - killed_s_ago)
    assert shortages.applied_to(Exit(100, code), folder, had_company, 100).explained == explained


def test_cudnns_trials_are_no_part_of_the_peak(fake_cuda, open_lab):
    """They take 10,000 MiB at the first step, and again for a new shape."""
    fake_cuda([A | {"workspace_mib": 20_000, "find_s": 0.4}])
    lab, job = open_lab(None), python(CONVOLVES)
    assert rows(lab.run(job).wait()).state.job == "done"
    assert 600 < rows(lab.profiles(job)).peak_memory_mib.job < 1000


def test_memory_that_a_job_has_given_back_is_not_available_twice(fake_gpus, tmp_path):
    """Others hold 6,000 MiB. The job holds 1,000, after a peak of 8,000."""
    fake_gpus([A | {"used_mib": 6000}])
    code = """if True:
        import time, tensorshare as ts
        from _tensorshare._tensorshare_cuda import cards
        cards.peak_mib = 8000.0
        while True: time.sleep(0.02), ts.step()
    """
    with Jobs(tmp_path, "cuda:0") as jobs:
        job = jobs.start(python(code, env={"FAKE_GPU_MIB": 1000}))

        def after_the_peak():
            sample = jobs.device.poll(time.monotonic(), [job.number])
            return (usage := sample.jobs[job.number].usage) and (usage.memory_mib or 0) > 8000 and sample

        assert until(after_the_peak).memory_mib == 10_000


@pytest.mark.parametrize(
    ("total_mib", "state", "words"),
    [(64, "warning", "only 64 MiB free"), (8192, "ok", "8.0 GiB free"), (0, "ok", "no limit")],
)
def test_the_doctor_checks_shared_memory(monkeypatch, total_mib, state, words):
    usage = (total_mib << 20, 0, total_mib << 20)
    monkeypatch.setattr(footprint.shutil, "disk_usage", lambda _: usage)
    finding = doctor._shared_memory()
    assert (finding.state, words in finding.detail) == (state, True)
