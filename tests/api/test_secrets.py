"""What counts as a secret, and that nothing which people share shows one."""

import functools
import io
import json
import os
import signal
import sqlite3
import subprocess
import sys
import traceback
from contextlib import closing
from dataclasses import replace

import pytest
from helpers import TESTS, until
from hypothesis import given
from hypothesis import strategies as st

import tensorshare as ts
from tensorshare.api import outputs
from tensorshare.core.job import secrets_of_job
from tensorshare.core.secrets import masked

TOKEN = "Zq7xW2-p9Lk4vB"


@pytest.mark.parametrize(
    "form",
    [
        "python train.py --api-key %% --lr 0.1",
        "python train.py --token=%%",
        "python train.py --wandb_key '%%'",
        "python train.py --hfToken \\\n  %%",
        'HF_TOKEN="%%" python train.py',
        "python train.py +logger.api_key=%%",
        "docker run --env=AWS_SECRET_ACCESS_KEY=%% image",
        "bash -c 'python train.py --password %%' && echo 'done'",
        "python train.py --db postgres://me:%%@db/runs",
        "fetch 'https://example.invalid/data?access_token=%%&page=2'",
        "fetch -H 'Authorization: Bearer %%' example.invalid",
        "python train.py --slack-webhook %%",
        "fetch -H 'X-Api-Key: %%' example.invalid",
        """python train.py --config '{"lr": 0.1, "api_key": "%%"}'""",
        ["python", "train.py", "--api-key", "%%"],
        ["python", "train.py", "--password=%%"],
    ],
)
def test_a_job_keeps_its_secret_and_shows_only_the_rest(form):
    cmd = form.replace("%%", TOKEN) if isinstance(form, str) else [w.replace("%%", TOKEN) for w in form]
    job = ts.Job(cmd)
    assert secrets_of_job(job) == {TOKEN}
    assert TOKEN in str(job.cmd)
    assert "Zq" not in repr(job)
    line = form if isinstance(form, str) else " ".join(form)
    assert job.name == job.line == line.replace("%%", masked(TOKEN, [TOKEN]))
    assert replace(job) == job


@pytest.mark.parametrize(
    "words",
    [
        "--max-tokens 512 --tokenizer gpt2 --sort-key loss",
        "--metric-key eval/top1_accuracy --key-dim 64 --pad-token-id 50256 --token-budget 100000000",
        "--token-dropout 0.30000000000000004 --secret-size 100 --key resnet101",
        "--eos-token '<|endoftext|>' --pass 2 --patience 10 --author ada99 --use-auth-token True",
        '--api-key $KEY --token "${HF_TOKEN}" --password "$(cat pw)" --api-key-env OPENAI_KEY',
        "--mask-token MASK1 --first-pass beam5 --split-key fold=3 --secret-bits 4096 --password-length 1024",
        "--credentials creds.json --token-file Secrets/hf1 --no-password --lr 0.1 --secret > out",
        "--repo ssh://git@example.invalid:22/x --name sk-learn-baseline-2 --prompt 'the bearer of news'",
    ],
)
def test_what_is_no_secret_stays_readable(words):
    assert ts.Job(f"python train.py {words}").name == f"python train.py {words}"


def test_a_short_password_and_a_well_known_token_are_masked():
    assert "abc" not in ts.Job(["python", "train.py", "--password", "abc", "hf_" + "abcD" * 8]).name
    for form in ("wandb login {} && train", "wandb login --relogin '{}'; train", "fetch github_pat_{}"):
        assert "abc" not in ts.Job(form.format("abc1" * 10)).name


@pytest.mark.parametrize(
    ("cmd", "name"),
    [("train", "api_key"), ("train {api_key}", "api_key"), ("train --token {t}", "t"), (dict, "api_key")],
)
def test_a_sweep_over_secrets_tells_its_jobs_apart_and_shows_none(cmd, name):
    jobs = ts.sweep(cmd, {name: [TOKEN, TOKEN + "2"], "lr": 0.1}, profile_by=name)
    assert len({job.name for job in jobs}) == len({job.parameters[name] for job in jobs}) == 2
    assert "Zq" not in repr([jobs, [job.line for job in jobs]])


def test_a_list_of_commands_and_errors_show_no_secret():
    lines = f"train --api-key {TOKEN}\ntrain --api-key {TOKEN}2\n"
    assert "Zq" not in repr(ts.read_jobs(io.StringIO(lines)))
    with pytest.raises(ts.InputError, match="export HF_TOKEN=") as refused:
        ts.read_jobs(io.StringIO(f"export HF_TOKEN={TOKEN}"))
    assert "Zq" not in repr([refused.value, refused.value.__cause__])


def all_that_shows(lab, run):
    tables = (run.to_frame(), run.results(), run.events(), run.metrics(), lab.history().to_frame())
    logs = map(run.logs, run.to_frame().name)
    return " ".join([repr(run), run._repr_html_(), *(table.to_csv() for table in tables), *logs])


