"""Says where a job's result came from, and runs that job again as it was."""

import base64
import itertools
import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any

from tensorshare.api.handle import RunHandle
from tensorshare.api.submitting import Submission, submit
from tensorshare.core.errors import InputError, warn_caller
from tensorshare.core.functions import Call, is_call
from tensorshare.core.job import Job, changed
from tensorshare.core.slots import SLOT, mark_of
from tensorshare.core.table import Table, note_html
from tensorshare.hook import _tensorshare_files as files
from tensorshare.hook._tensorshare_python import packages_in
from tensorshare.runtime.isolation.claims import link_at
from tensorshare.runtime.keeper.folder import JobFolder
from tensorshare.runtime.kept_calls import MOST_ARGUMENTS_MIB, MOST_FUNCTION_MIB
from tensorshare.runtime.origins import Origin
from tensorshare.runtime.store import JobRow, Store

_MOST_NAMED = 5


@dataclass(frozen=True)
class Interpreter:
    """A Python that a job has used, as its hook has described it."""

    path: str
    version: str
    metadata: Sequence[str]

    @classmethod
    def of(cls, folder: JobFolder) -> "Interpreter | None":
        """Return the last that a job started, since one before it is a launcher's, such as `conda run`."""
        for record in sorted(folder.pythons.glob("*"), key=lambda each: -each.stat().st_mtime_ns):
            if len(lines := os.fsdecode(record.read_bytes()).split("\n")) > 1:
                return cls(lines[0], lines[1], lines[2:])
        return None

    def packages(self, now: bool = False) -> dict[str, str]:
        """Return each package's version by its name, as it was or as it is now."""
        folders = list(dict.fromkeys(map(os.path.dirname, self.metadata)))
        names = (Path(path).stem.split("-") for path in (packages_in(folders) if now else self.metadata))
        found = {name.replace("_", "-"): "".join(rest[:1]) for name, *rest in reversed(list(names))}
        return dict(sorted(found.items(), key=lambda each: each[0].lower()))


class Provenance(Table):
    """Where a job's result came from. What was not recorded is None.

    Attributes:
        command: The command as it ran, with its folders filled in and its secrets masked.
        cwd, out, snapshot: The job's working folder, its output folder, and the copy of its code.
        commit: The git commit at submission.
        diff: The changes to tracked files at submission. Notebooks and hidden files are left out.
        python: The path of the interpreter that the job ran.
        packages: The version of each package that this interpreter had, by name.
        device: The name and the kind of the job's device.

    Example:
        >>> shown = run.show("lr=0.1 seed=0")
        >>> shown.commit, shown.packages["torch"]
    """

    def __init__(self, store: Store, row: JobRow) -> None:
        (job, env_names), run = store.described(row.id), store.run(row.run)
        folder = JobFolder.of(store.folder, row.id)
        origin, python = Origin.read(folder) or Origin({}), Interpreter.of(folder)
        self.command, self.cwd, self.out = _as_it_ran(job, folder), str(job.cwd), str(folder.out)
        self.snapshot = link_at(folder.snapshot) or None
        self.commit, self.diff = origin.commit or None, origin.diff if origin.commit else None
        self.python, self.packages = python and python.path, python and python.packages()
        devices = {d.address: d for d in (*run.former_devices, *run.devices)}.values()
        used = [f"{d.name}, {d.kind}" for d in devices if d.address in row.status.addresses]
        self.device = "; ".join(used) or None
        earlier = [JobFolder.of(store.folder, each).out for each in store.past.attempts_of(row.run, row.name)]
        driver = next((d.driver for d in devices if d.address == row.status.device and d.driver), "")
        shown = {
            "command": self.command,
            "cwd": self.cwd,
            "env": ", ".join(env_names) and f"{', '.join(env_names)} (the values are never stored)",
            "out": self.out,
            "earlier out": ", ".join(dict.fromkeys(str(out) for out in earlier if out != folder.out)),
            "submitted": str(datetime.fromtimestamp(int(row.submitted_at))),
            "device": self.device and self.device + f", driver {driver}" * bool(driver),
            "python": python and f"{python.path} ({python.version})",
            "commit": self.commit and f"{self.commit} on {origin.branch}, in {origin.repository}",
            "snapshot": self.snapshot,
        }
        optional = ("env", "earlier out")
        rows = [{"field": k, "value": v or None} for k, v in shown.items() if v or k not in optional]
        heading = f"{row.name} of run {run.name or run.id}: {'pruned' if row.pruned else row.status.state}"
        again = shlex.join(["tensorshare", "rerun", "--run", run.name or str(run.id), row.name])
        super().__init__(heading, {"field": "str", "value": "str"}, rows, notes=[f"To run it again: {again}"])

    def details(self) -> dict[str, str]:
        """Return the diff and the packages as text, by their titles."""
        packages = " ".join(f"{name}=={version}" for name, version in (self.packages or {}).items())
        found = {"Changes since the commit": self.diff, f"{len(self.packages or ()):,} packages": packages}
        return {title: text for title, text in found.items() if text}

    def __repr__(self) -> str:
        return "\n\n".join([super().__repr__(), *(f"{k}:\n{v.rstrip()}" for k, v in self.details().items())])

    def _repr_html_(self) -> str:
        parts = (
            f"<details><summary>{k}</summary>{note_html(v)}</details>" for k, v in self.details().items()
        )
        return super()._repr_html_() + "".join(parts)


