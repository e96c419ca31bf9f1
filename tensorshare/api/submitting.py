"""The one way into the queue. A batch is checked, then prepared, and then stored.

New runs, added jobs, retries and dry runs all take this way, whichever face they come from.
"""

import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tensorshare.api import parents, planning
from tensorshare.api.metrics.names import mode_of
from tensorshare.api.siblings import with_shared_profiles
from tensorshare.api.tuning.plan import SearchPlan
from tensorshare.core.batch_checks import check_order, check_queue_size
from tensorshare.core.errors import InputError, TensorShareError
from tensorshare.core.job import Job, changed
from tensorshare.core.pairing import NO_RULES, Pairing
from tensorshare.core.queue import DryRun
from tensorshare.core.records import ENDED_EARLY, DeviceInfo, Estimate
from tensorshare.prediction.predictor import PairKey
from tensorshare.runtime import agents, cleaning, control
from tensorshare.runtime.finisher import OnFinish
from tensorshare.runtime.isolation.claims import set_parents, versions_of
from tensorshare.runtime.keeper.folder import JobFolder, Launch
from tensorshare.runtime.launches import check_mps_agrees, launches_for, snapshot_for
from tensorshare.runtime.origins import Origin, origins_of
from tensorshare.runtime.store import JobRow, Store
from tensorshare.runtime.store.agents import PARENTS, TRIAL
from tensorshare.scheduling.policies import POLICIES, WITHOUT_PREDICTIONS
from tensorshare.scheduling.policies.beside_services import SERVICE_LAWS


@dataclass(frozen=True)
class Submission:
    """The run into which a batch goes, and how.

    Attributes:
        run: The number of the run to add to, or None to make a new run with these settings.
        is_retry: True if each job is another attempt at the run's job of that name.
        dry_run: The settings of a run that only measures, or None for a real run.
        own_policy: The user's own policy, pickled, or None if `policy` names a built-in one.
        snapshot: The snapshot of the code that the jobs are to run, or None to take one now.
        origin: The origin of that code, or None to record the present one.
        name: The name of a new run.
        again: By its name, why each job that a named run already has is to run again.
        search: The search of which the jobs are trials that have yet to be sampled.
        folders: By their marks, the folders that `{parent}` and `{best}` stand for, if those are settled.
    """

    policy: str
    devices: Sequence[DeviceInfo]
    run: int | None = None
    is_retry: bool = False
    dry_run: DryRun | None = None
    own_policy: bytes | None = None
    max_jobs_per_device: int | None = None
    fail_fast: bool = False
    on_finish: OnFinish | None = None
    pairing: Pairing = NO_RULES
    snapshot: str | None = None
    origin: Origin | None = None
    name: str | None = None
    again: Mapping[str, "Again"] = field(default_factory=dict)
    search: SearchPlan | None = None
    folders: Mapping[str, str] | None = None


class Again(NamedTuple):
    """The attempt that a job follows, why, and whether it goes on from that one's checkpoints and folder."""

    attempt: int
    reason: str
    resumes: bool


class Overtaken(InputError):
    """The run is not as the batch takes it to be, as when another process has just added to it."""


@dataclass(frozen=True)
class Prepared:
    """A batch that is ready for the store: its jobs, a launch for each, and what the policy is to know."""

    jobs: Sequence[Job]
    launches: Sequence[Launch]
    estimates: Mapping[PairKey, Estimate] = field(default_factory=dict)
    origins: Sequence[Origin] = ()


def submit(store: Store, jobs: Sequence[Job], submission: Submission) -> int:
    """Queue all of the jobs or none, and return their run's number."""
    if submission.folders is None:
        jobs = parents.with_parents(store, jobs, submission.run, submission.name)
    _check(store, jobs, submission)
    batch = _prepare(store, jobs, submission)
    return store_batch(store, batch, submission)


