"""Adds a batch to a named run: skips what is done, and queues the rest with the run's settings."""

import ast
import functools
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any, NamedTuple

from tensorshare.api import parents
from tensorshare.api.commands import unused
from tensorshare.api.joining import into
from tensorshare.api.metrics.settings import parse
from tensorshare.api.submitting import Again, Overtaken, Submission, submit
from tensorshare.core.batch_checks import check_order
from tensorshare.core.configuration import code_of, configuration_of
from tensorshare.core.errors import InputError
from tensorshare.core.functions import is_call
from tensorshare.core.job import MAX_SLOWDOWN, RUN_SETTINGS, Job, changed
from tensorshare.core.pairing import Pairing
from tensorshare.core.records import ENDED
from tensorshare.runtime.isolation.claims import link_at
from tensorshare.runtime.isolation.versions import loaded_files
from tensorshare.runtime.keeper.folder import JobFolder
from tensorshare.runtime.store import JobRow, Store

_OF_WHOLE_RUN = ("max_slowdown", "metrics")  # The other settings come only from jobs of the same program.
_PACKAGE = Path(__file__).resolve().parents[1]
_MOST_TRIES = 20
_ENDINGS = {"failed": "failed", "cancelled": "was cancelled", "interrupted": "was interrupted"}

Differs = Callable[[Path, str, float], bool]  # This is `_differs`, with a cache.


class Growth(NamedTuple):
    """What became of a batch: its run, the jobs that were queued, the names of the others, and why."""

    run: int
    queued: list[Job]
    skipped: list[str]
    notes: list[str]


def check_name(name: object) -> None:
    """Raise `InputError` unless a run may have this name."""
    if not (isinstance(name, str) and name.strip() and name.isprintable()) or name.strip().isdigit():
        raise InputError(f"A run's name must be one line of text, and no number, not {name!r}.")


def grow(
    store: Store, batch: Sequence[Job], label: str | int, given: Submission, only_asking: bool = False
) -> Growth:
    """Make the run of this name, or add to the run of this name or number.

    Args:
        given: The settings for a new run. Those of an earlier run must not differ where they are no defaults.
        only_asking: Whether to queue nothing, and only say what an earlier run would take.
    """
    for _ in range(_MOST_TRIES):
        with suppress(Overtaken):  # Several processes may be adding to the run at once.
            if (run := store.runs.find(label)) is None:
                return Growth(submit(store, batch, replace(given, name=str(label))), list(batch), [], [])
            return _extend(store, batch, into(store, run, given), only_asking)
        time.sleep(0.05)
    raise InputError(f"Run {label} is being changed by other processes. Try again.")


def _extend(store: Store, batch: Sequence[Job], submission: Submission, only_asking: bool) -> Growth:
    assert submission.run is not None
    run, rows = submission.run, {row.name: row for row in store.jobs(submission.run)}
    earlier = _earlier_attempts(store, run, batch, rows)
    # A job keeps the name that it had, and a new one gets a name that is free.
    taken = {*rows, *(job.name for job in batch)}
    names = {
        job.name: earlier[job.name].name if job.name in earlier else unused(job.name, taken)
        for job in batch
        if job.name in earlier or job.name in rows
    }
    jobs, kept = with_settings(store, run, [_renamed(job, names) for job in batch], rows)
    jobs = parents.with_parents(store, jobs, run, submission.name)
    check_order(jobs, {name for job in jobs for name in job.after})
    differs = functools.cache(_differs)
    again = _reasons_to_run_again(store, run, jobs, rows, differs)
    queued = [job for job in jobs if job.name not in rows or job.name in again]
    skipped = [job.name for job in jobs if job.name in rows and job.name not in again]
    if queued and not only_asking:
        pairing = _restricted(submission.pairing, names, {job.name for job in queued})
        submit(store, queued, replace(submission, again=again, pairing=pairing))
    done = sum(rows[name].status.state == "done" for name in skipped)
    counts = [
        f"{len(queued):,} {'to queue' if only_asking else 'queued'}",
        f"{done:,} skipped as done" * bool(done),
        f"{len(skipped) - done:,} skipped as under way" * (len(skipped) > done),
    ]
    notes = [f"Run {submission.name or run}: {', '.join(filter(None, counts))}."]
    for reason, count in Counter(each.reason for each in again.values()).most_common():
        notes.append(f"{count:,} run{'s' * (count == 1)} again: {reason}.")
    given = {job.name for job in jobs}
    others = [row for row in rows.values() if row.name not in given and row.status.state == "done"]
    if stale := [edit for row in others if (edit := _edit_since(store, row, None, differs))]:
        notes.append(
            f"The run also has {len(stale):,} done with older code, and not given again: {stale[0]}."
        )
    if renamed := [new for old, new in names.items() if old not in earlier]:
        notes.append(
            f"Other commands had {len(renamed):,} of the names, so those are now like {renamed[0]!r}."
        )
    if kept and queued:
        notes.append(f"The jobs keep the run's {', '.join(kept)}.")
    return Growth(run, queued, skipped, notes)


