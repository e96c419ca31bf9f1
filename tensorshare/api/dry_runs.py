"""Dry runs, which only measure jobs, alone or in pairs. Each call blocks, and an interrupt cancels it."""

import json
import math
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace

from tensorshare.api.run import Run
from tensorshare.api.submitting import RunOptions, submit
from tensorshare.core.errors import DeviceError, JobFailed
from tensorshare.core.job import Job
from tensorshare.core.memory import Memory, check_memory
from tensorshare.core.progress import OnProgress
from tensorshare.core.queue import DryRun
from tensorshare.core.records import ENDED, DeviceInfo, Profile, Timing
from tensorshare.runtime import heartbeat
from tensorshare.runtime.environment import helper_environment
from tensorshare.runtime.hardware.host import host_cores
from tensorshare.runtime.hardware.occupancy import free_memory
from tensorshare.runtime.keeper.folder import JobFolder, Launch
from tensorshare.runtime.keeper.launch import prepare
from tensorshare.runtime.launches import has_enough_devices, launches_for
from tensorshare.runtime.measuring import process
from tensorshare.runtime.measuring.meter import Failure, Subject
from tensorshare.runtime.store import JobRow, Store

_POLL_S = 0.15


def profile(
    store: Store,
    work: Sequence[tuple[Sequence[DeviceInfo], Sequence[Job]]],
    dry_run: DryRun,
    report: OnProgress,
    refresh: Sequence[Job] = (),
) -> list[str]:
    """Profile each list of jobs on its devices, which are of one kind.

    Stored profiles are reused, except for the jobs in `refresh`.

    Returns:
        A note for each job whose measurements could not be trusted, or that has left files behind.

    Raises:
        JobFailed: If a job crashes. The other jobs' profiles are stored first.
    """
    predictor, stale = store.predictor(), {job.profile_key for job in refresh}
    batches = []
    for devices, jobs in work:
        needed: dict[str, Job] = {}
        for job in jobs:
            known = predictor.profile(devices[0].kind, job.profile_key)
            if (not (known and known.step_s) or job.profile_key in stale) and has_enough_devices(
                job, devices
            ):
                needed.setdefault(job.profile_key, job)
        if needed:
            batches.append((devices, _dry_run_launches(list(needed.values()), devices)))

    def on_poll(jobs: Sequence[JobRow]) -> None:
        names = ", ".join(job.name for job in jobs if job.status.state == "running")
        done = sum(job.status.state in ENDED for job in jobs)
        report(done, len(jobs), f"Profiling {names}" if names else _waiting_message(store))

    ended = _run_all(store, batches, dry_run, on_poll)
    failures = [f"Job {job.name!r} {job.status.error}" for job in ended if job.status.error]
    if failures:
        raise JobFailed("Profiling failed. Any other jobs' profiles are stored.\n\n" + "\n\n".join(failures))
    notes = (f"{job.name} {note}." for job in ended for note in (job.status.doubt, *job.status.notes) if note)
    return list(dict.fromkeys(notes))


