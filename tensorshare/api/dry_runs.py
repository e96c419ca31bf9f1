"""Dry runs, which only measure jobs, alone or in pairs. Each call blocks, and an interrupt cancels it."""

import json
import math
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from itertools import combinations, product

from tensorshare import workloads
from tensorshare.api import parents, planning, steering
from tensorshare.api.handle import RunHandle
from tensorshare.api.results.timings import Timings
from tensorshare.api.submitting import Prepared, Submission, store_batch, submit
from tensorshare.core.arguments import check_positive
from tensorshare.core.errors import DeviceError, InputError, JobFailed
from tensorshare.core.job import Job, as_batch
from tensorshare.core.memory import Memory, check_memory
from tensorshare.core.progress import OnProgress
from tensorshare.core.queue import DryRun
from tensorshare.core.records import ENDED, DeviceInfo, Profile, Timing
from tensorshare.hook._tensorshare_files import DRY_RUN_VARIABLE
from tensorshare.prediction.predictor import TRUSTED_AFTER_S
from tensorshare.prediction.profiles import Profiles
from tensorshare.runtime import heartbeat
from tensorshare.runtime.environment import helper_environment
from tensorshare.runtime.hardware.host import host_cores
from tensorshare.runtime.keeper.folder import JobFolder, Launch
from tensorshare.runtime.keeper.launch import prepare
from tensorshare.runtime.launches import check_workers, has_enough_devices
from tensorshare.runtime.measuring import process
from tensorshare.runtime.measuring.meter import Failure, Subject
from tensorshare.runtime.store import JobRow, Store
from tensorshare.scheduling.engine import profiler

_POLL_S = 0.15

Pair = tuple[Job, Job]


def stored_profiles(
    store: Store, devices: Sequence[DeviceInfo], batch: Sequence[Job], notes: Sequence[str] = ()
) -> Profiles:
    """Return the profiles that the jobs have on each kind of device."""
    predictor, wanted = store.measurements.predictor(), product(planning.by_kind(devices), batch)
    found = ((job.name, predictor.profile(kind, job.profile_key)) for kind, job in wanted)
    return Profiles([(name, profile) for name, profile in found if profile], notes)