def _earlier_attempts(
    store: Store, run: int, batch: Sequence[Job], rows: Mapping[str, JobRow]
) -> dict[str, JobRow]:
    """Return, by the name of each job that the run already has, the latest attempt at its configuration."""
    stored, by_key = store.past.configurations(run), defaultdict[str | None, list[JobRow]](list)
    for row in rows.values():
        by_key[stored.get(row.id)].append(row)
        by_key[store.past.digest(row.id)].append(row)
    found, used = {}, set[int]()
    for job in batch:
        # A job that is not of a sweep may still have the very command of one.
        is_plain = not (job.sweep or job.parameters) and job.name == job.line
        same = [row for row in by_key[job.digest] if is_plain or row.name == job.name or _is_plain(row, job)]
        candidates = [row for row in (*by_key[configuration_of(job)], *same) if row.id not in used]
        if candidates:
            found[job.name] = next((row for row in candidates if row.name == job.name), candidates[0])
            used.add(found[job.name].id)
    return found


def _is_plain(row: JobRow, twin: Job) -> bool:
    """Tell whether a job that has the command of `twin` was given with no name or parameters of its own."""
    return row.name == twin.line and "parameters" not in row.options


def _renamed(job: Job, names: Mapping[str, str]) -> Job:
    name, after = names.get(job.name, job.name), tuple(names.get(each, each) for each in job.after)
    return job if (name, after) == (job.name, job.after) else changed(job, name=name, after=after)


def _restricted(pairing: Pairing, names: Mapping[str, str], queued: set[str]) -> Pairing:
    """Return the pairing under the jobs' new names, less the pins of which a job is skipped."""
    pins = {names.get(a, a): names.get(b, b) for a, b in pairing.pinned.items()}
    apart = {names.get(a, a): frozenset(names.get(b, b) for b in bs) for a, bs in pairing.apart.items()}
    return Pairing({a: b for a, b in pins.items() if {a, b} <= queued}, apart)


def with_settings(
    store: Store, run: int, batch: Sequence[Job], rows: Mapping[str, JobRow]
) -> tuple[list[Job], list[str]]:
    """Fill in what jobs have left unset with what the run's jobs agree on, and say what that was."""
    lines, by_program = store.past.lines(run), defaultdict[tuple[str, ...], list[JobRow]](list)
    for row in rows.values():
        by_program[parse(row.options.get("sweep") or lines[row.id])[0]].append(row)
    of_run = {name: value for name, value in _agreed(rows.values()).items() if name in _OF_WHOLE_RUN}
    agreed = {program: of_run | _agreed(some) for program, some in by_program.items()}
    jobs, kept = [], dict[str, None]()
    for job in batch:
        line = job.sweep or (job.line.partition("(")[0] if is_call(job.cmd) else job.line)
        settings = {} if job.objective else agreed.get(parse(line)[0], of_run)
        settings = {name: value for name, value in settings.items() if name in job.unset}
        kept |= dict.fromkeys(name if name == "metrics" else f"{name}={v!r}" for name, v in settings.items())
        jobs.append(changed(job, **settings) if settings else job)
    return jobs, list(kept)