def test_a_job_gets_its_token_which_nothing_shows_while_it_runs_or_afterwards(lab, tmp_path):
    script = 'echo "got $2"; echo $2 >> got; until [ -e go ]; do sleep 0.05; done; exit 1'
    (tmp_path / "train.sh").write_text(script)
    line = f"sh train.sh --api-key {TOKEN}"
    run = lab.run(ts.Job(line, cwd=tmp_path), "dedicated")
    assert until(lambda: run.logs(line)) == "got " + "*" * len(TOKEN)
    assert "Zq" not in next(run.follow(line)) + all_that_shows(lab, run)
    (tmp_path / "go").touch()
    run.wait()
    assert run.retry(line) == [masked(line)]
    assert "got ***" in repr(run.wait())
    assert "Zq" not in all_that_shows(lab, run)
    assert (tmp_path / "got").read_text().split() == [TOKEN, TOKEN]


def test_a_followed_log_hides_a_token_that_comes_in_two_pieces(lab, tmp_path):
    wait = "until [ -e go ]; do sleep 0.05; done; rm go"
    lines = ['printf "got %.9s" $HF_TOKEN', wait, 'echo "${HF_TOKEN#?????????} and"', wait, "printf h"]
    (tmp_path / "train.sh").write_text("\n".join(lines))
    run = lab.run(
        ts.Job("sh train.sh", "job", cwd=tmp_path, env={"HF_TOKEN": "hf_hunter2_given"}), "dedicated"
    )
    until(lambda: run.logs("job"))
    pieces = run.follow("job")
    shown = next(pieces)
    (tmp_path / "go").touch()
    shown += next(pieces)
    (tmp_path / "go").touch()
    assert shown + "".join(pieces) == f"got {'*' * 16} and\nh"


@given(st.lists(st.text("abé", max_size=6)), st.lists(st.text("abé", min_size=1, max_size=4), max_size=3))
def test_no_secret_shows_wherever_a_text_is_cut(pieces, secrets):
    text, secrets = "".join(pieces).encode(), [secret.encode() for secret in secrets]
    shown = "".join(outputs.hidden(pieces, secrets)).encode()
    assert not any(secret in shown for secret in secrets)
    covered = {
        at + n for s in secrets for at in range(len(text)) if text.startswith(s, at) for n in range(len(s))
    }
    assert len(shown) == len(text)
    assert all(shown[at] == text[at] for at in range(len(text)) if at not in covered)


def test_a_functions_exception_and_metrics_hold_no_token(lab, monkeypatch):
    def train(api_key):
        ts.log(config=api_key, password=api_key[:-1])
        raise PermissionError(13, os.environ["HF_TOKEN"], api_key) from KeyError(os.environ["HF_TOKEN"])

    run = lab.run([])
    for submit in (lambda: run.add(ts.Job(functools.partial(train, api_key=TOKEN))), run.retry):
        with monkeypatch.context() as patch:
            patch.setenv("HF_TOKEN", "Zq-in-the-environment")
            submit()
        with pytest.raises(PermissionError) as raised:
            run.result()
        assert raised.value.filename == "*" * len(TOKEN)
        assert "Zq" not in "".join(traceback.format_exception(raised.value)) + all_that_shows(lab, run)


def test_a_submitter_that_is_killed_half_way_leaves_no_token(lab):
    code = f"""
import os, tensorshare as ts
from tensorshare.runtime.finisher import OnFinish
register = OnFinish.register
OnFinish.register = lambda *given: (register(*given), os.kill(os.getpid(), 9))
ts.Lab({str(lab.path)!r}, ["cpu:0"]).run(ts.sweep("true", dict(seed=[1, 2])), "blind", on_finish="true")
"""
    ended = subprocess.run([sys.executable, "-c", code], env=os.environ | {"HF_TOKEN": TOKEN}, check=False)
    assert ended.returncode == -signal.SIGKILL
    until(lambda: not [*lab.path.glob("jobs/*"), *lab.path.glob("runs/*/*")])
    assert lab.runs() == []


@pytest.mark.parametrize("version", [1, 2])
def test_a_run_that_a_release_stored_shows_no_token(tmp_path, version):
    line = f"python train.py --password abc --api-key {TOKEN}"
    with closing(sqlite3.connect(tmp_path / "lab.sqlite")) as db, db:
        db.executescript((TESTS / "data" / f"store-v{version}.sql").read_text())
        db.execute("UPDATE jobs SET state = 'failed' WHERE state IN ('queued', 'running', 'suspended')")
        db.execute("UPDATE jobs SET name = ? || ' ' || name, command = json_quote(?)", (line, line))
        db.execute("UPDATE jobs SET status = json_set(status, '$.partners', json_array(?))", (line,))
        options = {"parameters": {"api_key": TOKEN}, "metrics": {"token_acc": r"token_acc=(\S+)"}}
        db.execute("UPDATE jobs SET options = ?", (json.dumps(options),))
        db.execute("UPDATE events SET detail = 'beside ' || ?", (line,))
    lab = ts.Lab(tmp_path, ["cpu:0"])
    shown = all_that_shows(lab, lab.runs()[0])
    assert masked(line) in shown
    assert lab._store.jobs(lab.runs()[0].id)[0].options["metrics"] == options["metrics"]
    assert "Zq" not in shown