def _check(store: Store, jobs: Sequence[Job], submission: Submission) -> None:
    """Refuse a batch that could never run as it is given."""
    if sys.platform != "linux":
        raise TensorShareError("Jobs can be profiled and run on Linux only.")
    pairing, devices = submission.pairing, submission.devices
    check_queue_size(len(jobs))
    check_order(jobs, {name for job in jobs for name in job.after})
    for job in jobs if submission.folders is None and not submission.dry_run else ():
        _check_slots(store, job, submission)
    if core := next((device for device in devices if device.core is not None), None):
        for job in (job for job in jobs if job.objective and job.objective.mps):
            raise InputError(f"Job {job.name!r}: MPS needs a GPU, and {core.name} is a CPU core.")
    if pairing and submission.policy != "tensorshare":
        raise InputError(f'pin and forbid are for the "tensorshare" policy, not for "{submission.policy}".')


def _check_slots(store: Store, job: Job, submission: Submission) -> None:
    """Refuse a job whose `{parent}` or `{best}` could not be filled in."""
    if not (slots := {key: slot for key, slot in parents.slots_of(job).items() if key != "out"}):
        return
    where, bests = f"Job {job.name!r}", [slot for key, slot in slots.items() if key != "parent"]
    runs = list(parents.other_runs(job.after, ()).values())
    count = len(job.after) - len(runs) + sum(len(store.jobs(run)) for run in runs)
    if not count or ("parent" in slots and count > 1):
        raise InputError(
            f"{where} has {next(iter(slots.values()))[0]}, and comes after {count:,} jobs. "
            "{parent} is for a job that comes after one, and {best:METRIC} for one that comes after several."
        )
    if submission.devices[0].cluster and not submission.devices[0].shared:
        raise InputError(f"{where} names another job's folder, which on a cluster needs ts.Lab(shared=...).")
    if len(bests) > 1:
        raise InputError(f"{where} has both {bests[0][0]} and {bests[1][0]}. It can name one best job.")
    for slot in bests:
        if slot["metric"] and not (slot["mode"] or mode_of(slot["metric"])):
            raise InputError(
                f"{where}: say which is best, as in {slot[0][:-1]}:max}} or {slot[0][:-1]}:min}}."
            )
        if not (slot["metric"] or SearchPlan.of_run(store.folder, next(iter(runs), submission.run))):
            raise InputError(
                f"{where}: say by which metric, as in {{best:val_acc}}. Only a search has its own."
            )


def _prepare(store: Store, jobs: Sequence[Job], submission: Submission) -> Prepared:
    """Make the launches and the snapshot, and add the lab's profiles, lengths and estimates."""
    devices = submission.devices
    launches = launches_for(
        list(map(parents.with_marks, jobs)), devices, bool(submission.dry_run), submission.origin
    )
    if submission.dry_run:  # Its launches are kept, so that a disturbed measurement can be tried again.
        return Prepared(jobs, [launch.replace(keep=True) for launch in launches])
    snapshot = (
        snapshot_for(jobs, devices, store.folder) if submission.snapshot is None else submission.snapshot
    )
    launches = [launch.replace(snapshot=snapshot) for launch in launches]
    origins = [submission.origin] * len(jobs) if submission.origin else origins_of(jobs)
    if submission.folders is not None:  # The job is run again, and its parents have long since ended.
        jobs = [changed(job, after=()) for job in jobs]
    jobs = planning.with_lengths(store, with_shared_profiles(store, devices, jobs))
    planning.check_pins(store, devices[0], jobs, submission.pairing)
    if submission.policy in WITHOUT_PREDICTIONS:
        return Prepared(jobs, launches, {}, origins)
    return Prepared(
        jobs, launches, planning.estimates_for_queue(store, devices, jobs, submission.run), origins
    )


def store_batch(store: Store, batch: Prepared, submission: Submission) -> int:
    """Write a batch to the store and its jobs' folders, start a supervisor, and return the run's number.

    Whatever another notebook could change meanwhile is checked here, in the one transaction.
    """
    folders: list[JobFolder] = []
    if has_work := bool(batch.jobs or submission.on_finish):
        control.ensure_running(store.folder)  # The supervisor cleans up if this process is killed half way.
    with store.transaction():
        cleaning.discard_unstored(store)
        check_queue_size(len(batch.jobs), store.open_count())
        check_mps_agrees(store, submission.devices)
        store.measurements.set_estimates(batch.estimates)
        at, rows = time.time(), list[int]()
        run = _open_run(store, submission, at)
        try:
            for job, launch in zip(batch.jobs, batch.launches, strict=True):
                rows.append(_add_job(store, run, job, launch, submission, at, folders))
            for index, origin in enumerate(batch.origins):
                origin.write(
                    folders[index],
                    folders[index - 1] if index and batch.origins[index - 1] is origin else None,
                )
            _name_parents(store, run, batch.jobs, rows, folders)
            if submission.search:
                submission.search.write(store.folder, run)
            if rows and store.agents.is_needed(run, since=rows[0]):
                agents.request(store, run)
            if submission.on_finish:
                submission.on_finish.register(store, run)
        except BaseException:  # Clean up before the rollback, after which other jobs may get these ids.
            for folder in folders:
                folder.discard_launch()
            raise
    if has_work:
        control.ensure_running(store.folder)
    return run


