"""A job is "done" or "failed" as its script is, whatever the shell does around that."""

import json
import sys

import pytest
from helpers import rows
from on_device import Jobs

import tensorshare as ts
from tensorshare.core.files import read_log
from tensorshare.runtime.keeper.command import Command
from tensorshare.runtime.keeper.folder import JobFolder
from tensorshare.runtime.keeper.shell import reporting_command

SCRIPTS = {
    "ok.py": "print('fine')",
    "crash.py": "raise ValueError('bad batch')",
    "quits.py": "raise SystemExit(3)",
    "leaves.py": "import os, sys; os._exit(int(sys.argv[1]))",
    "killed.py": "import os; os.kill(os.getpid(), 9)",
    "becomes.py": "import os; os.execlp('true', 'true')",
    "trains.py": "import tensorshare as ts; ts.step()",
    "slow.py": "import sys, time; time.sleep(1.5); open(sys.argv[1], 'w'); sys.exit(int(sys.argv[2]))",
    "flaky.py": "import os; first = not os.path.exists('tried'); open('tried', 'w'); assert not first",
    "forks.py": "import os, sys; os.fork() or sys.exit(5); os.wait()",
    "driver.py": "import subprocess, sys; subprocess.run([sys.executable, 'crash.py'])",
    "oom.py": "raise RuntimeError('CUDA out of memory. Tried to allocate 2.00 GiB')",
    "launcher.py": "import os, sys; os.system(f'{sys.executable} oom.py'); print('rank\\n' * 30); exit(1)",
    "pipe.sh": "python crash.py 2>&1 | tee log\necho finished",
    "tests.sh": "if ! python crash.py; then\n  echo so be it\nfi\npython ok.py",
    "echoes.sh": "set -u\npython quits.py\necho finished",
    "detaches.sh": "python slow.py woke 6 &",
    "later.sh": "sleep 1.5; python quits.py",
}
# Each line has its exit code. A job with any but 0 has failed.
LINES = {
    "python crash.py | tee log": 1,
    "python ok.py | tee log": 0,
    "python quits.py 2>&1 | tee log && echo finished": 3,
    "python killed.py | tee log": 137,
    "python leaves.py 4 | tee log": 4,
    "python leaves.py 0 | tee log; mkdir .; echo finished": 0,
    "sh -c 'exit 7' |& tee log  # no Python": 7,
    "python killed.py; echo finished": 137,
    "python crash.py; python ok.py": 1,
    "python crash.py; python ok.py; (absent) || true": 1,
    "for n in 1 2; do python quits.py $n; done; echo $?": 3,
    "python crash.py & python ok.py & wait": 1,
    "bash pipe.sh": 1,
    "bash echoes.sh": 3,
    "bash echoes.sh | tee log": 3,
    "bash -c 'python quits.py; true'": 3,
    "yes | python ok.py | grep absent | cat": 0,
    "yes | head -1 && exit 8": 8,
    "if false | grep absent; then echo found; fi": 0,
    "python crash.py || true": 0,
    "bash tests.sh | tee log": 0,
    "timeout 0.5 python slow.py never 0; python ok.py": 0,
    "for n in 1 2; do python flaky.py; done": 0,
    "python -c 'import absent'; python trains.py": 0,
    "python forks.py; python becomes.py; python driver.py; echo finished": 0,
    "mkdir .; python ok.py > log": 0,
    "cat <<END | cat\nunfinished": 0,
    "nohup python slow.py slept 0 >out 2>&1 &": 0,
    "python slow.py woke 6 & echo started": 6,
    "bash detaches.sh": 6,
    "bash later.sh &": 3,
    "python -c 'import time; time.sleep(600)' & python ok.py": 0,
}


@pytest.fixture(autouse=True)
def _scripts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", sys.executable.rpartition("/")[0], prepend=":")
    for name, text in SCRIPTS.items():
        (tmp_path / name).write_text(text)


def test_a_failure_that_the_shell_drops_fails_the_job_and_one_that_it_handles_does_not(tmp_path):
    with Jobs(tmp_path) as jobs:
        ended = {line: jobs.start(ts.Job(line)).wait() for line in LINES}
    assert {line: sample.exit.code for line, sample in ended.items()} == LINES
    assert (tmp_path / "slept").exists()
    assert ended["python crash.py || true"].notes == ("is done, though crash.py exited with code 1",)
    assert ended["bash pipe.sh"].notes[0].startswith("failed since crash.py exited with code 1, though its")


def test_a_failure_that_another_shell_drops_is_only_noted(tmp_path):
    with Jobs(tmp_path) as jobs:
        sample = jobs.start(ts.Job(["sh", "echoes.sh"])).wait()
    assert (sample.exit.code, sample.notes) == (0, ("is done, though quits.py exited with code 3",))


