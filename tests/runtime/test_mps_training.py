"""A lab whose training jobs run under MPS, on a fake NVML and a fake control program."""

import json
import shutil
import sys
import time
from dataclasses import replace

import pytest
from helpers import STEPPER, process_of, python, rows, stepper, supervisor_of, until
from on_device import Jobs
from test_mps import client as client
from test_mps import fake_mps as fake_mps

import tensorshare as ts
from tensorshare.cli import doctor, main
from tensorshare.core.device import Exit, JobSample
from tensorshare.runtime.hardware.discovery import find_devices, open_device, under_mps
from tensorshare.runtime.hardware.gpu import BY_GPM
from tensorshare.runtime.hardware.job_monitor import HostUse
from tensorshare.runtime.keeper.folder import JobFolder
from tensorshare.runtime.mps.attachment import PATIENCE_S, Attachment
from tensorshare.runtime.mps.daemon import CONTROL, PIPE_VARIABLE, private_folder

CARD, ON_GPU, MISSING = {"uuid": "GPU-a"}, {"FAKE_GPU_MIB": 100}, "was not found among the clients of MPS"


@pytest.fixture
def labs(open_lab, fake_gpus, fake_mps):
    """One folder, opened with MPS and without."""
    fake_gpus([CARD])
    return open_lab(["cuda:0"], mps=True), open_lab(["cuda:0"])


def endless(name, tmp_path):
    return stepper(name, 1, env=ON_GPU, declare=False, until=tmp_path / "end")


def test_what_is_measured_under_mps_is_kept_apart(labs, fake_gpus, fake_mps):
    fake_gpus([CARD | {"busy_pct": 90, "sm_pct": 20}])
    (lab, plain), jobs = labs, [stepper(name, 10_000, env=ON_GPU) for name in "ab"]
    profile = rows(lab.profile(jobs, seconds=0.5)).loc["a"]
    assert (profile.device, profile.busy_share) == ("Fake GPU under MPS", pytest.approx(0.18))
    assert BY_GPM in profile.note
    lab.measure_pairs(jobs, seconds=1.5)
    assert set(lab.predict(jobs).to_frame().source) == {"measured"}
    assert set(plain.predict(jobs).to_frame().source) == {"unknown"}
    assert fake_mps().count("start GPU-a") == fake_mps().count("quit") == 3
    assert rows(plain.profile(jobs[0], seconds=0.5)).busy_share.a == pytest.approx(0.9)
    assert fake_mps().count("start GPU-a") == 3


def test_jobs_that_start_at_once_share_one_daemon_until_the_last_has_ended(
    fake_gpus, fake_mps, tmp_path, monkeypatch
):
    fake_gpus([CARD])
    monkeypatch.setenv("FAKE_MPS", "slow")
    with Jobs(tmp_path, under_mps(find_devices(None))[0]) as jobs:
        first, *others = started = [jobs.start(endless("job", tmp_path)) for _ in range(5)]
        until(lambda: all(sample.steps for sample in jobs.poll().values()), 60)
        assert first.end().code == -15
        assert "quit" not in fake_mps()
        (tmp_path / "end").touch()
        assert [job.wait().exit.code for job in others] == [0] * 4
        assert [job.poll().doubt for job in started] == [None] * 5
    assert [line for line in fake_mps() if "terminate" not in line] == ["start GPU-a", "quit"]


def test_a_job_that_has_not_attached_teaches_nothing_and_is_named(labs):
    lab, line = labs[0], f"{sys.executable} {STEPPER} --steps 100"
    jobs = [
        ts.Job(f"exec env -u {PIPE_VARIABLE} {line}", "outside", env=ON_GPU),
        ts.Job(
            f"{line} --until $TENSORSHARE_JOB_DIR/{JobFolder(lab.path).mps_server.name}", "inside", env=ON_GPU
        ),
    ]
    report = lab.run(jobs, "dedicated").wait(60)
    assert rows(report).steps_done.outside == 100 <= rows(report).steps_done.inside
    assert [note.split()[0] for note in report.notes if MISSING in note] == ["outside"]
    assert rows(lab.profiles(jobs)).index.tolist() == ["inside"]
    # This profile would be complete long before the daemon is given up on.
    profiles = lab.profile(stepper("no GPU", 10_000), seconds=0.1)
    assert MISSING in profiles.notes[0]
    assert profiles.to_frame().empty


