"""In a container and under MIG, where NVML and the kernel tell less than the whole truth."""

import itertools
import os
import signal
import subprocess
import time

import psutil
import pytest
from helpers import profiled, rows, stepper, until

import tensorshare as ts
from tensorshare.runtime.hardware import cgroups, host, local
from tensorshare.runtime.hardware.discovery import find_devices, open_device
from tensorshare.runtime.hardware.foreign_processes import QUIET_S, ForeignProcesses
from tensorshare.runtime.hardware.job_monitor import HostUse
from tensorshare.runtime.keeper.process import JobProcess

A = {"uuid": "GPU-a"}
SLICES = [A | {"mig": True}, *({"uuid": f"MIG-{n}", "parent": "GPU-a", "total_mib": 5000} for n in (1, 2))]
ON_THE_HOST = 2**22 + 7  # No process here has this id.
NO_PERMISSION = 4
MIB = 2**20

# Each layout has the process's groups, its mounts, and their files, as the kernel's documentation gives them.
# All allow 1.5 cores and 1,000 MiB, of which 400 are in use and 100 more hold cached files.
LAYOUTS = {
    "version 2, in a container": (
        "0::/\n",
        "30 25 0:26 / {mount} rw,nosuid shared:4 - cgroup2 cgroup2 rw\n",
        {
            "cpu.max": "150000 100000",
            "memory.max": 1000 * MIB,
            "memory.high": "max",
            "memory.current": 500 * MIB,
            "memory.stat": f"anon {400 * MIB}\nactive_file {60 * MIB}\ninactive_file {40 * MIB}",
        },
    ),
    "version 2, limited further up, as under Slurm": (
        "0::/job_7/step_0\n",
        "30 25 0:26 / {mount} rw - cgroup2 cgroup2 rw\n",
        {
            "job_7/step_0/cpu.max": "max 100000",
            "job_7/step_0/memory.max": "max",
            "job_7/step_0/memory.current": 5 * MIB,
            "job_7/cpu.max": "75000 50000",
            "job_7/memory.max": 1000 * MIB,
            "job_7/memory.current": 500 * MIB,
            "job_7/memory.stat": f"inactive_file {100 * MIB}",
        },
    ),
    "version 1, in a container": (
        "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n1:cpuset:/\n",
        "37 36 0:33 /docker/abc {mount}/cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
        "40 36 0:36 /docker/abc {mount}/memory rw - cgroup cgroup rw,memory\n",
        {
            "cpu/cpu.cfs_quota_us": 150000,
            "cpu/cpu.cfs_period_us": 100000,
            "memory/memory.limit_in_bytes": 1000 * MIB,
            "memory/memory.usage_in_bytes": 500 * MIB,
            "memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {100 * MIB}",
        },
    ),
}


@pytest.fixture
def confine(tmp_path, monkeypatch):
    """Call it with a layout, to put this process in such groups on a machine of 64 cores."""

    def apply(groups, mounts, files):
        mount = tmp_path / "groups"
        for name, content in files.items():
            (mount / name).parent.mkdir(parents=True, exist_ok=True)
            (mount / name).write_text(f"{content}\n")
        (tmp_path / "cgroup").write_text(groups)
        (tmp_path / "mountinfo").write_text(
            "22 1 8:1 / / rw - ext4 /dev/sda rw\n" + mounts.format(mount=mount)
        )
        monkeypatch.setattr(cgroups, "PROCESS", tmp_path)
        monkeypatch.setattr(host, "host_cores", lambda: list(range(64)))

    return apply


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_groups_limits_bound_threads_host_share_and_memory(confine, fake_gpus, tmp_path, layout):
    confine(*LAYOUTS[layout])
    fake_gpus([A])
    gpu, core = (open_device(find_devices(name)[0], tmp_path) for name in ("cuda:0", "cpu:0"))
    assert gpu.environment()[0]["OMP_NUM_THREADS"] == "1"
    assert gpu.usage(HostUse(0, 1, frozenset(), 1.2, None, []), alone=True).host_share == pytest.approx(0.8)
    assert (core.free_mib(), gpu.poll(time.monotonic()).host_mib) == (600, 600)
    assert host.host_memory({}) == (400, 0, 1000)


def test_a_group_without_limits_leaves_the_whole_machine(confine):
    groups, mounts, files = LAYOUTS["version 1, in a container"]
    confine(
        groups, mounts, files | {"cpu/cpu.cfs_quota_us": -1, "memory/memory.limit_in_bytes": 2**63 - 4096}
    )
    assert host.usable_cores() == 64
    assert cgroups.within_limits(cgroups.Memory(8000, 7000)) == (8000, 7000)


def test_a_job_that_takes_its_whole_quota_is_fully_busy(confine, tmp_path):
    confine(*LAYOUTS["version 2, in a container"][:2], {"cpu.max": "50000 100000"})
    core = open_device(find_devices("cpu:0")[0], tmp_path)
    assert core.usage(HostUse(0, 1, frozenset(), 0.5, None, []), alone=True).busy_share == 1


