"""What a panel's Run button will do with a batch, and the doing of it.

A job that cannot start is left out, and one that a run already has is not queued a second time.
"""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from tensorshare.api import growing
from tensorshare.api.lab import Lab
from tensorshare.api.prospects import pairing_among
from tensorshare.api.run import Run
from tensorshare.api.submitting import Submission
from tensorshare.api.tuning import searching
from tensorshare.api.tuning.searching import NewSearch
from tensorshare.core.batch_checks import ancestors
from tensorshare.core.configuration import configuration_of
from tensorshare.core.errors import InputError
from tensorshare.core.job import Job
from tensorshare.core.pairing import NamedPairs
from tensorshare.runtime.launches import launches_for

_COPY = "To run them once more, type a new run name."


class Intent(NamedTuple):
    """What starting a batch would do.

    Attributes:
        run: The number of the run that the batch continues, or None for a new run.
        queued: How many jobs would be queued.
        words: What a user should know beforehand, or why nothing would be queued.
    """

    run: int | None
    queued: int
    words: str = ""


def problems_of(lab: Lab, jobs: Sequence[Job]) -> dict[str, str]:
    """Return by name why each job that could never start cannot, as when its command is mistyped."""
    by_program, problems = dict[object, str](), {}
    for job in jobs:
        program = job.cmd.split()[0] if isinstance(job.cmd, str) else (job.cmd[0],)
        if (key := (program, job.cwd, job.workers, job.env.get("PATH"))) not in by_program:
            by_program[key] = _problem(lab, job)
        if by_program[key]:
            problems[job.name] = by_program[key]
    broken = [job for job in jobs if job.name in problems]
    before = ancestors(jobs) if broken else {}
    for job in (job for job in jobs if broken and job.name not in problems):
        for first in broken:
            if first.name in before[job.name] or (first.stage and first.stage.precedes(job.stage)):
                problems.setdefault(job.name, f"it comes after {first.name}, which cannot start.")
    return problems


def _problem(lab: Lab, job: Job) -> str:
    try:
        with warnings.catch_warnings():  # Queueing the job warns again.
            warnings.simplefilter("ignore")
            launches_for([job], lab._devices, dry_run=True)
    except InputError as error:
        return str(error).removeprefix(f"Job {job.name!r}: ")
    return ""


def intent_of(lab: Lab, jobs: Sequence[Job], name: str = "", search: NewSearch | None = None) -> Intent:
    """Say what `start` would do.

    With no name, jobs continue a run that has some of them, if that is still going or is the lab's latest.
    They make a new run if that one has ended, and has nothing to add or nothing to keep.
    """
    store = lab._store
    if name:
        growing.check_name(name)
        if named := store.runs.find(name):
            return _continuing(lab, jobs, named, search)
    numbers = store.run_ids()
    for number in reversed(numbers):
        is_going = bool(store.open_ids(number))
        if (is_going or number == numbers[-1]) and _has_some(lab, jobs, number, search):
            label = store.run(number).name or number
            if name and is_going:
                return Intent(None, len(jobs), f"Run {label} has these jobs too, and is still going.")
            if name:
                break
            intent = _continuing(lab, jobs, number, search)
            if is_going or 0 < intent.queued < len(jobs):
                return intent
            return Intent(None, len(jobs), f"Run {label} had these jobs. They will run again, as a new run.")
    return Intent(None, len(jobs))


def _has_some(lab: Lab, jobs: Sequence[Job], run: int, search: NewSearch | None) -> bool:
    if not search:
        return not set(lab._store.past.configurations(run).values()).isdisjoint(map(configuration_of, jobs))
    with suppress(InputError):
        return bool(_continuing(lab, jobs, run, search))
    return False


def _continuing(lab: Lab, jobs: Sequence[Job], run: int, search: NewSearch | None) -> Intent:
    store = lab._store
    label = store.run(run).name or run
    if search:
        had = list(filter(searching.is_trial, store.jobs(run)))
        searching._check_is_same(store, run, search, had)
        queued, more = max(0, len(jobs) - len(had)), []
    else:
        growth = growing.grow(store, jobs, run, Submission("tensorshare", lab._devices), only_asking=True)
        queued, more = len(growth.queued), growth.notes[1:]
    if not queued:
        state = "is still going with" if store.open_ids(run) else "has already done"
        return Intent(run, 0, f"Run {label} {state} these jobs. {_COPY}")
    rest = f", which already has the other {len(jobs) - queued:,}" * (queued < len(jobs))
    return Intent(run, queued, " ".join([f"{queued:,} will be added to run {label}{rest}.", *more]))


def start(
    lab: Lab,
    jobs: Sequence[Job],
    name: str = "",
    search: NewSearch | None = None,
    pin: NamedPairs = (),
    forbid: NamedPairs = (),
) -> Run:
    """Do what `intent_of` says, and return the run that has the jobs. A search's jobs are its examples."""
    intent = intent_of(lab, jobs, name, search)
    if intent.run and not intent.queued:
        return lab.runs(intent.run)[0]
    submission = lab._submission("tensorshare", name or None, False, None)
    if intent.run:  # The run keeps its own settings.
        submission = replace(submission, name=str(intent.run), max_jobs_per_device=None)
    if search:
        return lab._search(search, len(jobs), submission)[0]
    submission = replace(submission, pairing=pairing_among(jobs, pin, forbid))
    return lab._grow(list(jobs), submission.name, submission)[0]
