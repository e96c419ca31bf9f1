"""Jobs from a list of commands."""

import io

import pytest

import tensorshare as ts

CLEAN = "python train.py --lr 0.1 --seed 1\npython train.py --lr 0.01 --seed 1\n"


def read(text, **options):
    return ts.read_jobs(io.StringIO(text, newline=""), **options)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\ufeff" + CLEAN.rstrip(),
        CLEAN.replace(" ", "\N{NO-BREAK SPACE}"),
        CLEAN.replace("python", "$ python"),
        CLEAN.replace("python", "!python"),
        CLEAN.replace(" --seed", " \\\n--seed"),
        "#!/bin/bash\n# it's a sweep\n\n" + CLEAN.replace("\n", " &  # in the background\n") + "wait\n",
    ],
)
def test_a_list_as_people_save_it_gives_the_clean_ones_jobs(text, tmp_path):
    (tmp_path / "jobs.sh").write_bytes(text.encode())
    assert read(text) == ts.read_jobs(tmp_path / "jobs.sh") == read(CLEAN)
    assert [job.cmd for job in read(text)] == CLEAN.splitlines()


def test_a_job_is_named_by_what_sets_it_apart():
    assert [job.name for job in read(CLEAN)] == ["lr 0.1", "lr 0.01"]
    assert [job.name for job in read("python src/a.py -v\n" * 2)] == ["a.py", "a.py (2)"]
    assert [job.name for job in read("python a.py\npython b.py # name=a.py")] == ["a.py (2)", "a.py"]


def test_a_comment_sets_options_and_a_quoted_hash_is_none():
    a, b = read(
        "echo '# x' a#b # name='the base' steps=50 max_slowdown=2\necho \"#\" # lr=1", max_slowdown=1.1
    )
    assert (a.cmd, a.name, a.steps, a.max_slowdown) == ("echo '# x' a#b", "the base", 50, 2)
    assert (b.cmd, b.steps, b.max_slowdown) == ('echo "#"', None, 1.1)


@pytest.mark.parametrize(
    "comment",
    [
        "# name=x max-slowdown=1.1",
        "# name = x max_slowdown = 1.1",
        "# Name=x max_slowdown=1.1",
        "## name=x, MAX_SLOWDOWN=1.1",
        "#--max-slowdown=1.1 --name=x",
        "# max slowdown: 1.1; name=x",
    ],
)
def test_an_option_is_read_however_it_is_spelt(comment):
    [job] = read(f"python a.py {comment}")
    assert (job.name, job.max_slowdown) == ("x", 1.1)


@pytest.mark.parametrize(
    "line",
    [
        'LR=0.1 DATA="/my data" python a.py',
        "cd /tmp && conda activate x && python a.py",
        "cd /tmp || exit; bash train.sh",
        "export A=1; ./setup",
        "python a.py # name: to be decided",
        "python a.py # it's worse with steps=500, I think",
        "# python b.py # max_slowdown=1.1\npython a.py",
    ],
)
def test_a_line_that_does_work_is_a_job_and_prose_sets_nothing(line):
    [job] = read(line)
    assert job.cmd == line.splitlines()[-1].partition(" #")[0]
    assert (job.steps, job.max_slowdown) == (None, ts.Job("true").max_slowdown)


def test_a_command_may_go_on_over_lines_and_reading_runs_nothing(tmp_path):
    [job] = read(f"cd {tmp_path} &&\n  touch ran $(touch {tmp_path}/ran) 2>&1")
    assert job.cmd.startswith(f"cd {tmp_path} &&   touch")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("cd project", "shell of its own"),
        ("export SEED=1", "shell of its own"),
        ("conda activate torch", "shell of its own"),
        ("LR=0.1", "shell of its own"),
        ('DATA="/my data"', "shell of its own"),
        ("LR=0.1 BS=32", "shell of its own"),
        ("cd /tmp && conda activate x", "shell of its own"),
        ("cd /tmp; source 'my env/bin/activate'", "shell of its own"),
        ("cd runs && source setup.sh", "shell of its own"),
        ("cd runs || exit 1", "shell of its own"),
        ('export A="x;y" NOW=$(date +%s | cut -c1-5)', "shell of its own"),
        ("RATES=(0.1 0.01)", "shell of its own"),
        ('eval "$(conda shell.bash hook)"', "shell of its own"),
        ("ulimit -n 4096", "shell of its own"),
        ("run() { python a.py; }", "shell of its own"),
        ("python a.py # max_slowdwn=1.1", "cannot read"),
        ("python a.py # baseline, max_slowdown=1.1", "cannot read"),
        ("python a.py # max slowdown 1.1", "cannot read"),
        ("python a.py # lr=0.1 steps=50", "cannot read"),
        ("# max_slowdown=1.1", "applies to no job"),
        ("for lr in 1 2; do\npython a.py\ndone", "no loop"),
        ("python a.py 'open", "not a whole command"),
        ("python a.py # steps=many", "cannot read 'steps=many'"),
        ("python a.py # name=a limit=2", "They are: name, workload"),
        ("python a.py # max_slowdown=0.5", "at least 1"),
    ],
)
def test_a_line_that_is_no_job_is_refused_by_number(line, cause):
    with pytest.raises(ts.InputError, match=f"line 3: .*{cause}"):
        read(f"{CLEAN}{line}\npython b.py")


def test_too_many_commands_and_a_name_twice_are_refused(monkeypatch):
    with pytest.raises(ts.InputError, match="more than one line has name=a"):
        read("true # name=a\nfalse # name=a")
    monkeypatch.setattr("tensorshare.core.batch_checks.MOST_QUEUED", 1)
    with pytest.raises(ts.InputError, match="the limit is 1"):
        read(CLEAN)
