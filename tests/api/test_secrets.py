"""What counts as a secret, and that nothing which people share shows one."""

import io
from dataclasses import replace

import pytest

import tensorshare as ts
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
        "--eos-token '<|endoftext|>' --pass 2 --patience 10 --author ada99 --use-auth-token True",
        '--api-key $KEY --token "${HF_TOKEN}" --password "$(cat pw)" --api-key-env OPENAI_KEY',
        "--credentials creds.json --token-file Secrets/hf1 --no-password --lr 0.1 --secret > out",
        "--repo ssh://git@example.invalid:22/x --name sk-learn-baseline-2 --prompt 'the bearer of news'",
    ],
)
def test_what_is_no_secret_stays_readable(words):
    assert ts.Job(f"python train.py {words}").name == f"python train.py {words}"


def test_a_short_password_and_a_well_known_token_are_masked():
    assert "abc" not in ts.Job(["python", "train.py", "--password", "abc", "hf_" + "abcD" * 8]).name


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