def _as_it_ran(job: Job, folder: JobFolder) -> str:
    """Return a job's masked command with the paths of its folders."""
    folders, line = folder.folders(), job.line
    line = SLOT.sub(lambda slot: mark_of(slot["key"]) if mark_of(slot["key"]) in folders else slot[0], line)
    for mark, path in folders.items():
        line = line.replace(f'"${files.MARKS[mark]}"', shlex.quote(path)).replace(mark, path)
    return line


def rerun(run: RunHandle, name: str, env: Mapping[str, Any], fresh: Submission) -> tuple[int, Job]:
    """Queue a job again as a run of its own, with its snapshot. Return that run's number, and the job.

    Args:
        env: The values of the job's `env`, as far as they are known.
        fresh: The settings for the new run.
    """
    store, row = run.store, run.job(name)
    (job, env_names), folder = store.described(row.id), JobFolder.of(store.folder, row.id)
    snapshot, origin = link_at(folder.snapshot), Origin.read(folder)
    if row.is_pending:
        raise InputError(f"Job {row.name!r} has never started, so it cannot be run again. Use retry.")
    if not (origin or snapshot) or (snapshot and not Path(snapshot).exists()):
        raise InputError(f"Job {row.name!r} has no snapshot, so it cannot be run again as it was.")
    if is_call(job.cmd):
        job = replace(job, cmd=_stored_call(row, job, folder))
    job = changed(job, env=_environment(store, row, job, env_names, env), stage=None)
    _warn_of_other_packages(folder)
    folders = {mark: path for mark, path in folder.folders().items() if mark != files.OUT_MARK}
    number = submit(store, [job], replace(fresh, snapshot=snapshot, origin=origin, folders=folders))
    store.runs.add_patterns(number, store.run(row.run).patterns)
    return number, job


def _stored_call(row: JobRow, job: Job, folder: JobFolder) -> Call:
    """Return the command of a function with the pickles that its job has kept."""
    stored = {path.name: path for path in folder.products.glob(f"{files.CALL_PREFIX}*")}
    function = next((name for name in stored if name.startswith(files.FUNCTION_PREFIX)), None)
    if "trial" in (job.parameters or ()) and not job.sweep:
        raise InputError(
            f"Job {row.name!r} is a trial of lab.optimize. Use study.enqueue_trial to repeat it."
        )
    if function is None:
        raise InputError(
            f"The function of job {row.name!r} was not kept. One is kept only if it holds no secret, and has "
            f"at most {MOST_FUNCTION_MIB} MiB, with {MOST_ARGUMENTS_MIB} MiB of arguments."
        )
    call = Call(job.cmd)
    call.label, call.parameters, call.secrets = job.line, dict(job.parameters or {}), frozenset()
    call.function_digest = function.removeprefix(files.FUNCTION_PREFIX)
    call.function, call.arguments = (_encoded(stored[name]) for name in (function, files.ARGUMENTS))
    call.more_files = {name: _encoded(stored[name]) for name in stored.keys() - {function, files.ARGUMENTS}}
    return call


def _encoded(file: Path) -> str:
    return base64.b64encode(file.read_bytes()).decode()


def _environment(
    store: Store, row: JobRow, job: Job, names: Sequence[str], given: Mapping[str, Any]
) -> dict[str, str]:
    """Return a job's `env`. The values are not stored, but their digest tells whether a guess is right."""
    if set(names) <= set(given):
        return dict(given)
    values = [*map(str, (job.parameters or {}).values()), files.OUT_MARK, "{out}"]
    guesses = [[given[n]] if n in given else [*filter(None, [os.environ.get(n)]), *values] for n in names]
    for guess in itertools.islice(itertools.product(*guesses), 2000):
        if (twin := replace(job, env=dict(zip(names, guess, strict=True)))).digest == store.past.digest(
            row.id
        ):
            return dict(twin.env)
    raise InputError(
        f"Job {row.name!r} had an env ({', '.join(names)}), which is never stored. "
        "Set those variables as they were, or give them as env=."
    )


def _warn_of_other_packages(folder: JobFolder) -> None:
    if not (python := Interpreter.of(folder)):
        return
    if not Path(python.path).exists():
        warn_caller(f"The job's interpreter, {python.path}, is gone. `tensorshare show` lists its packages.")
        return
    now = python.packages(now=True)
    other = [f"{k} {v} is now {now.get(k, 'gone')}" for k, v in python.packages().items() if now.get(k) != v]
    if other:
        more = f", and {len(other) - _MOST_NAMED:,} more" * (len(other) > _MOST_NAMED)
        warn_caller(f"Packages have changed since the job ran: {', '.join(other[:_MOST_NAMED])}{more}.")
