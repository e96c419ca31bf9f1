"""An outcome is true after any fault: kills, a restart, a reinstallation, or a client that is stopped."""

import contextlib
import os
import shutil
import sys
import threading
import time
from importlib import machinery
from pathlib import Path

import psutil
import pytest
from helpers import alive, all_at_once, process_of, python, rows, supervisor_of, until

import tensorshare as ts
from tensorshare.api.metrics.reading import JobMetrics
from tensorshare.cli import main
from tensorshare.core.files import try_lock
from tensorshare.hook._tensorshare_reinstalling import _Waiter
from tensorshare.runtime import control, protocol
from tensorshare.runtime.keeper import launch
from tensorshare.runtime.keeper.folder import JobFolder

SLEEPS = "echo pid $$; exec sleep 600"


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_futures_outlast_any_number_of_killed_supervisors(lab):
    def gated():
        while not Path("go").exists():
            time.sleep(0.05)
        return 7

    future, killed = lab.executor().submit(gated), []

    def successor():
        with contextlib.suppress(psutil.Error, ValueError):
            return future.done() or (supervisor_of(lab) not in killed and supervisor_of(lab))

    try:
        while len(killed) < control.MOST_CRASHES + 2 and (found := until(successor)) is not True:
            killed.append(found)
            found.kill()
    finally:
        Path("go").touch()
    assert future.result(60) == 7


def test_after_a_restart_the_first_status_is_true_and_a_function_that_returned_does_not_run_again(open_lab):
    lab = open_lab(max_jobs_per_device=3)

    def lingers():
        print("pid", os.getpid())
        threading.Timer(600, print).start()
        return 7

    jobs = [ts.Job(lingers, name, restartable=True) for name in ("killed", "shut down")]
    run = lab.run([*jobs, ts.Job(SLEEPS, "plain")], all_at_once)
    processes = [process_of(run, name) for name in ("killed", "shut down", "plain")]
    folders = [JobFolder.of(lab.path, job) for job in (1, 2, 3)]
    until(lambda: folders[0].returned.exists() and folders[1].returned.exists())
    until(lambda: set(rows(run).state) == {"running"})
    supervisor, keepers = supervisor_of(lab), [process.parent() for process in processes]
    for process in (supervisor, keepers[0], keepers[2], processes[0], processes[2]):
        process.kill()
    lock = until(lambda: try_lock(lab.path / control.LOCK))  # No keeper can start a supervisor meanwhile.
    keepers[1].terminate()
    until(lambda: not any(map(alive, (*keepers, *processes))))
    for journal in (folder.journal for folder in folders):
        journal.write_text(journal.read_text().replace('command ["', 'command ["before the restart '))
    os.close(lock)
    frame = rows(ts.Lab(lab.path, "cpu:0").runs()[0].status())
    assert (frame.state.tolist(), frame.attempt.tolist()) == (["done", "done", "interrupted"], [1] * 3)
    assert [run.result(job) for job in jobs] == [7, 7]


def test_a_cancel_that_comes_after_an_unseen_end_leaves_the_job_done(lab):
    run = lab.run(ts.Job("echo pid $$; until [ -e go ]; do sleep 0.05; done", "job"))
    keeper = process_of(run, "job").parent()
    supervisor_of(lab).kill()
    lock = until(lambda: try_lock(lab.path / control.LOCK))
    Path("go").touch()
    until(lambda: not alive(keeper))
    os.close(lock)
    run.cancel()
    assert rows(run).state.job == "done"


def test_a_forked_child_has_no_say_in_its_parents_outcome(lab):
    def forks():
        if not os.fork():
            while not Path(os.environ["TENSORSHARE_JOB_DIR"], "returned").exists():
                time.sleep(0.01)
            return {"score": -1}
        threading.Thread(target=os.wait).start()
        return {"score": 1}

    def child_raises_first():
        if not os.fork():
            raise KeyError("the child's")
        os.wait()
        raise ValueError("the parent's")

    run = lab.run([ts.Job(forks, "returns"), ts.Job(child_raises_first, "raises")], all_at_once)
    assert (run.result("returns"), run.results().score[0]) == ({"score": 1}, 1)
    with pytest.raises(ValueError, match="the parent's"):
        run.result("raises")