def test_steps_are_held_back_until_the_job_has_attached_and_none_is_lost(tmp_path):
    attachment = Attachment(folder := JobFolder(tmp_path))
    assert attachment.applied_to(JobSample(2, 1.0, 2.0, step_ends=[1.0, 2.0]), 2.0) == JobSample()
    folder.mps_server.write_text("7")
    sample = JobSample(3, 1.0, 3.0, step_ends=[3.0])
    assert attachment.applied_to(sample, 3.0) == sample._replace(step_ends=[1.0, 2.0, 3.0])
    assert attachment.applied_to(sample, 1.0 + 2 * PATIENCE_S) == sample


@pytest.mark.parametrize(("code", "doubted"), [(0, True), (1, False)])
def test_a_job_that_fails_before_its_first_step_is_not_said_to_have_missed_mps(tmp_path, code, doubted):
    sample = Attachment(JobFolder(tmp_path)).applied_to(JobSample(exit=Exit(1.0, code)), 1.0)
    assert bool(sample.doubt) == doubted


@pytest.mark.parametrize("first", [0, 1], ids=["MPS first", "MPS second"])
def test_a_device_changes_between_mps_and_none_only_once_no_job_wants_it(labs, tmp_path, first):
    lab, other = labs[first], labs[1 - first]
    earlier = other.run(python("pass", "earlier"))
    earlier.wait(60)
    run = lab.run(endless("a", tmp_path))
    assert (PIPE_VARIABLE in process_of(run, "a").environ()) == run.mps == (not first)
    job = python("pass")
    for queue in (other.run, other.profile, earlier.add):
        with pytest.raises(ts.InputError, match=f"Run 2 .* cuda:0 {'without' if first else 'under'} MPS"):
            queue(job)
    run.cancel()
    earlier.add(endless("b", tmp_path))
    assert (PIPE_VARIABLE in process_of(earlier, "b").environ()) == bool(first)


def test_runs_with_and_without_mps_go_on_together_on_different_devices(
    open_lab, fake_gpus, fake_mps, tmp_path
):
    fake_gpus([CARD, {"uuid": "GPU-b"}])
    runs = [open_lab([f"cuda:{at}"], mps=not at).run(endless("a", tmp_path)) for at in range(2)]
    assert [PIPE_VARIABLE in process_of(run, "a").environ() for run in runs] == [True, False]


def test_the_daemon_outlasts_a_job_whose_keeper_was_killed_and_is_then_stopped(labs, fake_mps, tmp_path):
    run = labs[0].run([endless(name, tmp_path) for name in "ab"], "blind")
    until(lambda: rows(run).steps_done.all())
    process_of(run, "a").parent().kill()
    run.cancel("b")
    assert "quit" not in fake_mps()
    supervisor_of(labs[0]).kill()
    (tmp_path / "end").touch()
    run.wait(60)
    until(lambda: "quit" in fake_mps())


@pytest.mark.parametrize("pipes", ["ours", "another's"])
def test_our_own_server_is_no_foreign_process_on_the_card(fake_gpus, client, tmp_path, pipes):
    (server := tmp_path / "nvidia-cuda-mps-server").symlink_to(shutil.which("sh"))
    folder = private_folder("GPU-a") if pipes == "ours" else tmp_path
    pid = client({PIPE_VARIABLE: str(folder)}, [server, "-c", "echo; kill -STOP $$"]).pid
    fake_gpus([CARD | {"processes": [[1, 1], [pid, 1]], "samples": [[pid, 50]]}])
    others = open_device(find_devices(None)[0], tmp_path).others({1}, False, time.monotonic())
    assert bool(others) == (pipes != "ours")


def test_a_card_in_exclusive_mode_is_shared_under_mps(fake_gpus, fake_mps):
    fake_gpus([CARD | {"exclusive": True}])
    assert find_devices(None)[0].exclusive
    assert not under_mps(find_devices(None))[0].exclusive


