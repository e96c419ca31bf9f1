"""The devices of jobs that are added to an earlier run."""

import pytest
from helpers import rows

import tensorshare as ts


def job(name, line="true"):
    return ts.Job(f"echo $CUDA_VISIBLE_DEVICES; {line}", name)


def test_an_added_job_runs_only_on_a_device_that_its_caller_has(fake_gpus, open_lab, tmp_path, monkeypatch):
    fake_gpus([{"uuid": f"GPU-{n}", "bus": n} for n in range(3)])
    open_lab(["cuda:1"]).run(job("first"), name="r").wait()
    open_lab(None).run(job("not chosen"), name="r").wait()
    open_lab(["cuda:2"]).run(job("chosen", f"[ -e {tmp_path}/go ]"), name="r").wait()
    (tmp_path / "go").touch()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    (run := open_lab(None).runs()["r"]).retry()
    assert set(rows(report := run.wait()).state) == {"done"}
    assert [run.logs(name) for name in ("first", "not chosen", "chosen")] == ["1", "1", "0"]
    assert report.stays().device.str.partition(",")[0].tolist() == ["cuda:1", "cuda:1", "cuda:0"]
    assert run.show("first").device.startswith("cuda:1")


def test_a_run_that_is_under_way_keeps_its_devices_and_refuses_a_caller_without_them(fake_gpus, open_lab):
    fake_gpus([{"uuid": f"GPU-{n}", "bus": n} for n in range(2)])
    run = open_lab(["cuda:1"]).run(job("first", "sleep 99"), name="r")
    with pytest.raises(ts.InputError, match=r"under way on other devices \(cuda:1\)"):
        open_lab(["cuda:0"]).run(job("refused"), name="r")
    open_lab(["cuda:0", "cuda:1"]).run(job("second"), name="r")
    assert (run.devices, list(rows(run).index)) == (["cuda:1"], ["first", "second"])
