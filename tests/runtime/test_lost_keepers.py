"""A job outlives its keeper, ends with its true outcome, and is never repeated if it may have finished."""

import shlex
import sys
import time
from dataclasses import replace

import psutil
import pytest
from helpers import alive, all_at_once, process_of, rows, stepper, supervisor_of, until
from on_device import Jobs

import tensorshare as ts
from tensorshare.runtime import protocol
from tensorshare.runtime.keeper.folder import JobFolder

WAITS = "echo pid $$; echo launched >>tally; until [ -e go ]; do sleep 0.05; done"
SAVES = """import os, signal, sys, time, tensorshare as ts
def save(*_):
    print("saving")
    while not os.path.exists("go"):
        time.sleep(0.05)
    sys.exit()
signal.signal(signal.SIGUSR1, save)
print("pid", os.getpid())
while os.environ["TENSORSHARE_RESTARTS"] == "0":
    ts.step(), time.sleep(0.02)"""


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def kill(*processes):
    for process in processes:
        process.kill()
    until(lambda: not any(map(alive, processes)))


def test_a_job_that_is_stopped_by_signal_goes_on_and_keeps_its_slot(lab, tmp_path):
    def policy(view):
        [device] = view.devices
        if not device.jobs:
            return {job.id: ts.Placement(device.address) for job in list(view.waiting)[:1]}
        return {
            job.task.id: ts.Placement(device.address, (tmp_path / "pause").exists()) for job in device.jobs
        }

    orphan = stepper("orphan", 50)
    run = lab.run(
        [replace(orphan, cmd=["sh", "-c", f'{WAITS}; exec "$@"', "sh", *orphan.cmd]), stepper("next", 1)],
        policy,
    )
    job = process_of(run, "orphan")
    (tmp_path / "pause").touch()
    until(lambda: job.status() == psutil.STATUS_STOPPED)
    kill(job.parent())
    until(lambda: job.status() != psutil.STATUS_STOPPED)
    (tmp_path / "pause").unlink()
    (tmp_path / "go").touch()
    frame = rows(run.wait())
    assert frame.loc["orphan", ["state", "exit_code", "steps_done"]].tolist() == ["done", 0, 50]
    assert frame.launch_s["next"] >= frame.end_s.orphan - 0.01


def test_only_a_job_that_is_known_to_have_failed_is_retried(open_lab, tmp_path):
    script = f"import os, sys; print('pid', os.getpid()); os.system({WAITS[13:]!r}); sys.exit(%d)"
    commands = {
        "done": [sys.executable, "-c", script % 0],
        "crashes": [sys.executable, "-c", script % 3],
        "piped": f"{WAITS}; false | cat",
        "unknown": [sys.executable, "-c", script.replace("sys.exit(", "os.execlp('true', '%d') #") % (0, 0)],
        "leaves": [sys.executable, "-c", script.replace("sys.exit(", "os._exit(") % 0],
        "killed": [sys.executable, "-c", script.replace("sys.exit(", "os.kill(os.getpid(), ") % 9],
    }
    jobs = [ts.Job(command, name, retries=1) for name, command in commands.items()]
    run = open_lab(max_jobs_per_device=6).run(jobs, all_at_once)
    kill(*(process_of(run, name).parent() for name in commands))
    (tmp_path / "go").touch()
    frame = rows(run.wait()).loc[list(commands)]
    assert frame.state.tolist() == ["done", "failed", "failed", "interrupted", "done", "failed"]
    assert frame.attempt.tolist() == [1, 2, 2, 1, 1, 3]  # An interruption uses up no retry.
    assert len((tmp_path / "tally").read_text().split()) == 10
    assert "exit code is unknown. It may have finished" in frame.error.unknown
    assert sorted(run.retry()) == ["crashes", "killed", "piped"]
    assert run.retry("unknown") == ["unknown"]


@pytest.mark.parametrize(("python", "state"), [(True, "done"), (False, "interrupted")])
def test_a_job_that_ends_with_neither_keeper_nor_supervisor_is_not_repeated(lab, tmp_path, python, state):
    given = stepper("job", 1, until="go", tally="tally") if python else ts.Job(["sh", "-c", WAITS], "job")
    run = lab.run(replace(given, retries=1))
    job = process_of(run, "job")
    kill(supervisor_of(lab), job.parent())
    (tmp_path / "go").touch()
    until(lambda: not alive(job))
    assert rows(run.wait()).state.job == state
    assert (tmp_path / "tally").read_text() == "launched\n"


def test_a_restartable_job_starts_again_after_a_reboot_whatever_its_language(lab, tmp_path):
    run = lab.run(ts.Job(WAITS, "job", restartable=True))
    job, journal = process_of(run, "job"), JobFolder.of(lab.path, 1).journal
    kill(supervisor_of(lab), job.parent(), job)
    journal.write_text(journal.read_text().replace('command ["', 'command ["before the reboot '))
    (tmp_path / "go").touch()
    assert rows(run.wait()).loc["job", ["state", "attempt"]].tolist() == ["done", 2]


