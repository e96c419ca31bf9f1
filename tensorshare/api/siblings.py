"""Finds the sweeps in a plain list of jobs, so that their jobs share a profile as those of `ts.sweep` do.

Siblings are jobs that differ only in settings which are well known to change neither speed nor memory.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from tensorshare.core.job import Job, digest_of, on_workers
from tensorshare.core.records import DeviceInfo
from tensorshare.runtime.keeper.launch import QUOTED
from tensorshare.runtime.store import Store

# These two match a setting's name, in lower case and with "_" between its words. The first is for numbers.
_HARMLESS_NUMBER = re.compile(
    r"(?!(n|num)_)(\w+_)?(seed|random_state|lr|learning_rate|wd|weight_decay|dropout|momentum)"
    r"|(\w+_)?(lr_decay|lr_gamma|dropout_(p|prob|rate)|drop_path|drop_(path_)?rate|label_smoothing|beta_?[12])"
    r"|(\w+_)?(warmup_(steps|ratio|epochs)|max_grad_norm|grad_clip|adam_eps(ilon)?|fold_(id|idx|index))"
    r"|((data|dataset|cv|val|test)_)?fold|pythonhashseed"
)
_HARMLESS_TEXT = re.compile(
    r"(\w+_)?(out|output|save|log|logging|results?|work|run|exp|default_root)_?(dir|folder|path|file)"
    r"|(\w+_)?(run|exp|experiment|job|trial|logger)_?(name|id)"
    r"|out|output|(\w+_)?wandb_(name|group|run_group|project|tags|notes|dir)"
)
_NUMBER = re.compile(r"""["']?[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?["']?""", re.IGNORECASE)
_SHELL_WORD = re.compile(rf"(?:{QUOTED}|[^\s;&|<>()])+|[\S\n]")
# This matches `--lr=0.1`, Hydra's `+optim.lr=0.1` and `LR=0.1`, but not a program that is given as one word.
_ASSIGNMENT = re.compile(r"--[\w.-]+=.*|[-+\w.]+=[^\s;]*")
_ANY = "\0"  # This stands for a harmless value. No command can hold it.


def with_shared_profiles(store: Store, devices: Iterable[DeviceInfo], batch: Sequence[Job]) -> list[Job]:
    """Return the batch, with one `workload` for the siblings that have neither that nor a stored profile.

    They get the key of a sibling that has a profile, or else one that is the same in every batch. A job with
    no sibling in the batch gets that second key too, if an earlier batch has used it.
    """
    sweeps = defaultdict(list)
    for job in batch:
        if key := _sweep_key(job):
            sweeps[key].append(job)
    if not sweeps:
        return list(batch)
    kinds = {device.kind for device in devices}
    profiled, used = (
        {key for kind in kinds for key in store.measurements.paces(kind)},
        store.measurements.workloads(),
    )
    shared: dict[str, str] = {}
    for key, jobs in sweeps.items():
        own_keys = dict.fromkeys(job.profile_key for job in jobs)
        if len(own_keys) > 1 or key in used:
            chosen = next((own for own in own_keys if own in profiled), key)
            shared |= {job.name: chosen for job in jobs if job.profile_key not in profiled}
    return [replace(job, workload=shared[job.name]) if job.name in shared else job for job in batch]


def _sweep_key(job: Job) -> str | None:
    """Return a profile key that is the same for all of a job's siblings, or None if it can have none."""
    if job.workload is not None or job.objective:
        return None
    in_shell = isinstance(job.cmd, str)
    given = _SHELL_WORD.findall(job.cmd) if isinstance(job.cmd, str) else list(job.cmd)
    words = [_masked(word, before, in_shell) for before, word in zip(["", *given], given, strict=False)]
    env = {name: _ANY if _is_harmless(name, value) else value for name, value in job.env.items()}
    if words == given and env == job.env:
        return None
    return on_workers(digest_of([words, str(job.cwd), sorted(env.items())]), job.workers)


def _masked(word: str, before: str, in_shell: bool) -> str:
    """Return a word of a command with `_ANY` in place of a harmless value. `before` is the previous word."""
    if (before.startswith("-") and _is_harmless(before, word)) or (in_shell and before == ">"):
        return _ANY
    name, _, value = word.partition("=")
    return f"{name}={_ANY}" if _ASSIGNMENT.fullmatch(word) and _is_harmless(name, value) else word


def names_an_output(name: str) -> bool:
    """Tell whether an option of this name only says where results go, or what they are called."""
    return _kind_of_value(name) == "text"


def _is_harmless(name: str, value: str) -> bool:
    kind = _kind_of_value(name)
    return bool(_NUMBER.fullmatch(value)) if kind == "number" else kind == "text" and value[:1] != "-"


@functools.lru_cache(maxsize=1024)
def _kind_of_value(name: str) -> str:
    """Return "number" or "text" for the name of a harmless option or variable, and "" for any other."""
    plain = re.sub(r"[.-]", "_", name.lstrip("-+").lower())
    return (
        "number" if _HARMLESS_NUMBER.fullmatch(plain) else "text" if _HARMLESS_TEXT.fullmatch(plain) else ""
    )