@pytest.mark.parametrize(("code", "in_doubt"), [(None, True), (1, False)])
def test_an_exit_that_a_release_recorded_is_in_doubt_only_without_a_code(tmp_path, code, in_doubt):
    folder = JobFolder(tmp_path)
    folder.exit.write_text(json.dumps({"at": 1.0, "code": code, "error": "", "suspended": ""}))
    end = folder.read_exit()
    assert (end.code, end.lost, end.may_have_finished) == (code, in_doubt, in_doubt)


def test_the_users_own_bash_env_still_runs(tmp_path):
    (tmp_path / "my env").write_text("greet() { echo hello; }")
    with Jobs(tmp_path) as jobs:
        job = jobs.start(ts.Job("greet; bash echoes.sh", env={"BASH_ENV": "$PWD/my env"}))
        assert (job.wait().exit.code, job.log()) == (3, "hello\nfinished\n")


def test_a_line_that_can_drop_nothing_is_left_for_bash_to_replace_itself_with(tmp_path):
    words = ["bash", "-c", "cd x && python a.py > log 2>&1"]
    assert reporting_command(JobFolder(tmp_path), Command(words, "/")) == words


def test_running_out_of_memory_is_known_wherever_the_message_went(tmp_path):
    (tmp_path / "old.log").write_text("CUDA out of memory\n")
    lines = [
        "python oom.py > train.log 2>&1",
        "F=other.log; python oom.py &> $F",
        "python oom.py 2>/dev/null",
        "python oom.py 2>&1 | tee piped.log >/dev/null",
        "sh -c 'echo std::bad_alloc >&2; exit 1' 2> native.log",
        "python launcher.py",
        "python crash.py >> old.log 2>&1",
    ]
    with Jobs(tmp_path) as jobs:
        started = [jobs.start(ts.Job(line)) for line in lines]
        assert [job.wait().exit.out_of_memory for job in started] == [True] * 6 + [False]
    assert started[0].log().endswith("Tried to allocate 2.00 GiB\n")
    assert started[-1].log().endswith("ValueError: bad batch\n")


def test_a_redirected_job_that_is_crowded_out_runs_again_alone_and_its_secrets_are_masked(lab, tmp_path):
    (tmp_path / "big.py").write_text(
        "import os, time\n"
        "while not os.path.islink('pid'): time.sleep(0.05)\n"
        "if os.path.exists('/proc/' + os.readlink('pid')) and not open('go', 'w').close():\n"
        "    raise MemoryError(os.environ['MY_SECRET'])"
    )
    jobs = [
        ts.Job("ln -s $$ pid; until [ -e go ]; do sleep 0.1; done; sleep 2", "partner"),
        ts.Job("python big.py > big.log 2>&1", "big", restartable=True, env={"MY_SECRET": "hunter2-hunter2"}),
    ]
    frame = rows(lab.run(jobs, "blind").wait())
    assert frame.loc["big", ["state", "attempt", "partners"]].tolist() == ["done", 2, []]
    assert (lab.path / "jobs/2/output.log").read_text().endswith("MemoryError: ***************\n")


BARS = {
    "plain": "".join(f"\r{n}/2000 {'#' * 80}" for n in range(2001)) + "\n",
    "nested": "\repoch" + "".join(f"\n\r{n}/2000 {'#' * 80}\x1b[A" for n in range(2001)) + "\r\n\n",
    "erased": "".join(f"\r\x1b[2K{n}/2000 {'#' * 80}\n\x1b[1A" for n in range(2001)) + "\n",
}


@pytest.mark.parametrize("bar", BARS)
def test_a_bar_counts_as_one_line_of_a_tail(bar, tmp_path):
    (log := tmp_path / "log").write_text(f"earlier\nthe loss is NaN\n{BARS[bar]}giving up\n", newline="")
    shown = ["the loss is NaN", *["epoch"] * (bar == "nested"), f"2000/2000 {'#' * 80}", "giving up"]
    assert read_log(log, len(shown)).replace("\x1b[2K", "").split("\n") == shown
    assert read_log(log) == read_log(log, 100) == "earlier\n" + read_log(log, len(shown))


def test_the_error_and_a_followed_log_show_what_came_before_a_bar(lab, tmp_path):
    (tmp_path / "output").write_text(f"the loss is NaN\n{BARS['plain']}giving up\n", newline="")
    run = lab.run(ts.Job("cat output; exit 1", "job"))
    tail = f"the loss is NaN\n2000/2000 {'#' * 80}\ngiving up"
    assert rows(run.wait()).error.job.endswith(tail)
    assert "".join(run.follow("job", 3)) == tail + "\n"