def test_what_cannot_run_under_mps_is_refused(open_lab, fake_gpus, fake_mps, tmp_path, monkeypatch):
    fake_gpus([CARD, {"uuid": "GPU-b"}])
    with pytest.raises(ts.InputError, match="MPS needs a GPU, and cpu:0 is a CPU core"):
        open_lab(["cuda:0", "cpu:0"], mps=True)
    with pytest.raises(ts.InputError, match="True or False"):
        open_lab(None, mps="yes")
    lab = open_lab(None, mps=True)
    for call in (lab.run, lab.profile):
        with pytest.raises(ts.InputError, match="2 workers, and each MPS daemon serves only one GPU"):
            call(python("pass", workers=2))
    monkeypatch.setenv("FAKE_MPS", "broken")
    assert "-d failed" in rows(lab.run(python("pass")).wait(60)).error.job
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ts.DeviceError, match=f"{CONTROL}, which is not on the PATH"):
        open_lab(None, mps=True)


def test_the_flag_is_the_labs_unless_it_comes_with_a_service(labs, capsys):
    lab = labs[1]

    def run(*flags):
        code = main(["run", "--lab", str(lab.path), *flags, "--", "echo pipes=$CUDA_MPS_PIPE_DIRECTORY"])
        return code, lab.runs()[-1].mps, "/mps-" in lab.runs()[-1].logs("a")

    assert run("--name", "a", "--mps") == (0, True, True)
    assert run("--name", "a", "--mps", "--latency-s", "1") == (0, False, True)
    assert run("--name", "a") == (0, False, False)
    assert run("--name", "b", "--mps", "--to", "3")[0] == 2
    assert "Run 3 is not under MPS" in capsys.readouterr().err


def test_doctor_recommends_mps_only_where_it_could_be_used(labs, capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(doctor, "_trial", lambda on_gpu: doctor.Finding("steps", "ok", ""))

    def advice(*flags):
        assert main(["doctor", "--json", "--lab", str(labs[0].path), *flags]) == 0
        return [f["fix"] for f in json.loads(capsys.readouterr().out)["findings"] if f["check"] == "MPS"]

    assert "mps=True" in advice()[0]
    assert advice("--mps") == advice("--devices", "cpu:0") == []
    monkeypatch.setenv("PATH", str(tmp_path))
    assert advice() == []


def busy_shares(info, tmp_path, spans, alone=True):
    """Return a job's busy share for each span of time, from readings that are as far apart as those are."""
    device, shares = open_device(info, tmp_path), []
    for since, to in spans:
        time.sleep(to - since)
        shares.append(device.usage(HostUse(since, to, frozenset(), 1.0, None, []), alone).busy_share)
    return shares


@pytest.mark.parametrize(
    ("on", "card", "expected"),
    [
        (True, {"sm_pct": 25}, 0.2),
        (False, {"sm_pct": 25}, 0.8),
        (True, {}, 0.8),
        (True, {"sm_pct": 25, "gpm_status": 3}, 0.8),
        (True, {"sm_pct": 25, "errors": {"GpmSampleGet": 999}}, 0.8),
        (True, {"sm_pct": 25, "errors": {"GpmQueryDeviceSupport": 3}}, 0.8),
        (True, {"sm_pct": float("nan")}, 0.8),
    ],
)
def test_sm_activity_is_the_busy_share_only_under_mps_and_where_gpm_works(
    fake_gpus, tmp_path, on, card, expected
):
    fake_gpus([CARD | {"busy_pct": 80} | card])
    shares = busy_shares(replace(find_devices(None)[0], mps=on), tmp_path, [(0, 0.01), (0.01, 0.15)])
    assert shares[1] == pytest.approx(expected)


def test_sm_activity_covers_only_a_long_enough_span_in_which_the_job_was_alone(fake_gpus, tmp_path):
    fake_gpus([CARD | {"busy_pct": 80, "sm_pct": 25}])
    info, share = replace(find_devices(None)[0], mps=True), pytest.approx(0.2)
    spans = [(0, 0.15), (0.15, 0.3), (0.3, 0.31), (0.31, 0.45), (5, 5.15), (5.15, 5.3)]
    assert busy_shares(info, tmp_path, spans) == [None, share, None, share, None, share]
    assert busy_shares(info, tmp_path, spans[:2], alone=False) == [None, None]