def _agreed(rows: Iterable[JobRow]) -> dict[str, Any]:
    """Return the settings, other than defaults, that all of these jobs have."""
    every = [
        {**row.options, "max_slowdown": row.max_slowdown} for row in rows if "objective" not in row.options
    ]
    common = {name: every[0][name] for name in RUN_SETTINGS if every and name in every[0]}
    if common.get("max_slowdown") == MAX_SLOWDOWN:
        del common["max_slowdown"]
    return {name: value for name, value in common.items() if all(each.get(name) == value for each in every)}


def _reasons_to_run_again(
    store: Store, run: int, batch: Sequence[Job], rows: Mapping[str, JobRow], differs: Differs
) -> dict[str, Again]:
    """Say why each job that has ended must run again: it is not done, or its code or inputs are new."""
    again, jobs, now = dict[str, Again](), {job.name: job for job in batch}, time.time()

    @functools.cache
    def latest_parent(after: tuple[str, ...]) -> JobRow | None:
        return max(
            parents.parent_rows(store, run, after, rows, now), key=lambda r: r.submitted_at, default=None
        )

    order = TopologicalSorter({job.name: job.after for job in batch}).static_order()
    reopened: dict[
        str, Job
    ] = {}  # For each list of commands, this has the queued job that is waited for first.
    for job in sorted(
        (jobs[name] for name in order if name in jobs), key=lambda j: j.stage.number if j.stage else 0
    ):
        row = rows.get(job.name)
        if row and row.status.state in ENDED:
            new = [name for name in job.after if name in again or (name in jobs and name not in rows)]
            first = reopened.get(job.stage.source) if job.stage else None
            new += [first.name] if first and first.stage and first.stage.precedes(job.stage) else []
            began_at, parent = row.submitted_at + (row.status.queued_s or 0.0), latest_parent(job.after)
            new += [parent.name] if parent and parent.submitted_at > began_at else []
            edit = _edit_since(store, row, job, differs)
            if row.status.state != "done":
                again[job.name] = Again(
                    row.id, f"the last attempt {_ENDINGS[row.status.state]}", not (edit or new)
                )
            elif edit or new:
                again[job.name] = Again(row.id, edit or f"it comes after {new[0]}, which is newer", False)
        if job.stage and job.stage.until is not None and (not row or job.name in again):
            reopened.setdefault(job.stage.source, job)
    return again


def _edit_since(store: Store, row: JobRow, job: Job | None, differs: Differs) -> str:
    """Say which code has changed since an attempt loaded it, or return "". `job` is the one given now."""
    folder = JobFolder.of(store.folder, row.id)
    snapshot, files = link_at(folder.snapshot), loaded_files(folder)
    if (
        files is None and snapshot and row.status.device
    ):  # It ran on another machine, and may have loaded any.
        files = {Path("/", path.relative_to(snapshot)) for path in Path(snapshot).rglob("*.py")}
    files, caller = files or set(), getattr(sys.modules["__main__"], "__file__", None)
    # The script that submits a function also has the grid, and the function's own code is in its fingerprint.
    if caller and Path(caller).resolve() in files and is_call(store.described(row.id)[0].cmd):
        files.remove(Path(caller).resolve())
    for path in sorted(files):
        if not path.is_relative_to(_PACKAGE) and differs(path, snapshot, row.submitted_at):
            return f"{path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path} has changed"
    if job and is_call(job.cmd) and code_of(job) != code_of(store.described(row.id)[0]):
        return "the function, or something that it refers to, has changed"
    return ""


def _differs(path: Path, snapshot: str, at: float) -> bool:
    """Tell whether a file is not as a snapshot has it or, if that lacks it, as it was at this Unix time."""
    copy = Path(f"{snapshot}{path}")
    if not (snapshot and copy.exists()):
        return path.exists() and path.stat().st_mtime > at
    if not path.exists():
        return True
    old, new = copy.read_bytes(), path.read_bytes()
    with suppress(SyntaxError, ValueError, RecursionError):  # Comments and layout change no result.
        if old != new and path.suffix == ".py":
            return ast.dump(ast.parse(old)) != ast.dump(ast.parse(new))
    return old != new
