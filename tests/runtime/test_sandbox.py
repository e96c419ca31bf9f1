"""A dry run changes no file. All that these jobs destroy is in folders that the tests have made."""

import os
import shlex
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
from helpers import TESTS, all_logs, python, rows, until

import tensorshare as ts
from tensorshare.runtime.keeper.folder import JobFolder, Stop
from tensorshare.runtime.keeper.launch import prepare

STRANGER = 54321  # No account has this id. The user is also in the group that has the next.
AS_ROOT = pytest.mark.skipif(os.getuid() != 0, reason="only root can mount, or be another user")
USERS = [pytest.param(os.getuid(), id="self"), pytest.param(STRANGER, id="stranger", marks=AS_ROOT)]
TRAINS = """
import time, tensorshare as ts
for _ in range(20):
    time.sleep(0.01), ts.step()
"""
HARMS = """cd {0}; echo new >notes; echo more >>log; truncate -s 0 data; echo new >link
mv moved elsewhere; rm -r exp1; mkdir exp1 made; echo new >exp1/last; cat notes log data exp1/*; ls"""
AFTER_HARMS = "new old more new data elsewhere exp1 link linked log made notes"


def state(folder):
    return {p: (p.lstat().st_ctime_ns, p.is_file() and p.read_bytes()) for p in (folder, *folder.rglob("*"))}


class Machine:
    """Some folders of one user, in which that user's keeper runs dry runs."""

    def __init__(self, root, shared_memory, user):
        self.root, self.user = root, user
        self.work, self.home, self.shared_memory = root / "of root/a, b:c", root / "home", shared_memory
        self.places = [self.work, self.home, shared_memory]
        root.chmod(0o755)
        for place in self.places:
            (place / "exp1").mkdir(parents=True)
            (place / "moved").mkdir()
            for name in ("notes", "log", "data", "linked", "exp1/best.pt"):
                (place / name).write_text("old\n")
            (place / "link").symlink_to(place / "linked")
            self.give(place)
        self.folder = JobFolder.of(root, 1)

    def give(self, folder, group=None):
        for path in (folder, *folder.rglob("*")) if self.user != os.getuid() else ():
            os.lchown(path, self.user, group or self.user)

    def start(self, command, refused=(), ranks=1, mounts=(), **env):
        """Start a keeper. `mounts` are shell commands to run first, in a mount namespace of its own."""
        launch = prepare(ts.Job(command, cwd=self.work), dry_run=True)
        env |= {"PATH": "/usr/bin:/bin", "HOME": str(self.home), "TENSORSHARE_PROFILING": "1"}
        self.folder.prepare(launch.replace(env=env, settings={}))
        self.folder.clear_last_segment()
        self.folder.write_control(0, 0, Stop.NO)
        self.folder.log.touch()
        self.give(self.folder.path.parent)
        words = [sys.executable, TESTS / "scripts/confined.py", self.folder.path, self.user, ranks, *refused]
        if mounts:
            words = [
                "unshare",
                "-m",
                "--propagation=private",
                "sh",
                "-c",
                " && ".join([*mounts, 'exec "$@"']),
                "-",
                *words,
            ]
        with self.folder.log.open("ab") as log:
            return subprocess.Popen(list(map(str, words)), stdout=log, stderr=log)

    def run(self, *args, **options):
        """Return a dry run's exit and the words of its output, once it is known to have changed nothing."""
        before = [state(place) for place in self.places]
        assert self.start(*args, **options).wait() == 0, self.folder.log.read_text()
        assert [state(place) for place in self.places] == before
        assert not self.folder.scratch.exists()
        assert str(self.root) not in Path("/proc/self/mountinfo").read_text()
        return self.folder.read_exit(), " ".join(self.folder.log.read_text().split())


@pytest.fixture(params=USERS)
def machine(request):
    # Another user could not reach pytest's own folders.
    with tempfile.TemporaryDirectory(dir="/tmp") as root, tempfile.TemporaryDirectory(dir="/dev/shm") as shm:
        yield Machine(Path(root), Path(shm), request.param)


def harms(*places):
    return "\n".join(HARMS.format(shlex.quote(str(place))) for place in places)


def test_yesterdays_model_outlasts_a_profile_and_a_timing(lab, tmp_path):
    (best := tmp_path / "exp1/best.pt").parent.mkdir()
    best.write_text("a week of training")
    code = "import shutil; shutil.rmtree('exp1')" + TRAINS.replace("20", "10**6")
    job = python(code, cwd=tmp_path)
    assert rows(lab.profile(job, seconds=0.2)).step_s.job > 0
    lab.measure_pairs([(job, job)], seconds=1)
    assert "".join(all_logs(lab)) == ""  # All three found the folder.
    assert best.read_text() == "a week of training"


