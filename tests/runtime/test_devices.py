"""One contract for every kind of device, and the NVIDIA path on a fake NVML."""

import ast
import os
import subprocess
import sys
import time

import pandas
import pytest
from helpers import TESTS, python, rows, stepper, until
from on_device import Jobs

import tensorshare as ts
from tensorshare.runtime.hardware.discovery import find_devices, open_device
from tensorshare.runtime.hardware.job_monitor import HostUse
from tensorshare.runtime.keeper.process import LEASE_S

A, B, C = "GPU-aaaa-1111", "GPU-bbbb-2222", "GPU-bbcc-3333"
NOT_SUPPORTED, LOST = 3, 15


@pytest.mark.parametrize("name", ["cpu:0", "cuda:0"])
def test_a_device_starts_pauses_resumes_and_stops_a_job(name, fake_gpus, tmp_path):
    fake_gpus([{"uuid": A}])
    with Jobs(tmp_path, name) as jobs:
        job = jobs.start(stepper("job", 3000))
        until(lambda: job.poll().steps > 2)
        job.set_paused(True)
        until(lambda: job.poll().standing_still)
        steps, past_a_lease = job.poll().steps, time.monotonic() + LEASE_S + 0.5  # Each poll renews it.
        until(lambda: job.poll().steps != steps or time.monotonic() > past_a_lease)
        assert job.poll().steps == steps
        job.set_paused(False)
        until(lambda: job.poll().steps > steps)
        assert job.end().code == -15
        assert jobs.poll() == {}


def test_the_fake_has_only_names_and_codes_that_the_real_nvml_has():
    checks = []
    for node in ast.parse((TESTS / "fakes" / "pynvml.py").read_text()).body:
        if isinstance(node, ast.FunctionDef) and node.name.startswith("nvml"):
            checks.append(f"assert callable({node.name})")
        elif isinstance(node, ast.Assign) and node.targets[0].id.startswith("NVML"):
            checks.append(f"assert {node.targets[0].id} == {node.value.value}")
    assert len(checks) > 10
    subprocess.run([sys.executable, "-c", "\n".join(["from pynvml import *", *checks])], check=True)


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        (None, [A, B, C]),
        ("2,0", [C, A]),
        (f"{B}, 0", [B, A]),
        ("GPU-bbc", [C]),
        ("GPU-bb", []),  # ambiguous
        ("MIG-1234", ["MIG-1234"]),
        ("0,2,-1,1", [A, C]),
        ("", []),
        ("-1", []),
        ("7", []),
    ],
)
def test_cuda_visible_devices_is_obeyed(fake_gpus, monkeypatch, setting, expected):
    fake_gpus([{"uuid": uuid} for uuid in (A, B, C, "MIG-1234")])
    if setting is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
    devices = find_devices(None)
    assert [device.address for device in devices if device.core is None] == expected
    assert [device.name for device in devices] == ([f"cuda:{n}" for n in range(len(expected))] or ["cpu:0"])


def test_numbers_for_unlike_cards_draw_a_warning(fake_gpus, monkeypatch):
    fake_gpus([{"uuid": A, "name": "Small"}, {"uuid": B, "name": "Large"}])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)
    with pytest.warns(UserWarning, match="CUDA_DEVICE_ORDER"):
        assert find_devices(None)[0].kind == "Large"


def test_with_no_driver_the_lab_is_a_cpu_core_and_says_why(fake_gpus, open_lab):
    fake_gpus(None)
    assert "cpu:0: CPU core" in repr(open_lab(None))
    assert "Driver Not Loaded" in repr(open_lab(None))
    with pytest.raises(ts.DeviceError, match="Driver Not Loaded"):
        open_lab(["cuda:0"])


def test_a_job_lands_on_the_booked_card_whatever_it_asks_for(fake_gpus, open_lab):
    fake_gpus([{"uuid": A}, {"uuid": B}])
    job = python("import os; print(os.environ['CUDA_VISIBLE_DEVICES'])", env={"CUDA_VISIBLE_DEVICES": "0"})
    with pytest.warns(UserWarning, match="ignored"):
        run = open_lab(["cuda:1"]).run(job)
    assert rows(run.wait()).device.job == "cuda:1, Fake GPU"
    assert run.logs("job") == "1"