def test_results_that_clean_deletes_while_they_are_read_are_an_error(lab, monkeypatch):
    (run := lab.run(ts.Job("echo loss=0.5", "job"))).wait()
    update = JobMetrics.update

    def cleaned_first(*args):
        lab.clean(0, delete=True)
        update(*args)

    monkeypatch.setattr(JobMetrics, "update", cleaned_first)
    with pytest.raises(ts.InputError, match="has deleted it"):
        run.results()


STOPS_WHILE_WRITING = """if True:
    import os, signal, sys, tensorshare as ts
    from tensorshare.runtime.keeper.folder import JobFolder
    prepare = JobFolder.prepare
    JobFolder.prepare = lambda *args: (os.kill(os.getpid(), signal.SIGSTOP), prepare(*args))
    ts.Lab(sys.argv[1], "cpu:0").run(ts.Job("true", "late"), "dedicated")
"""


def test_cancelling_works_while_a_submitter_is_stopped_and_names_that_process(lab, capsys):
    run = lab.run([ts.Job(SLEEPS, "running", retries=1), ts.Job("touch ran", "queued")], "dedicated")
    job = process_of(run, "running")
    submitter = psutil.Popen([sys.executable, "-c", STOPS_WHILE_WRITING, lab.path])
    try:
        until(lambda: submitter.status() == psutil.STATUS_STOPPED)
        with pytest.raises(ts.TensorShareError, match=f"process {submitter.pid} is stopped"):
            run.update(priority=1)
        assert main(["cancel", "--all", "--lab", str(lab.path), "--devices", "cpu:0"]) == 0
        printed = capsys.readouterr()
        assert "2 cancelled" in printed.out
        assert f"process {submitter.pid} is stopped" in printed.err
        assert (alive(job), rows(run).state.tolist()) == (False, ["cancelled"] * 2)
    finally:
        submitter.resume()
    assert submitter.wait(60) == 0
    assert rows(lab.runs()[-1].wait(60)).state.late == "done"
    assert [(row.status.state, row.attempt) for row in lab._store.jobs(run.id)] == [("cancelled", 1)] * 2
    assert not Path("ran").exists()


@pytest.fixture
def package(tmp_path, monkeypatch):
    """A copy of the package, from which the lab's processes and its jobs start."""
    copy = tmp_path / "site-packages" / "tensorshare"  # A folder of this name is left out of snapshots.
    shutil.copytree(Path(ts.__file__).parent, copy, symlinks=True)
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.syspath_prepend(copy.parent)
    monkeypatch.setenv("PYTHONPATH", str(copy.parent))
    monkeypatch.setattr(launch, "HOOK_FOLDER", str(copy / "hook"))
    return copy


def test_the_queue_and_imports_wait_while_the_package_is_half_installed(package, lab):
    imports = "import tensorshare as ts; ts.log(loss=1); print(ts.__file__)"
    waits = f"echo pid $$; until [ -e go ]; do sleep 0.05; done; {sys.executable} -c '{imports}'"
    first = lab.run([ts.Job(SLEEPS, "ends"), ts.Job(waits, "imports")], all_at_once)
    process_of(first, "ends"), process_of(first, "imports")
    waiting = lab.run([ts.Job(lambda: 7, "function"), python(imports, "script")], "dedicated")
    parts = [package / "hook", package / "__init__.py", package / "runtime/keeper/verdict.py"]
    for part in parts:  # The file that says which version is installed is there all along.
        part.rename(package.parent / f"away-{part.name}")
    Path("go").touch()
    first.cancel("ends")
    until(lambda: any(JobFolder.of(lab.path, 2).scripts.glob("*")))
    time.sleep(0.5)
    assert not first.finished
    for part in parts[:2]:
        (package.parent / f"away-{part.name}").rename(part)
    assert rows(first.wait(60)).state.imports == "done"
    assert str(package) in first.logs("imports")
    until(lambda: protocol.UPGRADED in str(waiting.status().holds) or waiting.finished)
    assert rows(waiting).state.tolist() == ["queued"] * 2
    (package.parent / "away-verdict.py").rename(parts[2])
    assert (rows(waiting.wait(60)).state.tolist(), waiting.result("function")) == (["done"] * 2, 7)