def time_pairs(
    store: Store,
    devices: Sequence[DeviceInfo],
    pairs: Sequence[tuple[Job, Job]],
    dry_run: DryRun,
    report: OnProgress,
    budget_s: float = math.inf,
) -> tuple[list[Timing], list[str]]:
    """Time profiled jobs side by side on one of `devices`, for at most `budget_s` in all.

    Returns:
        Two timings for each pair that was timed, and notes on why any other could not be.

    Raises:
        JobFailed: If a job or the meter crashes. The other pairs are stored first.
    """
    jobs = {job.profile_key: job for pair in reversed(pairs) for job in pair}
    predictor, info = store.predictor(), devices[0]
    subjects = {key: s for key in jobs if (s := _subject(predictor.profile(info.kind, key)))}
    possible, notes = _timeable_pairs(pairs, subjects, info, free_memory(info, store.folder, store.running()))
    if not possible:
        return [], notes
    launches = {key: prepare(jobs[key], dry_run=True) for key in subjects}
    series = process.Series(
        str(store.folder),
        list(devices),
        host_cores(),
        launches,
        subjects,
        possible,
        dry_run.seconds,
        dry_run.timeout_s,
        budget_s,
    )
    command = [sys.executable, "-m", process.__name__]
    launch = Launch(command, "/", helper_environment(), json.dumps(asdict(series), default=vars))

    def on_poll(meters: Sequence[JobRow]) -> None:
        doing = _waiting_message(store) if meters[0].status.state == "queued" else "Timing pairs"
        report(len(store.timings(meters[0].id)) // 2, len(possible), doing)

    [meter] = _run_all(store, [(devices, [(Job(command, "meter"), launch)])], dry_run, on_poll)

    folder, crashes = JobFolder.of(store.folder, meter.id).path, []
    if meter.status.error:
        crashes.append(f"The meter {meter.status.error}")
    lines = (
        (folder / process.FAILURES).read_text().splitlines() if (folder / process.FAILURES).exists() else []
    )
    for failure in (Failure(**json.loads(line)) for line in lines):
        name = jobs[failure.workload].name
        if failure.crashed_as is None:
            notes.append(f"{name} {failure.reason}.")
        else:
            crashes.append(f"Job {name!r} {JobFolder.of(folder, failure.crashed_as).explain(failure.reason)}")
    if crashes:
        raise JobFailed("Timing pairs failed. Any other pairs are stored.\n\n" + "\n\n".join(crashes))
    return store.timings(meter.id), notes


def _dry_run_launches(jobs: Sequence[Job], devices: Sequence[DeviceInfo]) -> list[tuple[Job, Launch]]:
    """Return each job, without its priority, dependencies, retries and time limit, and its launch.

    The launch is kept after the start, so that a measurement that is disturbed can be tried again.
    """
    return [
        (replace(job, priority=0, after=(), retries=0, time_limit_s=None), launch.replace(keep=True))
        for job, launch in zip(jobs, launches_for(jobs, devices, dry_run=True), strict=True)
    ]


def _subject(profile: Profile | None) -> Subject | None:
    if profile is None or profile.step_s is None or profile.peak_memory_mib is None:
        return None
    return Subject(profile.step_s, profile.startup_s or 0.0, profile.peak_memory_mib, profile.host_memory_mib)


def _waiting_message(store: Store) -> str:
    if stall := heartbeat.stall(store.folder):
        return stall
    return ": ".join(["Waiting for a free device", *list(store.holds().values())[:1]])


def _timeable_pairs(
    pairs: Sequence[tuple[Job, Job]],
    subjects: Mapping[str, Subject],
    info: DeviceInfo,
    free: Memory,
) -> tuple[list[tuple[str, str]], list[str]]:
    """Return the workloads of the pairs that can be timed, and notes on why the others cannot."""
    if pairs and info.exclusive:
        return [], [f"{info.name} is in exclusive compute mode, so no two jobs can share it."]
    possible, notes = [], []
    for a, b in pairs:
        if unknown := [job.name for job in (a, b) if job.profile_key not in subjects]:
            notes.append(f"{unknown[0]} cannot be timed: it shows no steps, or its peak memory is unknown.")
        elif not check_memory([subjects[job.profile_key].memory for job in (a, b)], free).fits:
            notes.append(f"{a.name} and {b.name} do not fit in the device's free memory.")
        else:
            possible.append((a.profile_key, b.profile_key))
    return possible, list(dict.fromkeys(notes))


def _run_all(
    store: Store,
    batches: Sequence[tuple[Sequence[DeviceInfo], Sequence[tuple[Job, Launch]]]],
    dry_run: DryRun,
    on_poll: Callable[[Sequence[JobRow]], None],
) -> list[JobRow]:
    """Submit each batch as a dry run, wait for all of them, and return their jobs' rows."""
    runs, drained = [], store.drains()
    for devices, _ in batches:
        if all(device.address in drained for device in devices):
            names = ", ".join(device.name for device in devices)
            raise DeviceError(f"Nothing can be measured while {names} is drained. Use lab.undrain() first.")
    try:
        for devices, launches in batches:
            runs.append(Run(store, submit(store, launches, RunOptions("dedicated", devices, dry_run), {})))
        while not all(run.finished for run in runs):
            on_poll([job for run in runs for job in store.jobs(run.id)])
            time.sleep(_POLL_S)
    except BaseException:  # This catches an interrupt, and whatever a progress function raises.
        for run in runs:
            run.cancel()
        raise
    return [job for run in runs for job in store.jobs(run.id)]
