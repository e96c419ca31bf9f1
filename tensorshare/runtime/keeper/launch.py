"""Turns a user's job into the command line and environment that will run it, with the hook in place."""

import functools
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path

from tensorshare import hook
from tensorshare.core.errors import InputError, warn_caller
from tensorshare.core.functions import Call
from tensorshare.core.job import Job
from tensorshare.hook._tensorshare_files import (
    ARGUMENTS,
    BEST_VARIABLE,
    CAP_VARIABLE,
    CLAIMS_VARIABLE,
    DRY_RUN_VARIABLE,
    FUNCTION_PREFIX,
    PARENT_VARIABLE,
    SUSPEND_VARIABLE,
)
from tensorshare.runtime.keeper.folder import Launch
from tensorshare.runtime.keeper.inheritance import own_settings
from tensorshare.runtime.keeper.suspending import RESTARTS_VARIABLE

HOOK_FOLDER = str(Path(hook.__file__).parent)
_DEFAULTS = {
    "PYTHONUNBUFFERED": "1",  # Otherwise the log of a job that is killed lacks its last output.
    # JAX and TensorFlow would otherwise take most of the card, whatever they need.
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",
}
_DRY_RUN = {
    DRY_RUN_VARIABLE: "1",
    "WANDB_MODE": "disabled",
    "COMET_MODE": "offline",
    "COMET_DISABLE_AUTO_LOGGING": "1",
    "NEPTUNE_MODE": "debug",
    "DISABLE_MLFLOW_INTEGRATION": "TRUE",
    "CLEARML_OFFLINE_MODE": "1",
}
_RANK_VARIABLES = ("MASTER_ADDR", "RANK", "LOCAL_RANK", "WORLD_SIZE")
# This matches the quoted and escaped parts of a shell line, so that they can be left alone.
QUOTED = r"""'[^']*'|"(?:\\.|[^"\\])*"|\\."""
# `PYTHONPATH=src python train.py` would drop the hook.
_SETS_PATH = re.compile(rf"{QUOTED}|(?P<found>(?<![^\s;&|(])PYTHONPATH=)")
# `CUDA_VISIBLE_DEVICES=1 python train.py` would leave the device that was booked.
_SETS_DEVICE = re.compile(rf"{QUOTED}|(?P<found>(?<![^\s;&|(])CUDA_VISIBLE_DEVICES=)")
_LAUNCHER = re.compile(
    r"(?<![\w.-])(torchrun|torch\.distributed\.(run|launch)|accelerate[ -]launch)(?![\w./-])"
)


def prepare(job: Job, dry_run: bool, inherited: Mapping[str, str | None] | None = None) -> Launch:
    """Return the launch for a job, or for a dry run of it. Warn if it sets CUDA_VISIBLE_DEVICES.

    Args:
        inherited: Variables that the job inherits in place of this process's. None unsets one.

    Raises:
        InputError: If the job's working folder or its program does not exist.
    """
    if not job.cwd.is_dir():
        raise InputError(f"Job {job.name!r}: no such folder: {job.cwd}")
    line = job.cmd if isinstance(job.cmd, str) else ""
    if "CUDA_VISIBLE_DEVICES" in job.env or any(match["found"] for match in _SETS_DEVICE.finditer(line)):
        warn_caller(f"Job {job.name!r} sets CUDA_VISIBLE_DEVICES, which is ignored. Use ts.Lab(devices=...).")
    given = {**_DEFAULTS, **os.environ, **(inherited or {}), **job.env}
    env = {name: value for name, value in given.items() if value is not None}
    env.pop(DRY_RUN_VARIABLE, None)  # With this set, a real run's files would be thrown away.
    for name in (CLAIMS_VARIABLE, PARENT_VARIABLE, BEST_VARIABLE):  # The submitter may be a job itself.
        env.pop(name, None)
    env |= _DRY_RUN if dry_run else {}
    env[CAP_VARIABLE] = str(job.memory_cap_mib or "")
    if "MASTER_PORT" not in job.env:  # An inherited port would be the same for every job.
        env.pop("MASTER_PORT", None)
        env.pop("PET_MASTER_PORT", None)
    if job.workers > 1:  # Inherited rank variables would describe some other job.
        env = {name: value for name, value in env.items() if name in job.env or name not in _RANK_VARIABLES}
    if env.get("MPLBACKEND", "").startswith("module://matplotlib_inline"):
        del env["MPLBACKEND"]  # This is the notebook's backend, which another environment may not have.
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [HOOK_FOLDER, env.get("PYTHONPATH")]))
    search = _search_path(job.cwd, env.get("PATH", os.defpath))
    if isinstance(job.cmd, str):
        _check_line(job, job.cmd, search)
    else:
        _check_program(job, job.cmd[0], search)
    suspend = "never" if dry_run else job.suspend
    env[SUSPEND_VARIABLE], env[RESTARTS_VARIABLE] = suspend or "", "0"
    keep = not dry_run and (job.restartable or job.retries > 0)
    spawns = job.spawns or bool(_LAUNCHER.search(line or " ".join(job.cmd)))
    launch = Launch(argv_of(job), str(job.cwd), env, "", keep, job.device_as_number, suspend, spawns)
    return launch.replace(files=files_of(job), settings=own_settings())


def argv_of(job: Job) -> list[str]:
    """Return the words that start a job's command."""
    if not isinstance(job.cmd, str):
        return list(job.cmd)
    # The variable is renamed rather than removed, so that the rest of the line parses as it did.
    line = _SETS_DEVICE.sub(lambda m: f"IGNORED_{m[0]}" if m["found"] else m[0], job.cmd)
    hooked = f"PYTHONPATH={shlex.quote(HOOK_FOLDER)}:"
    return [shell(), "-c", _SETS_PATH.sub(lambda m: hooked if m["found"] else m[0], line)]


def files_of(job: Job) -> dict[str, str]:
    """Return the `Launch.files` of a job. Only a function that was given in this process has any."""
    if not isinstance(job.cmd, Call):
        return {}
    call = job.cmd
    return {
        FUNCTION_PREFIX + call.function_digest: call.function,
        ARGUMENTS: call.arguments,
        **call.more_files,
    }


@functools.lru_cache(maxsize=16)
def _search_path(cwd: Path, path: str) -> str:
    return os.pathsep.join(str(cwd / folder) for folder in path.split(os.pathsep))


@functools.cache
def shell() -> str:
    """Return the path of the shell that runs command lines, which is bash if it is installed."""
    return shutil.which("bash") or "/bin/sh"


def _check_line(job: Job, line: str, search: str) -> None:
    """Check a shell line's first word, if it is plain. The shell reports any other mistake in the log."""
    word = line.split()[0]
    if re.fullmatch(r"[\w./+-]+", word) and "()" not in line and ("/" in word or not _is_builtin(word)):
        _check_program(job, word, search)


@functools.cache
def _is_builtin(word: str) -> bool:
    probe = [shell(), "-c", 'command -v -- "$0"', word]
    return subprocess.run(probe, env={"PATH": os.devnull}, capture_output=True, check=False).returncode == 0


def _check_program(job: Job, word: str, search: str) -> None:
    if shutil.which(job.cwd / word if "/" in word else word, path=search):
        return
    hint = ""
    if (job.cwd / word).is_file():
        hint = f" That file is not an executable on the PATH: try 'python {word}'."
    elif " " in word:
        hint = " In a list, give each word separately."
    raise InputError(f"Job {job.name!r}: no such command: {word!r} was not found.{hint}")