@pytest.mark.parametrize("moment", ["find_spec", "get_code"])
def test_an_import_waits_if_the_package_goes_missing_in_the_middle_of_it(tmp_path, monkeypatch, moment):
    (package := tmp_path / "tensorshare").mkdir()
    for name in ("__init__.py", "module.py"):
        (package / name).write_text("found = True")
    owner = machinery.FileFinder if moment == "find_spec" else machinery.SourceFileLoader
    real = getattr(owner, moment)

    def as_pip_moves_it(*arguments):
        if getattr(owner, moment) is not real:
            monkeypatch.setattr(owner, moment, real)
            threading.Timer(0.3, package.rename(tmp_path / "away").rename, [package]).start()
        return real(*arguments)

    monkeypatch.setattr(sys, "meta_path", [waiter := _Waiter(str(package)), *sys.meta_path])
    monkeypatch.setattr(owner, moment, as_pip_moves_it)
    spec = waiter.find_spec("tensorshare.module", [str(package)])
    assert spec.loader.get_code(spec.name).co_names == ("found",)


def test_a_package_that_lacks_any_of_its_files_is_not_installed(package, monkeypatch):
    monkeypatch.setattr(protocol, "_PACKAGE", package)
    monkeypatch.setattr(protocol, "_files", protocol._Files())
    assert protocol.installed() == protocol.PROTOCOL
    for file in (package / "__init__.py", package / "api/agent.py"):
        away = file.rename(package.with_name("away"))
        assert protocol.installed() is None
        time.sleep(0.02)  # The clock by which folders are stamped is coarse.
        away.rename(file)
        assert protocol.installed() == protocol.PROTOCOL
        time.sleep(0.02)


def test_another_installation_that_loads_does_not_make_the_package_whole(package, monkeypatch):
    sys.path.append(str(Path(ts.__file__).parents[1]))  # The fixture restores the path.
    monkeypatch.setattr(protocol, "_PACKAGE", package)
    monkeypatch.setattr(protocol, "_files", protocol._Files())
    monkeypatch.setattr(protocol, "_QUIET_S", 0)
    assert protocol.installed() == protocol.PROTOCOL
    (package / "api/agent.py").unlink()  # A release may drop a file.
    assert [protocol.installed(), protocol.installed()] == [None, protocol.PROTOCOL]
    (package / "__init__.py").unlink()
    assert [protocol.installed(), protocol.installed()] == [None, None]


def test_with_no_client_a_keeper_and_a_finisher_wait_for_the_package(package, lab):
    jobs = [ts.Job("echo pid $$; until [ -e go ]; do sleep 0.05; done", "first"), ts.Job("true", "second")]
    job = process_of(lab.run(jobs, "dedicated", on_finish="touch finished"), "first")
    supervisor_of(lab).kill()
    away = package.rename(package.with_name("away"))
    (package / "runtime").mkdir(parents=True)  # These keep Python from finding another installation.
    (package / "__init__.py").touch()
    Path("go").touch()
    until(lambda: not alive(job) and JobFolder.of(lab.path, 1).read_exit())
    time.sleep(0.5)
    shutil.rmtree(package)
    away.rename(package)
    until(Path("finished").exists)
    assert [row.status.state for row in lab._store.jobs(1)] == ["done"] * 2


@pytest.mark.parametrize("program", ["keeper", "agent"])
def test_a_program_that_the_installer_catches_as_it_starts_is_started_again(package, lab, program):
    # The program finds its module emptied, and the installer is done before the supervisor looks.
    source = package / {"keeper": "runtime/keeper/main.py", "agent": "api/agent.py"}[program]
    shutil.copy(source, whole := package.parent / "whole.py")
    source.write_text(
        "import os, shutil\n"
        f"os.utime({str(package / 'runtime/protocol.py')!r})\n"
        f"with open({str(tally := package.parent / 'tally')!r}, 'a') as tally:\n"
        "    tally.write('x')\n"
        f"    if tally.tell() == {1 if program == 'keeper' else 3}:\n"
        f"        shutil.copy({str(whole)!r}, __file__)\n"
        "raise ImportError\n"
    )
    run = lab.run([ts.Job("true", "a"), ts.Job("ls {parent}", "b", after="a")])
    assert (rows(run.wait(60)).state.tolist(), tally.exists()) == (["done"] * 2, True)