def _add_job(
    store: Store,
    run: int,
    job: Job,
    launch: Launch,
    submission: Submission,
    at: float,
    folders: list[JobFolder],
) -> int:
    """Store one job and prepare its folder, which is added to `folders`. Return the job's id."""
    last, pairing = _last_attempt(store, job.name, submission), submission.pairing
    apart, again = pairing.apart.get(job.name, last.apart if last else ()), submission.again.get(job.name)
    number = store.add_job(run, job, at, pairing.pinned.get(job.name), apart, last.attempt + 1 if last else 1)
    folders.append(folder := JobFolder.of(store.folder, number))
    folder.prepare(launch, submission.folders or {})
    if last and (again.resumes if again else store.described(last.id)[0].cmd == job.cmd):
        folder.inherit(JobFolder.of(store.folder, last.id))
    if again:
        store.add_event(number, at, "retried", again.reason)
    if submission.search or (last and last.pending == TRIAL):
        store.agents.set_pending(number, TRIAL)
    if submission.search.prune if submission.search else last and last.prune is not None:
        store.agents.allow_pruning(number)
    return number


def _name_parents(
    store: Store, run: int, jobs: Sequence[Job], rows: Sequence[int], folders: Sequence[JobFolder]
) -> None:
    """Have each job read the versions of its parents' files, or leave that to the run's agent."""
    found = {name: store.job(run, name) for name in {name for job in jobs for name in job.after}}
    versions = {name: versions_of(JobFolder.of(store.folder, row.id)) for name, row in found.items() if row}
    for job, row, folder in zip(jobs, rows, folders, strict=True):
        if job.after and (parents.other_runs(job.after, versions) or parents.slots_of(job).keys() - {"out"}):
            store.agents.set_pending(row, store.job_with_id(row).pending or PARENTS)
        elif job.after:
            set_parents(folder, [versions[name] for name in job.after])


def _open_run(store: Store, submission: Submission, at: float) -> int:
    """Store a new run, or give an earlier one its own policy again if it has ended. Return its number."""
    policy, run, own_policy = submission.policy, submission.run, submission.own_policy
    if run is None:
        limits = submission.max_jobs_per_device, submission.fail_fast
        run = store.add_run(at, policy, submission.devices, submission.dry_run, own_policy, *limits)
        if submission.name and store.runs.find(submission.name):
            raise Overtaken(f"A run named {submission.name!r} has just been made.")
        if submission.name:
            store.runs.set_name(run, submission.name)
        return run
    store.move_run(run, submission.devices)
    if store.run(run).own_policy is None and policy not in (*POLICIES, *SERVICE_LAWS):
        if own_policy is None:
            raise InputError(f"The run has ended, and its policy {policy} is no longer stored. Use lab.run.")
        store.set_own_policy(run, own_policy)
    return run


def _last_attempt(store: Store, name: str, submission: Submission) -> JobRow | None:
    """Return the attempt that a retry follows, or None for a new job. Refuse a name that is neither."""
    row = None if submission.run is None else store.job(submission.run, name)
    if name in submission.again:
        if not row or row.id != submission.again[name].attempt:
            raise Overtaken(f"Job {name!r} has just been queued again.")
    elif not submission.is_retry:
        if row:
            raise Overtaken(f"This run already has a job named {name!r}. Give it another name=.")
    elif row is None:
        raise InputError(f"This run has no job named {name!r}.")
    elif row.status.state not in ENDED_EARLY:
        raise InputError(f"Job {name!r} is {row.status.state}, so it cannot be retried.")
    return row
