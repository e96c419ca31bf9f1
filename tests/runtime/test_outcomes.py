"""A job is "done" or "failed" as its script is, whatever the shell does around that."""

import sys

import pytest
from helpers import rows

import tensorshare as ts
from tensorshare.core.files import read_log
from tensorshare.runtime.keeper.command import Command

SCRIPTS = {
    "ok.py": "print('fine')",
    "crash.py": "raise ValueError('bad batch')",
    "quits.py": "raise SystemExit(3)",
    "leaves.py": "import os; os._exit(4)",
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
}
# Each line has its exit code. A job with any but 0 has failed.
LINES = {
    "python crash.py | tee log": 1,
    "python ok.py | tee log": 0,
    "python quits.py 2>&1 | tee log && echo finished": 3,
    "python leaves.py; echo finished": 4,
    "python killed.py | tee log": 137,
    "sh -c 'exit 7' |& tee log  # no Python": 7,
    "python crash.py; python ok.py": 1,
    "for n in 1 2; do python quits.py $n; done; echo $?": 3,
    "python crash.py & python ok.py & wait": 1,
    "bash pipe.sh": 1,
    "nohup python slow.py slept 0 >out 2>&1 &": 0,
    "python slow.py woke 6 & echo started": 6,
    "yes | python ok.py | grep absent | cat": 0,
    "yes | head -1 && exit 8": 8,
    "python crash.py || true": 0,
    "bash tests.sh": 0,
    "for n in 1 2; do python flaky.py && break; done": 0,
    "python -c 'import absent'; python trains.py": 0,
    "python forks.py; python becomes.py; python driver.py; echo finished": 0,
    "mkdir .; python ok.py > log": 0,
}


@pytest.fixture(autouse=True)
def _scripts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", sys.executable.rpartition("/")[0], prepend=":")
    for name, text in SCRIPTS.items():
        (tmp_path / name).write_text(text)


def test_a_failure_that_the_shell_drops_fails_the_job_and_one_that_it_handles_does_not(open_lab, tmp_path):
    report = open_lab().run([ts.Job(line) for line in LINES], "blind").wait()
    frame = rows(report)
    assert frame.exit_code.to_dict() == LINES
    assert frame.state.to_dict() == {line: "failed" if code else "done" for line, code in LINES.items()}
    assert (tmp_path / "slept").exists()
    assert frame.error["python crash.py | tee log"].endswith("ValueError: bad batch")
    assert "python crash.py || true is done, though crash.py exited with code 1." in report.notes
    assert any("failed since crash.py exited with code 1, though its shell" in note for note in report.notes)


def test_work_that_is_ended_unfinished_is_not_done(lab):
    lines = {"killed": "python killed.py; echo finished", "left": "sleep 600 & python slow.py woke 0 &"}
    frame = rows(lab.run([ts.Job(line, name) for name, line in lines.items()], "blind").wait())
    assert frame.state.tolist() == ["failed", "failed"]
    assert "killed by a signal" in frame.error.killed
    assert "End the line with `wait`" in frame.error.left


def test_running_out_of_memory_is_known_wherever_the_message_went(lab, tmp_path):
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
    errors = rows(lab.run([ts.Job(line) for line in lines], "dedicated").wait()).error
    assert [error.startswith("ran out of memory") for error in errors] == [True] * 6 + [False]
    assert errors.iloc[0].endswith("Tried to allocate 2.00 GiB")
    assert errors.iloc[-1].endswith("ValueError: bad batch")


def test_a_redirected_job_that_is_crowded_out_runs_again_alone_and_its_secrets_are_masked(lab, tmp_path):
    (tmp_path / "big.py").write_text(
        "import os, time\n"
        "while not os.path.exists('pid'): time.sleep(0.05)\n"
        "if os.path.exists('/proc/' + open('pid').read().strip()) and not open('go', 'w').close():\n"
        "    raise MemoryError(os.environ['MY_SECRET'])"
    )
    jobs = [
        ts.Job("echo $$ >new; mv new pid; until [ -e go ]; do sleep 0.1; done; sleep 2", "partner"),
        ts.Job("python big.py > big.log 2>&1", "big", restartable=True, env={"MY_SECRET": "hunter2-hunter2"}),
    ]
    frame = rows(lab.run(jobs, "blind").wait())
    assert frame.loc["big", ["state", "attempt", "partners"]].tolist() == ["done", 2, []]
    assert (lab.path / "jobs/2/output.log").read_text().endswith("MemoryError: ***************\n")


@pytest.mark.parametrize("line", ["cd x && python a.py", "python a.py |", "echo 'a | b'", "cat <<A | b\nc"])
def test_a_line_that_bash_could_replace_itself_with_or_that_is_unfinished_is_left_alone(line):
    assert Command(["bash", "-c", line], "/").watched() == ["bash", "-c", line]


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
