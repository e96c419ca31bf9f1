"""The one way into the queue. A batch is checked, then prepared, and then stored.

New runs, added jobs, retries and dry runs all take this way, whichever face they come from.
"""

import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tensorshare.api import planning
from tensorshare.api.siblings import with_shared_profiles
from tensorshare.core.batch_checks import check_order, check_queue_size
from tensorshare.core.errors import InputError, TensorShareError
from tensorshare.core.job import Job
from tensorshare.core.pairing import NO_RULES, Pairing
from tensorshare.core.queue import DryRun
from tensorshare.core.records import ENDED_EARLY, DeviceInfo, Estimate
from tensorshare.prediction.predictor import PairKey
from tensorshare.runtime import cleaning, control
from tensorshare.runtime.finisher import OnFinish
from tensorshare.runtime.isolation.claims import set_parents, versions_of
from tensorshare.runtime.keeper.folder import JobFolder, Launch
from tensorshare.runtime.launches import check_mps_agrees, launches_for, snapshot_for
from tensorshare.runtime.store import JobRow, Store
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


@dataclass(frozen=True)
class Prepared:
    """A batch that is ready for the store: its jobs, a launch for each, and what the policy is to know."""

    jobs: Sequence[Job]
    launches: Sequence[Launch]
    estimates: Mapping[PairKey, Estimate] = field(default_factory=dict)


def submit(store: Store, jobs: Sequence[Job], submission: Submission) -> int:
    """Queue all of the jobs or none, and return their run's number."""
    _check(store, jobs, submission)
    batch = _prepare(store, jobs, submission)
    return store_batch(store, batch, submission)


def _check(store: Store, jobs: Sequence[Job], submission: Submission) -> None:
    """Refuse a batch that could never run as it is given."""
    if sys.platform != "linux":
        raise TensorShareError("Jobs can be profiled and run on Linux only.")
    run, pairing, devices = submission.run, submission.pairing, submission.devices
    check_queue_size(len(jobs))
    parents = {name for job in jobs for name in job.after}
    check_order(jobs, {name for name in parents if run is not None and store.job(run, name)})
    if core := next((device for device in devices if device.core is not None), None):
        for job in (job for job in jobs if job.objective and job.objective.mps):
            raise InputError(f"Job {job.name!r}: MPS needs a GPU, and {core.name} is a CPU core.")
    if pairing and submission.policy != "tensorshare":
        raise InputError(f'pin and forbid are for the "tensorshare" policy, not for "{submission.policy}".')


def _prepare(store: Store, jobs: Sequence[Job], submission: Submission) -> Prepared:
    """Make the launches and the snapshot, and add the lab's profiles, lengths and estimates."""
    devices = submission.devices
    launches = launches_for(jobs, devices, dry_run=bool(submission.dry_run))
    if submission.dry_run:  # Its launches are kept, so that a disturbed measurement can be tried again.
        return Prepared(jobs, [launch.replace(keep=True) for launch in launches])
    snapshot = (
        snapshot_for(jobs, devices, store.folder) if submission.snapshot is None else submission.snapshot
    )
    launches = [launch.replace(snapshot=snapshot) for launch in launches]
    jobs = planning.with_lengths(store, with_shared_profiles(store, devices, jobs))
    planning.check_pins(store, devices[0], jobs, submission.pairing)
    if submission.policy in WITHOUT_PREDICTIONS:
        return Prepared(jobs, launches)
    return Prepared(jobs, launches, planning.estimates_for_queue(store, devices, jobs))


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
        at, pairing = time.time(), submission.pairing
        run = _open_run(store, submission, at)
        try:
            for job, launch in zip(batch.jobs, batch.launches, strict=True):
                if last := _last_attempt(store, job.name, submission):
                    number = store.add_job(run, job, at, None, last.apart, last.attempt + 1)
                else:
                    apart = pairing.apart.get(job.name, ())
                    number = store.add_job(run, job, at, pairing.pinned.get(job.name), apart)
                folders.append(folder := JobFolder.of(store.folder, number))
                folder.prepare(launch)
                if last and store.described(last.id)[0].cmd == job.cmd:
                    folder.inherit(JobFolder.of(store.folder, last.id))
            _name_parents(store, run, batch.jobs, folders)
            if submission.on_finish:
                submission.on_finish.register(store, run)
        except BaseException:  # Clean up before the rollback, after which other jobs may get these ids.
            for folder in folders:
                folder.discard_launch()
            raise
    if has_work:
        control.ensure_running(store.folder)
    return run


def _name_parents(store: Store, run: int, jobs: Sequence[Job], folders: Sequence[JobFolder]) -> None:
    """Have each job read the versions of the files that the jobs which it comes `after` have written."""
    rows = {name: store.job(run, name) for name in {name for job in jobs for name in job.after}}
    versions = {name: versions_of(JobFolder.of(store.folder, row.id)) for name, row in rows.items() if row}
    for job, folder in zip(jobs, folders, strict=True):
        if job.after:
            set_parents(folder, [versions[name] for name in job.after])


def _open_run(store: Store, submission: Submission, at: float) -> int:
    """Store a new run, or give an earlier one its own policy again if it has ended. Return its number."""
    policy, run, own_policy = submission.policy, submission.run, submission.own_policy
    if run is None:
        limits = submission.max_jobs_per_device, submission.fail_fast
        return store.add_run(at, policy, submission.devices, submission.dry_run, own_policy, *limits)
    if store.run(run).own_policy is None and policy not in (*POLICIES, *SERVICE_LAWS):
        if own_policy is None:
            raise InputError(f"The run has ended, and its policy {policy} is no longer stored. Use lab.run.")
        store.set_own_policy(run, own_policy)
    return run


def _last_attempt(store: Store, name: str, submission: Submission) -> JobRow | None:
    """Return the attempt that a retry follows, or None for a new job. Refuse a name that is neither."""
    row = None if submission.run is None else store.job(submission.run, name)
    if not submission.is_retry:
        if row:
            raise InputError(f"This run already has a job named {name!r}. Give it another name=.")
    elif row is None:
        raise InputError(f"This run has no job named {name!r}.")
    elif row.status.state not in ENDED_EARLY:
        raise InputError(f"Job {name!r} is {row.status.state}, so it cannot be retried.")
    return row