class DryRuns:
    """The dry runs of one call, which report their progress to `report`.

    Args:
        seconds: How long to measure a job or a pair.
        timeout_s: How long a job may go without a step.
    """

    def __init__(
        self,
        store: Store,
        devices: Sequence[DeviceInfo],
        seconds: float,
        timeout_s: float,
        report: OnProgress,
    ) -> None:
        check_positive(seconds=seconds, timeout_s=timeout_s)
        self._store, self._devices, self._kinds = store, devices, planning.by_kind(devices)
        self._seconds, self._timeout_s, self._report = seconds, timeout_s, report
        self._notes: list[str] = []

    def profile(self, given: Sequence[Job], refresh: bool, probes: bool | Job | Iterable[Job]) -> Profiles:
        """Profile jobs on each kind of device, and time them beside any probes, as `Lab.profile` says."""
        later = {job.name for job in given if parents.slots_of(job).keys() - {"out"}}
        batch = [job for job in given if not (job.objective or job.name in later)]
        self._notes += [f"{name} needs another job's folder, so it is profiled as it runs." for name in later]
        check_workers(batch, self._devices)
        self._notes += [f"{j.name} is a service: it is watched as it runs." for j in given if j.objective]
        probes_on = self._probes_by_kind(probes, batch)
        work = {kind: [*batch, *probes_on.get(kind, ())] for kind in self._kinds}
        self._profile(work, self._seconds, stale=batch if refresh else ())
        singles = [job for job in batch if job.workers == 1]
        for kind, own in probes_on.items():
            # The probes are also timed beside each other, since a model reads each job against that.
            pairs = self._unmeasured(kind, [*combinations(own, 2), *product(singles, own)])
            self._time_pairs(kind, pairs, max(TRUSTED_AFTER_S, self._seconds / 2))
        return stored_profiles(self._store, self._devices, batch, list(dict.fromkeys(self._notes)))

    def measure_pairs(
        self, kind: str, batch: Sequence[Job], pairs: Sequence[Pair] | None, budget_s: float
    ) -> Timings:
        """Time the given pairs, or else those of the batch that are worth it, as `Lab.measure_pairs` says."""
        planning.check_comparable(batch)
        planning.refuse_services(batch, "measure_pairs")
        self._check_timeable(batch, "measure_pairs")
        if budget_s != math.inf:
            check_positive(budget_s=budget_s)
        if self._seconds < TRUSTED_AFTER_S:
            raise InputError(
                f"seconds must be at least {TRUSTED_AFTER_S:g}: a shorter timing is not trusted."
            )
        self._profile({kind: batch}, profiler.SECONDS)
        if pairs is None:
            pairs = self._worth_timing(kind, batch)
        timings = self._time_pairs(kind, pairs, self._seconds, budget_s)
        if budget_s != math.inf and (left := len(pairs) - len(timings) // 2):
            self._notes.append(f"{left:,} of {len(pairs):,} pairs are left after {budget_s:g} s.")
        names = {job.profile_key: job.name for job in reversed(batch)}
        return Timings(kind, names, timings, list(dict.fromkeys(self._notes)))

    def _probes_by_kind(self, probes: bool | Job | Iterable[Job], batch: list[Job]) -> dict[str, list[Job]]:
        """Return the user's own probes or the bundled ones for each kind of device, if any are wanted."""
        own = [] if isinstance(probes, bool) else as_batch(probes)
        if not (own or (probes is True and batch)):
            return {}
        self._check_timeable(own, "probes")
        self._notes += [f"{j.name} has several workers, and meets no probes." for j in batch if j.workers > 1]
        return {
            kind: own or workloads.probes(first.core is None) for kind, (first, *_) in self._kinds.items()
        }

    def _check_timeable(self, batch: Sequence[Job], what: str) -> None:
        """Raise `InputError` on a cluster or for a multi-worker job, where pairs cannot be timed."""
        instead = "Such pairs are measured whenever they share in a run."
        if self._devices[0].cluster:
            raise InputError(f"{what} cannot be used on a cluster. {instead}")
        for job in (job for job in batch if job.workers > 1):
            raise InputError(
                f"{what} is for jobs of one worker, and {job.name!r} has {job.workers}. {instead}"
            )

    def _worth_timing(self, kind: str, batch: Sequence[Job]) -> list[Pair]:
        """Return the batch's pairs that have no measurement, the most informative first."""
        if pairs := self._unmeasured(kind, combinations(batch, 2)):
            with suppress(ImportError):  # Without numpy and scipy, they are timed in the order given.
                device, keys = self._kinds[kind][0], [job.profile_key for job in batch]
                predictor = planning.learned_for(self._store, device, keys).predictor
                return planning.tables(self._store, device, predictor).most_informative(pairs)
        return pairs

    def _unmeasured(self, kind: str, pairs: Iterable[Pair]) -> list[Pair]:
        """Return one pair of jobs for each pair of workloads that lacks a measurement in either direction."""
        measured, wanted = self._store.measurements.predictor().measured(kind), dict[frozenset[str], Pair]()
        for a, b in pairs:
            keys = (a.profile_key, b.profile_key)
            if keys not in measured or keys[::-1] not in measured:
                wanted.setdefault(frozenset(keys), (a, b))
        return list(wanted.values())

    def _profile(self, work: Mapping[str, Sequence[Job]], seconds: float, stale: Sequence[Job] = ()) -> None:
        """Profile, on each kind of device, those of its jobs that are stale or have no profile there.

        Raises:
            JobFailed: If a job crashes. The other jobs' profiles are stored first.
        """
        predictor, stale_keys = self._store.measurements.predictor(), {job.profile_key for job in stale}
        batches = []
        for kind, jobs in work.items():
            needed: dict[str, Job] = {}
            for job in (job for job in jobs if has_enough_devices(job, self._kinds[kind])):
                known = predictor.profile(kind, job.profile_key)
                if not (known and known.step_s) or job.profile_key in stale_keys:
                    needed.setdefault(job.profile_key, job)
            if bare := [
                replace(j, priority=0, after=(), retries=0, time_limit_s=None) for j in needed.values()
            ]:
                batches.append((bare, self._submission(kind, DryRun(seconds, self._timeout_s))))

        def on_poll(jobs: Sequence[JobRow]) -> None:
            names = ", ".join(job.name for job in jobs if job.status.state == "running")
            done = sum(job.status.state in ENDED for job in jobs)
            self._report(done, len(jobs), f"Profiling {names}" if names else self._why_waiting())

        ended = self._wait_for((submit(self._store, *batch) for batch in batches), on_poll)
        if failures := [f"Job {job.name!r} {job.status.error}" for job in ended if job.status.error]:
            raise JobFailed(
                "\n\n".join(["Profiling failed. Any other jobs' profiles are stored.", *failures])
            )
        for row in ended:
            self._notes += [f"{row.name} {note}." for note in (row.status.doubt, *row.status.notes) if note]

    def _time_pairs(
        self, kind: str, pairs: Sequence[Pair], seconds: float, budget_s: float = math.inf
    ) -> list[Timing]:
        """Time profiled jobs side by side for at most `budget_s` in all. Return two timings for each pair.

        Raises:
            JobFailed: If a job or the meter crashes. The other pairs are stored first.
        """
        store, devices, predictor = self._store, self._kinds[kind], self._store.measurements.predictor()
        jobs = {job.profile_key: job for pair in reversed(pairs) for job in pair}
        subjects = {key: s for key in jobs if (s := _subject(predictor.profile(kind, key)))}
        possible, notes = _timeable_pairs(
            pairs, subjects, devices[0], planning.free_memory(store, devices[0])
        )
        self._notes += notes
        if not possible:
            return []
        launches = {key: prepare(parents.with_marks(jobs[key]), dry_run=True) for key in subjects}
        times = seconds, self._timeout_s, budget_s
        series = process.Series(
            str(store.folder), devices, host_cores(), launches, subjects, possible, *times
        )
        command = [sys.executable, "-m", process.__name__]
        env = {name: value for name, value in helper_environment().items() if name != DRY_RUN_VARIABLE}
        launch = Launch(command, "/", env, json.dumps(asdict(series), default=vars))

        def on_poll(meters: Sequence[JobRow]) -> None:
            doing = self._why_waiting() if meters[0].status.state == "queued" else "Timing pairs"
            self._report(len(store.measurements.timings(meters[0].id)) // 2, len(possible), doing)

        submission = self._submission(kind, DryRun(seconds, self._timeout_s, meter=True))
        run = store_batch(store, Prepared([Job(command, "meter")], [launch]), submission)
        [meter] = self._wait_for([run], on_poll)
        self._tell_failures(meter, jobs)
        return store.measurements.timings(meter.id)

    def _tell_failures(self, meter: JobRow, jobs: Mapping[str, Job]) -> None:
        """Note the jobs that the meter could not time, and raise `JobFailed` if it or a job has crashed."""
        folder = JobFolder.of(self._store.folder, meter.id).path
        crashes = [f"The meter {meter.status.error}"] if meter.status.error else []
        file = folder / process.FAILURES
        for line in file.read_text().splitlines() if file.exists() else ():
            failure = Failure(**json.loads(line))
            name = jobs[failure.workload].name
            if failure.crashed_as is None:
                self._notes.append(f"{name} {failure.reason}.")
            else:
                crashes.append(
                    f"Job {name!r} {JobFolder.of(folder, failure.crashed_as).explain(failure.reason)}"
                )
        if crashes:
            raise JobFailed("\n\n".join(["Timing pairs failed. Any other pairs are stored.", *crashes]))

    def _submission(self, kind: str, dry_run: DryRun) -> Submission:
        """Return the settings of a dry run on a kind of device, unless every such device is drained."""
        devices, drained = self._kinds[kind], self._store.requests.drains()
        if all(device.address in drained for device in devices):
            names = ", ".join(device.name for device in devices)
            raise DeviceError(f"Nothing can be measured while {names} is drained. Use lab.undrain() first.")
        return Submission("dedicated", devices, dry_run=dry_run)

    def _wait_for(self, numbers: Iterable[int], on_poll: Callable[[Sequence[JobRow]], None]) -> list[JobRow]:
        """Wait for runs, and return their jobs. They are cancelled on any error, even one from `numbers`."""
        runs: list[RunHandle] = []
        try:
            runs.extend(RunHandle(self._store, number) for number in numbers)
            while any(run.open_ids() for run in runs):
                on_poll([job for run in runs for job in run.rows()])
                time.sleep(_POLL_S)
        except BaseException:  # This catches an interrupt, and whatever a progress function raises.
            for run in runs:
                steering.cancel(run)
            raise
        return [job for run in runs for job in run.rows()]

    def _why_waiting(self) -> str:
        if stall := heartbeat.stall(self._store.folder):
            return stall
        return ": ".join(["Waiting for a free device", *list(self._store.waits.holds().values())[:1]])


def _subject(profile: Profile | None) -> Subject | None:
    if profile is None or profile.step_s is None or profile.peak_memory_mib is None:
        return None
    return Subject(profile.step_s, profile.startup_s or 0.0, profile.peak_memory_mib, profile.host_memory_mib)


def _timeable_pairs(
    pairs: Sequence[Pair], subjects: Mapping[str, Subject], info: DeviceInfo, free: Memory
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
    return possible, notes