def test_gpu_jobs_are_profiled_by_nvml_and_paired_only_if_they_fit(fake_gpus, open_lab):
    fake_gpus([{"uuid": A, "busy_pct": 30, "total_mib": 16000, "used_mib": 4000}])
    lab = open_lab(None)
    jobs = [
        stepper(name, 10**5, env={"FAKE_GPU_MIB": mib})
        for name, mib in (("big", 9000), ("a", 3000), ("b", 3000))
    ]
    profiles = rows(lab.profile(jobs, seconds=0.5))
    assert profiles.busy_share.tolist() == pytest.approx([0.3] * 3)
    assert profiles.peak_memory_mib.tolist() == [9000, 3000, 3000]
    pairs = lab.select_pairs(jobs)
    assert pairs.pairs == [("a", "b")]
    assert pairs.to_frame().reason[1] == "memory: 13,200 MiB with headroom, 12,000 MiB free"
    run = lab.run(jobs[1:])
    until(lambda: rows(run).partners.tolist() == [["b"], ["a"]])
    assert set(open_lab(["cpu:0"]).predict(jobs).to_frame().source) == {"unknown"}


def test_each_kind_of_card_gets_its_own_profile_and_a_missing_counter_is_not_idle(fake_gpus, open_lab):
    sliced = {"uuid": B, "name": "Sliced", "errors": {"UtilizationRates": NOT_SUPPORTED}}
    fake_gpus([{"uuid": A, "busy_pct": 20}, sliced])
    lab, jobs = open_lab(None), [stepper(name, 5000, workload="w") for name in "ab"]
    busy = lab.profile(jobs[0], seconds=1.5).to_frame().set_index("device").busy_share
    assert busy["Fake GPU"] == pytest.approx(0.2)
    assert pandas.isna(busy["Sliced"])
    assert set(lab.predict(jobs).to_frame().source) == {"predicted"}
    assert set(lab.predict(jobs, device="cuda:1").to_frame().source) == {"unknown"}


@pytest.mark.parametrize(
    ("card", "reported", "alone", "memory_mib", "note"),
    [
        ({"processes": [[7, 2**30], [8, 2**33]]}, [900], False, 1024, ""),
        ({"processes": [[7, 2**30]]}, [5000], False, 5800, ""),  # a peak between two readings
        ({"processes": [[7, None]]}, [900], False, 1700, "attribution is unavailable"),
        ({"processes": [[7, 2**64 - 1]]}, [900], False, 1700, "attribution is unavailable"),
        (
            {"processes": [[os.getpid(), 2**33]], "used_mib": 8500},
            [],
            True,
            8500,
            "what the card has gained since idle",
        ),
        ({"processes": [], "used_mib": 8500}, [], False, None, "attribution is unavailable"),
        ({"errors": {"MemoryInfo": NOT_SUPPORTED}}, [900], True, 2000, "host memory is the pool"),
    ],
)
def test_a_jobs_gpu_memory_comes_from_the_best_source_at_hand(
    fake_gpus, tmp_path, card, reported, alone, memory_mib, note
):
    fake_gpus([{"uuid": A} | card])
    device = open_device(find_devices(None)[0], tmp_path)
    usage = device.usage(HostUse(0, 1, frozenset({7}), 1.0, 300.0, reported), alone)
    assert usage.memory_mib == memory_mib
    assert note in usage.note if note else not usage.note
    assert device.free_mib() > 0


def test_a_lost_gpu_raises_and_its_work_goes_to_the_others(fake_gpus, open_lab):
    fake_gpus([{"uuid": A}, {"uuid": B}])
    both, only_lost = open_lab(None), open_lab(["cuda:0"])
    fake_gpus([{"uuid": A, "errors": {"MemoryInfo": LOST}}, {"uuid": B}])
    jobs = [python("pass", name) for name in "ab"]
    with pytest.raises(ts.DeviceError, match="GPU is lost"):
        only_lost.select_pairs(jobs)
    assert rows(both.run(jobs).wait()).device.tolist() == ["cuda:1, Fake GPU"] * 2
    with pytest.warns(UserWarning, match="GPU 0 is left out"):
        assert open_lab(None).devices == ["cuda:1"]


def test_a_card_in_exclusive_mode_is_never_shared(fake_gpus, open_lab):
    fake_gpus([{"uuid": A, "exclusive": True}])
    lab, jobs = open_lab(None), [stepper(name, 10) for name in "ab"]
    assert lab.select_pairs(jobs).to_frame().reason[0] == "cuda:0 is in exclusive compute mode"
    assert rows(lab.run(jobs, "blind").wait()).partners.tolist() == [[], []]