def test_jobs_on_a_gpu_share_only_if_host_memory_holds_both(fake_gpus, open_lab):
    fake_gpus([A])
    lab = open_lab(None)
    lab.profile(job := stepper("measured", 1000, mib=200), seconds=0.5)
    assert (
        200 < lab._store.measurements.predictor().profile("Fake GPU", job.profile_key).host_memory_mib < 300
    )
    key = profiled(lab, "large", 0.1, host_memory_mib=0.6 * host.host_memory({})[2]).workload
    jobs = [stepper(name, 20, workload=key, max_slowdown=10) for name in "ab"]
    assert lab.select_pairs(jobs).to_frame().reason[0].startswith("host memory: ")
    assert rows(lab.run(jobs).wait()).partners.tolist() == [[], []]


def test_an_idle_notebook_with_a_hosts_process_id_lets_the_queue_go_on(fake_gpus, open_lab):
    notebook = A | {"processes": [[ON_THE_HOST, 600 * MIB]]}
    fake_gpus([notebook | {"busy_pct": 80}])
    run = open_lab(None).run([ts.Job("true", name) for name in "ab"])
    assert "another program is on it" in until(lambda: run.status().holds)[0]
    fake_gpus([notebook])
    assert rows(run.wait(30)).state.tolist() == ["done", "done"]


def test_a_process_of_unknown_owner_counts_until_it_has_been_quiet():
    foreign = ForeignProcesses()
    looks = [(0, ()), (QUIET_S - 1, [ON_THE_HOST]), (QUIET_S + 1, ()), (2 * QUIET_S, ()), (99, [ON_THE_HOST])]
    held = [bool(foreign.in_the_way({ON_THE_HOST: 600}, (), working, now)) for now, working in looks]
    assert held == [True, True, True, False, True]


@pytest.mark.parametrize(
    ("mib", "age_s", "more", "held"),
    [
        pytest.param(9000, 9999, [], [True, True], id="a notebook with a model"),
        pytest.param(None, 9999, [], [True, True], id="unknown memory"),
        pytest.param(400, 0, [], [True, True], id="a job that is starting"),
        pytest.param(400, 9999, [], [True, False], id="a daemon with a bare context"),
        pytest.param(2000, 0, ["graphics"], [False, False], id="a desktop"),
        pytest.param(2000, 0, ["graphics", "samples"], [True, True], id="a busy renderer"),
    ],
)
def test_when_another_users_process_counts(fake_gpus, tmp_path, monkeypatch, mib, age_s, more, held):
    listed = [[os.getpid(), mib and mib * MIB]]
    lists = {"graphics": listed, "samples": [[os.getpid(), 60]]}
    fake_gpus([A | {"processes": listed} | {name: lists[name] for name in more}])
    gpu, another = open_device(find_devices(None)[0], tmp_path), os.getuid() + 1
    monkeypatch.setattr(os, "getuid", lambda: another)
    monkeypatch.setattr(psutil.Process, "create_time", lambda _: time.time() - age_s)
    assert [bool(gpu.others((), True, now)) for now in (0, 2 * QUIET_S)] == held


def test_a_long_job_stays_ours_however_many_processes_come_and_go(fake_gpus, tmp_path, monkeypatch):
    """Its loader starts workers at each epoch. A second process on the card becomes ours in epoch 10."""
    old, new, workers = os.getpid(), os.getppid(), itertools.count(ON_THE_HOST)
    fake_gpus([A | {"processes": [[old, MIB], [new, MIB]], "samples": [[old, 50], [new, 50]]}])
    gpu = open_device(find_devices(None)[0], tmp_path)
    gpu.adopt(1)
    monkeypatch.setattr(JobProcess, "_exit", lambda *_: None)
    for epoch in range(30):
        pids = frozenset([old, *[new] * (epoch >= 10), *itertools.islice(workers, 100)])
        monkeypatch.setattr(local, "taken_by", lambda _, pids=pids: host.Taken(pids, 0.0, 0.0))
        assert gpu.poll(1000.0 * epoch).disturbed == (epoch < 10)


def test_on_a_slice_the_users_own_process_counts_only_while_it_uses_the_cpu(fake_gpus, open_lab):
    with subprocess.Popen(["sh", "-c", "while :; do :; done"]) as notebook:
        try:
            fake_gpus([SLICES[0], SLICES[1] | {"processes": [[notebook.pid, 600 * MIB]]}])
            run = open_lab(None).run(ts.Job("true", "job"))
            assert "another program is on it" in until(lambda: run.status().holds)[0]
            notebook.send_signal(signal.SIGSTOP)
            assert rows(run.wait(20)).state.job == "done"
        finally:
            notebook.kill()


def test_a_card_with_mig_offers_its_slices_and_the_other_cards_keep_their_numbers(fake_gpus, monkeypatch):
    fake_gpus([*SLICES, {"uuid": "GPU-b"}])
    assert [(d.name, d.address) for d in find_devices(None)] == [
        ("cuda:0", "MIG-1"),
        ("cuda:1", "GPU-b"),
        ("cuda:2", "MIG-2"),
    ]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert [d.address for d in find_devices(None)] == ["MIG-1"]


def test_memory_that_may_not_be_read_is_unknown_and_not_the_hosts(fake_gpus, open_lab):
    fake_gpus([A | {"errors": {"MemoryInfo": NO_PERMISSION}}])
    lab = open_lab(None)
    assert "host memory" not in repr(lab)
    assert lab.usage(0.01).to_frame().total_memory_mib.isna().all()
    jobs = [profiled(lab, name, 0.1) for name in "ab"]
    assert lab.select_pairs(jobs).to_frame().reason[0] == "the device's free memory is unknown"
    assert rows(lab.run(jobs).wait()).partners.tolist() == [[], []]
