"""Finds the jobs that a job comes `after`, and writes the marks of folders into its command."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

from tensorshare.api.handle import matching_names
from tensorshare.api.sweep_commands import CommandWriter, environment, is_in_f_string
from tensorshare.core.errors import InputError
from tensorshare.core.functions import is_call
from tensorshare.core.job import Job, changed
from tensorshare.core.slots import SLOT, mark_of
from tensorshare.runtime.store import JobRow, Store

_OF_RUN = re.compile(r"run (\d+)")  # A job that comes after another run has this in `after`.


def with_parents(store: Store, batch: Sequence[Job], run: int | None, run_name: str | None) -> list[Job]:
    """Return the batch with only jobs' names and other runs, as in "run 3", in each `after`.

    Raises:
        InputError: A job comes after something that is not there.
    """
    if not any(job.after for job in batch):
        return list(batch)
    rows = store.jobs(run) if run else []
    after = {row.name: row.options.get("after", ()) for row in rows} | {job.name: job.after for job in batch}
    swept = [row.name for row in rows if "sweep" in row.options] + [job.name for job in batch if job.sweep]
    meant: dict[str, list[str]] = {}

    def names_for(given: str, job: Job) -> list[str]:
        if found := [name for name in swept if name.startswith(f"{given} ")]:
            return found
        other = store.runs.find(number[1] if (number := _OF_RUN.fullmatch(given)) else given)
        if other not in (None, run):
            return [f"run {other}"]
        # A job's own run, or a wildcard, stands for the jobs that do not themselves wait for it.
        found = list(after) if other or given == run_name else matching_names(given, after)
        later = _descendants([each.name for each in batch if given in each.after], after)
        if found := [name for name in found if name not in later]:
            return found
        raise InputError(
            f"Job {job.name!r} comes after {given!r}, which is not a job of this run, a sweep or a run."
        )

    resolved = []
    for job in batch:
        for given in (given for given in job.after if given not in after and given not in meant):
            meant[given] = names_for(given, job)
        names = [name for given in job.after for name in meant.get(given, [given])]
        resolved.append(job if list(job.after) == names else changed(job, after=names))
    return resolved


def _descendants(first: Collection[str], after: Mapping[str, Sequence[str]]) -> set[str]:
    """Return these jobs and all that come after them."""
    children, found, pending = defaultdict[str, list[str]](list), set(first), list(first)
    for name, parents in after.items():
        for parent in parents:
            children[parent].append(name)
    while pending:
        pending += (new := [name for name in children[pending.pop()] if name not in found])
        found.update(new)
    return found


def other_runs(after: Sequence[str], own: Collection[str]) -> dict[str, int]:
    """Return the numbers of the runs in an `after`, given the names of the jobs of its own run."""
    return {name: int(found[1]) for name in after if name not in own and (found := _OF_RUN.fullmatch(name))}


def parent_rows(
    store: Store, run: int, after: Sequence[str], own: Mapping[str, JobRow], at: float
) -> Iterator[JobRow]:
    """Yield the latest attempts of the jobs that a job comes after, if it was queued at this Unix time.

    Of another run, those are the jobs that it had by then, less any that come after this job's run in turn.
    """
    yield from (own[name] for name in after if name in own)
    for other in other_runs(after, own).values():
        store.run(other)  # This raises if that run has been deleted.
        names = store.past.names_by(other, at)
        for row in store.jobs(other):
            if row.name in names and f"run {run}" not in row.options.get("after", ()):
                yield row


def slots_of(job: Job) -> dict[str, re.Match[str]]:
    """Return by their keys the slots for folders in a job. Only one that has `after` has any but `{out}`."""
    if is_call(job.cmd):
        found = [SLOT.match(word.partition("=")[2]) for word in job.cmd]
    else:
        texts = [job.cmd] if isinstance(job.cmd, str) else job.cmd
        found = [slot for text in texts if "{" in text for slot in SLOT.finditer(text)]
    # `env` is not stored, so only the job's own folder can be in it.
    found += [slot for text in job.env.values() for slot in SLOT.finditer(text) if slot["key"] == "out"]
    slots = {slot["key"]: slot for slot in found if slot and not is_in_f_string(slot)}
    return {key: slot for key, slot in slots.items() if job.after or key == "out" or is_call(job.cmd)}


def with_marks(job: Job) -> Job:
    """Return the job as it is to be launched, with a mark or a variable in place of each slot."""
    if not (marks := {key: mark_of(key) for key in slots_of(job)}):
        return job
    env = environment(job.env, {})
    if is_call(job.cmd):
        return changed(job, env=env)
    used = {key: mark for key, mark in marks.items() if key != "out"}
    return changed(job, cmd=CommandWriter(job, [used], None, (), ()).command(used), env=env)
