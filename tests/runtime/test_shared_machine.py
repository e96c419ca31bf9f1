"""On a machine that other people, and other labs, use too."""

import os
import stat
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import alive, process_of, profiled, python, records_with, rows, stepper, supervisor_of, until

import tensorshare as ts
from tensorshare.runtime.keeper.reports import StepReports
from tensorshare.scheduling.budget.ledger import Ledger

FOREIGN = [2**22 + 7, 2**30]  # no process has this id
A, B = {"uuid": "GPU-a"}, {"uuid": "GPU-b"}


def test_only_allowed_devices_are_used(fake_gpus, open_lab, monkeypatch):
    fake_gpus([A, B])
    monkeypatch.setenv("TENSORSHARE_ALLOWED_DEVICES", "GPU-b")
    assert open_lab(None).devices == ["cuda:1"]
    with pytest.raises(ts.DeviceError, match="cuda:0 is not allowed"):
        open_lab("cuda:0")


def test_a_script_that_parses_the_device_can_have_its_number(fake_gpus, open_lab, monkeypatch):
    fake_gpus([A, B | {"name": "Large"}])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-b")
    run = open_lab(None).run(
        ts.Job("echo $CUDA_DEVICE_ORDER $CUDA_VISIBLE_DEVICES", "job", device_as_number=True)
    )
    run.wait()
    assert run.logs("job") == "PCI_BUS_ID 1"


def test_jobs_keep_clear_of_other_peoples_and_say_why_they_wait(fake_gpus, open_lab, tmp_path):
    fake_gpus([A | {"processes": [FOREIGN], "busy_pct": 60}, B])
    assert rows(open_lab(None).run(ts.Job("true", "job")).wait()).device.job.startswith("cuda:1")
    run = open_lab("cuda:0").run(ts.Job("true", "job"))
    assert f"another program is on it (process {FOREIGN[0]})" in until(lambda: run.status().holds)[0]
    assert rows(run).state.job == "queued"
    bold = ts.Lab(tmp_path / "bold", "cuda:0", beside_others=True)
    assert rows(bold.run(ts.Job("true", "job")).wait(20)).state.job == "done"
    fake_gpus([A | {"processes": [[os.getpid(), 2**28]], "busy_pct": 0}, B])  # the user's own idle notebook
    assert rows(run.wait(20)).state.job == "done"


def test_no_id_from_nvml_or_from_an_old_file_is_signalled(fake_gpus, open_lab):
    with subprocess.Popen(["sleep", "60"]) as innocent:
        try:
            fake_gpus([A])
            run = (lab := open_lab(None)).run(stepper("job", 10**5))
            job = process_of(run, "job")
            fake_gpus([A | {"processes": [[innocent.pid, 2**30]]}])
            reports = lab.path / "jobs/1/steps"
            until(lambda: StepReports(reports).read(False).steps)
            (reports / str(innocent.pid)).write_bytes((reports / str(job.pid)).read_bytes())
            supervisor_of(lab).kill()
            job.parent().kill()
            (lab.path / "supervisor.lock").write_text(str(innocent.pid))
            run.cancel()
            assert not alive(job)
            assert os.waitpid(innocent.pid, os.WNOHANG | os.WUNTRACED) == (0, 0)
        finally:
            innocent.kill()


def test_a_disturbed_profile_is_discarded_and_taken_again(fake_gpus, open_lab):
    fake_gpus([A | {"busy_pct": 20}])
    lab = open_lab(None)
    with ThreadPoolExecutor(1) as pool:
        profiles = pool.submit(lab.profile, stepper("job", 10**5), seconds=1.5)
        pid = int(until(lambda: list(lab.path.glob("jobs/1/steps/*")))[0].name)
        fake_gpus([A | {"processes": [[pid, 2**30], FOREIGN], "busy_pct": 95}])
        until((lab.path / "jobs/2/launch.json").exists)
        assert lab.profiles(stepper("job")).to_frame().empty
        fake_gpus([A | {"busy_pct": 20}])
        assert rows(profiles.result()).busy_share.job == pytest.approx(0.2)


def test_disturbed_steps_time_neither_the_job_nor_its_pair():
    ledger = Ledger()
    for second in range(1, 30):
        ledger.disturbed = second > 20
        steps = 10 * second if second <= 20 else 200 + 3 * (second - 20)
        ledger.advance(second, "alone" if second <= 10 or second > 25 else "shared", steps, 0.1, second)
    assert (ledger.solo.step_s, ledger.shared.step_s) == pytest.approx((0.1, 0.1))


def test_two_labs_take_turns_at_a_device_even_if_a_supervisor_dies(open_lab):
    first, second = open_lab(folder="first"), open_lab(folder="second")
    held = first.run(stepper("holds", 10**5))
    process_of(held, "holds")
    supervisor_of(first).kill()
    waiting = second.run(ts.Job("true", "waits"), "blind")
    assert "another lab of yours" in until(lambda: waiting.status().holds)[0]
    time.sleep(0.5)
    assert rows(waiting).state.waits == "queued"
    held.cancel()
    assert rows(waiting.wait(20)).state.waits == "done"


def test_a_new_driver_makes_profiles_stale(fake_gpus, open_lab, monkeypatch):
    fake_gpus([A])
    job = profiled(open_lab(None), "job")
    assert len(open_lab(None).profiles(job).to_frame()) == 1
    monkeypatch.setenv("FAKE_DRIVER", "570.2")
    assert open_lab(None).profiles(job).to_frame().empty


def test_a_cpu_bottleneck_is_named(fake_gpus, open_lab):
    fake_gpus([A])
    lab = open_lab(None)
    [reason] = lab.select_pairs([profiled(lab, name, 0.1, host_share=0.9) for name in "ab"]).to_frame().reason
    assert "the CPU is the bottleneck, since they want 180% of its cores" in reason


def test_the_lab_is_private_and_a_printed_secret_is_in_no_record(open_lab, tmp_path, monkeypatch):
    (tmp_path / "lab").mkdir(0o755)
    monkeypatch.setenv("HF_TOKEN", "hf_hunter2_inherited")
    env = {
        "DATABASE": "postgres://me:hunter2_in_url@db/x",
        "WANDB_API_KEY": "hunter2_given",
        "SORT_KEY": "val_loss",
    }
    code = f"import os; exit(' '.join(map(os.getenv, {['HF_TOKEN', *env]})))"
    lab = open_lab()
    report = lab.run(python(code, env=env, retries=1)).wait()
    assert rows(report).error.job.endswith(f"{'*' * 20} postgres://me:{'*' * 14}@db/x {'*' * 13} val_loss")
    until(lambda: not list(lab.path.glob("jobs/*/launch.json")))
    assert not records_with(lab, b"hunter2")
    assert not [path for path in (lab.path, *lab.path.iterdir()) if stat.S_IMODE(path.stat().st_mode) & 0o077]
