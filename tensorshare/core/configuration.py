"""Tells when two jobs do the same work, so that a named run need not do it twice."""

import re

from tensorshare.core.functions import RUNNER, is_call
from tensorshare.core.job import Job, digest_of

_CODE_AT = 2 + len(RUNNER)  # The command of a function has the function's fingerprint here.


def configuration_of(job: Job) -> str:
    """Return a digest of a job's command, folder and `env`, but not of its code.

    The order of a sweep's parameters or a function's arguments makes no difference. A name does, as far as
    it says more than the command: that is how a user asks for one command twice.
    """
    words = job.cmd.split() if isinstance(job.cmd, str) else list(job.cmd)
    parameters = sorted(f"{name}={value!s}" for name, value in (job.parameters or {}).items())
    if is_call(job.cmd):
        words = [words[_CODE_AT - 1], *sorted(words[_CODE_AT + 1 :])]
    elif job.sweep:
        words = sorted(words)
    said = {*_tokens(job.line), *_tokens(" ".join(parameters))}
    name = re.sub(r" \(\d+\)$", "", job.name)  # A number in brackets only keeps two names apart.
    label = [token for token in _tokens(name) if token not in said]
    return digest_of([words, parameters, label, str(job.cwd), sorted(job.env.items()), job.workers])


def code_of(job: Job) -> str:
    """Return the fingerprint of a job's function, or "" for a command."""
    return job.cmd[_CODE_AT] if is_call(job.cmd) else ""


def _tokens(text: str) -> list[str]:
    return re.findall(r"\w+", text)