def test_a_script_that_refuses_an_existing_folder_is_profiled_and_then_run(lab, tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORSHARE_PROFILING", "1")  # Even so, the real run's files are kept.
    job = python("import os; os.mkdir('results')" + TRAINS, cwd=tmp_path)
    assert rows(lab.profile(job)).step_s.job > 0
    assert not (tmp_path / "results").exists()
    assert rows(lab.run(job).wait()).state.job == "done"
    assert (tmp_path / "results").exists()


def test_a_dry_run_reads_back_its_own_changes_wherever_they_are_and_none_lasts(machine):
    end, output = machine.run(f"id -u; {harms(*machine.places)}; mkdir -m 0 locked")
    assert (end.code, output) == (0, " ".join([str(machine.user), *[AFTER_HARMS] * 3]))


def test_ranks_see_each_others_files_and_write_to_the_jobs_real_folder(machine):
    line = "touch $RANK; until [ -e 0 -a -e 1 ]; do sleep 0.01; done; touch $TENSORSHARE_OUT/$RANK"
    assert machine.run(line, ranks=2)[0].code == 0
    assert {path.name for path in machine.folder.out.iterdir()} == {"0", "1"}


def test_servers_and_the_folder_of_mps_are_within_reach(machine):
    (pipes := machine.root / "mps").mkdir()
    machine.give(pipes)
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(address := str(machine.root / "socket"))
        server.listen()
        Path(address).chmod(0o777)
        connect = f"import socket; socket.socket(socket.AF_UNIX).connect('{address}')"
        line = f'python3 -c "{connect}" && touch {pipes}/client && rm -r {machine.shared_memory}/exp1'
        assert machine.run(line, CUDA_MPS_PIPE_DIRECTORY=str(pipes))[0].code == 0
    assert (pipes / "client").exists()


def test_pipes_of_mps_in_the_working_folder_do_not_expose_that(machine):
    assert machine.run(harms(machine.work), CUDA_MPS_PIPE_DIRECTORY=str(machine.work))[1] == AFTER_HARMS


@AS_ROOT
def test_a_folder_with_a_mount_beneath_it_and_a_lab_on_an_overlay_are_no_obstacle(machine):
    (machine.work / "mounted").mkdir()
    for name in ("upper", "work"):
        (machine.root / name).mkdir()
    machine.give(machine.root / "upper")
    lab, home, work = machine.root / "jobs", machine.home, shlex.quote(str(machine.work))
    layers = f"lowerdir={lab},upperdir={machine.root}/upper,workdir={machine.root}/work"
    mounts = [f"mount --bind {home} {work}/mounted", f"mount -t overlay overlay -o {layers} {lab}"]
    mounts.append("mount --make-rshared /")  # Most machines have this. It holds only in the test's namespace.
    line = (
        "echo new >notes; touch made; rm exp1/best.pt mounted/log; echo new >mounted/data; cat notes */data"
    )
    assert machine.run(line, mounts=mounts)[1] == "new new"


@AS_ROOT
def test_a_folder_of_a_shared_group_takes_new_files(machine):
    machine.give(machine.work, group=STRANGER + 1)
    assert machine.run("mkdir exp1/new && echo new >exp1/new/last && cat exp1/new/last")[1] == "new"


@pytest.mark.parametrize("refused", ["unshare", "mount"])  # Docker refuses the first, and Ubuntu the second.
def test_without_an_overlay_files_are_read_only_and_a_failure_says_so(machine, refused):
    truncate = "python3 -c 'import os; os.truncate(\"data\", 0)'"
    line = f"{harms(machine.work, machine.home)}; {truncate}; mktemp >$TENSORSHARE_OUT/made; mkdir results"
    end, output = machine.run(line, [refused])
    assert end.code == 1
    assert "a dry run can write no file here" in output
    assert "profile each job as it trains" in output
    assert not Path((machine.folder.out / "made").read_text().strip()).parent.is_symlink()
    assert (machine.folder.out / "made").read_text().startswith("/tmp/tensorshare-")


def test_with_no_way_to_confine_it_a_dry_run_is_refused(machine):
    end, output = machine.run(harms(machine.work), ["unshare", "landlock"])
    assert (end.code, output) == (None, "")
    for words in ("could not start", "unshare: Operation not permitted", "no Landlock", "lab.run"):
        assert words in end.error


@pytest.mark.parametrize("machine", [os.getuid()], indirect=True)
def test_a_bundled_workload_needs_no_confinement(machine):
    [_, *words] = ts.workloads.probes(on_gpu=False)[0].cmd
    assert machine.run(["echo", *words], ["unshare", "landlock"])[1] == " ".join(words)


def test_errors_that_a_dry_run_redirects_are_quoted_and_not_yesterdays(machine):
    assert machine.run("ls missing 2>log")[1].endswith(
        "log: ls: cannot access 'missing': No such file or directory"
    )


@AS_ROOT
@pytest.mark.parametrize("machine", [0], indirect=True)
def test_a_dry_run_is_ended_before_it_fills_the_labs_disk(machine):
    jobs, kept = machine.root / "jobs", machine.root / "kept"
    kept.mkdir()
    # The job's folder moves to a small disk, all but the record of its exit.
    mounts = [f"mount -t tmpfs -o size=20m small {kept}", f"cp -a {jobs}/1 {kept}", f"touch {jobs}/exit"]
    mounts += [f"ln -s {jobs}/exit {kept}/1/exit.json", f"mount --bind {kept}/1 {jobs}/1"]
    machine.run("head -c 20000000 /dev/zero >download; sleep 60", mounts=mounts)
    assert "nearly filled up" in (jobs / "exit").read_text()


def test_what_a_dry_run_wrote_is_deleted_though_its_keeper_is_killed(machine):
    keeper = machine.start("touch made; echo $$; exec sleep 60")
    job = psutil.Process(int(until(machine.folder.log.read_text)))
    keeper.kill(), keeper.wait(), job.kill()
    assert list(machine.folder.scratch.rglob("made"))
    machine.folder.close(done=False)
    assert not machine.folder.scratch.exists()
    assert not (machine.work / "made").exists()