def test_a_job_that_exits_with_0_on_its_keepers_sigterm_is_not_done(lab):
    run = lab.run(
        [ts.Job(f"trap 'exit 0' TERM; {WAITS}", "saves", retries=1), ts.Job(WAITS, "dies")], "blind"
    )
    for name in ("saves", "dies"):
        process_of(run, name).parent().terminate()
    frame = rows(run.wait())
    assert (frame.state.tolist(), frame.attempt.saves) == (["interrupted"] * 2, 1)
    assert ["may have finished" in error for error in frame.error] == [True, False]


@pytest.fixture
def in_keepers(tmp_path, monkeypatch):
    """Call it with a line for keepers to run. Of all that a lab starts, only they import ctypes under -S."""

    def install(line):
        (tmp_path / "site").mkdir()
        (tmp_path / "site" / "ctypes.py").write_text(
            "import os, sys\n"
            f"if sys.flags.no_site: {line}\n"
            "sys.path.remove(os.path.dirname(__file__)), sys.modules.pop('ctypes')\n"
            "import ctypes"
        )
        monkeypatch.syspath_prepend(tmp_path / "site")

    return install


def test_a_keeper_passes_on_a_sigterm_that_comes_as_it_starts_the_job(lab, in_keepers):
    in_keepers("os.register_at_fork(after_in_child=lambda: os.kill(os.getppid(), 15))")
    frame = rows(lab.run(ts.Job(["sleep", "60"], "job")).wait(30))
    assert frame.state.job == "interrupted"
    assert "got SIGTERM" in frame.error.job


def test_a_job_whose_keeper_is_killed_before_it_begins_is_started_after_all(lab, tmp_path, in_keepers):
    in_keepers("os.remove(__file__), os.kill(os.getpid(), 9)")
    frame = rows(lab.run(ts.Job("echo launched >>tally", "job")).wait())
    assert frame.loc["job", ["state", "attempt"]].tolist() == ["done", 2]
    assert (tmp_path / "tally").read_text() == "launched\n"


def test_a_suspension_that_is_under_way_is_completed(lab, tmp_path):
    (tmp_path / "saves.py").write_text(SAVES)
    run = lab.run(ts.Job(f"{sys.executable} saves.py && echo evaluated >>tally", "job", suspend="SIGUSR1"))
    keeper = process_of(run, "job").parent().parent()
    until(lambda: rows(run).suspends_by.job == "signal")
    JobFolder.of(lab.path, 1).leave.touch()
    until(lambda: "saving" in run.logs("job"))
    kill(keeper)
    time.sleep(0.5)  # The supervisor has time to continue the shell, which it must not.
    (tmp_path / "go").touch()
    assert rows(run.wait()).loc["job", ["state", "attempt", "suspensions"]].tolist() == ["done", 1, 1]
    assert (tmp_path / "tally").read_text() == "evaluated\n"


def test_a_job_that_has_saved_goes_on_if_nothing_could_start_it_again(tmp_path):
    with Jobs(tmp_path) as jobs:
        job = jobs.start(stepper("job", 1, checkpoint=600, until="go"))
        until(lambda: job.folder.read_offer().get("open"))
        kill(job.process().parent())
        job.folder.leave.touch()
        until(job.folder.saved.exists)
        (tmp_path / "go").touch()
        end = job.wait().exit
    assert (end.code, end.suspended) == (0, "")


def test_work_in_the_background_outlives_the_keeper_too(tmp_path):
    (tmp_path / "run.sh").write_text(f"{shlex.join(stepper('job', 1, until='go').cmd)} &")
    with Jobs(tmp_path) as jobs:
        job = jobs.start(ts.Job("bash run.sh; true"))
        until(lambda: job.poll().steps and "waiting for all" in job.log())
        kill(psutil.Process(int(next(job.folder.steps.iterdir()).name)).parent())
        until(lambda: job.poll().steps > 100 or job.poll().exit)
        (tmp_path / "go").touch()
        assert job.wait().exit.code == 0
    assert '"ended"' in job.log()


def test_no_job_starts_under_a_package_of_another_protocol(tmp_path, monkeypatch):
    monkeypatch.setattr(protocol, "PROTOCOL", protocol.PROTOCOL - 1)
    with Jobs(tmp_path) as jobs:
        assert jobs.device.poll(time.monotonic()).hold == protocol.UPGRADED
        job = jobs.start(ts.Job("touch ran"))
        assert job.wait().exit.never_began
    assert (job.folder.launch.exists(), (tmp_path / "ran").exists()) == (True, False)
