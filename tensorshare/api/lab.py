"""The `Lab` class, which is a user's entry point. It delegates, and has no algorithms of its own."""

import math
import os
import platform
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import combinations, product
from pathlib import Path
from typing import TYPE_CHECKING, Any

import platformdirs

from tensorshare import workloads
from tensorshare.api import dry_runs
from tensorshare.api.lab_functions import FunctionMethods
from tensorshare.api.lab_upkeep import UpkeepMethods
from tensorshare.api.planning import Planner, with_lengths
from tensorshare.api.results.pairs import Pairs
from tensorshare.api.results.timings import Timings
from tensorshare.api.results.usage import DeviceUsage
from tensorshare.api.run import Run
from tensorshare.api.siblings import with_shared_profiles
from tensorshare.api.submitting import RunOptions, submit
from tensorshare.core.arguments import check_count, check_flag, check_positive, listed
from tensorshare.core.batch_checks import check_order, check_queue_size
from tensorshare.core.errors import DeviceError, InputError
from tensorshare.core.job import Job, Word, as_batch, as_batch_or_pairs
from tensorshare.core.memory import Memory
from tensorshare.core.pairing import NamedPairs, Pairing
from tensorshare.core.progress import Progress, reporting
from tensorshare.core.queue import DryRun, check_size_limit
from tensorshare.core.records import DeviceInfo, Estimate, Profile
from tensorshare.prediction.assembly import LearnedEstimates
from tensorshare.prediction.estimates import Estimates
from tensorshare.prediction.predictor import TRUSTED_AFTER_S, PairKey, SlowdownPredictor
from tensorshare.prediction.profiles import Profiles
from tensorshare.runtime.cluster import survey
from tensorshare.runtime.finisher import OnFinish
from tensorshare.runtime.hardware import occupancy
from tensorshare.runtime.hardware.discovery import ALLOWED_VARIABLE, find_devices, under_mps
from tensorshare.runtime.launches import check_workers, launches_for
from tensorshare.runtime.measuring import meter
from tensorshare.runtime.store import Store
from tensorshare.scheduling.engine import profiler
from tensorshare.scheduling.policies import POLICIES, WITHOUT_PREDICTIONS, custom
from tensorshare.scheduling.policies.beside_services import SERVICE_LAWS

if TYPE_CHECKING:  # These modules need numpy and scipy, which profiling and running do not.
    from tensorshare.api.lab_tables import LabTables
    from tensorshare.datasets.tables.measurements import Measurements
    from tensorshare.prediction.learning.model import Model
    from tensorshare.simulation.comparison import Comparison

MOST_JOBS_COMPARED = 1000  # There is a limit since `predict` and `select_pairs` have a row for every pair.
MOST_WORKLOADS_MODELLED = 100  # A run's further workloads are paired on the prior, without the model.
TIMEOUT_S = 60.0

Jobs = Job | Iterable[Job]


class Lab(UpkeepMethods, FunctionMethods):
    """A set of devices, and a folder that keeps their queue, logs and measurements.

    Notebooks that open the same folder share one queue.

    Args:
        path: The folder, which is made if need be. The default is one for this user and machine.
        devices: The devices to use, such as `["cuda:1"]` or `["cpu:0"]`. The default is every visible GPU,
            or one CPU core if there is none.
        beside_others: Start jobs on a GPU even while other people's are on it. By default they wait.
        cluster: The address of a Ray cluster that this machine is in, or "auto". All of its GPUs are used.
        shared: A folder that all of that cluster's machines have, through which checkpoints move.
        mps: Run every job under a private daemon of NVIDIA's MPS, so that the kernels of jobs on one GPU can
            overlap. One job's fatal GPU fault then ends all jobs on that GPU.
        max_jobs_per_device: The most jobs that may share a device. By default as many share as their limits
            and the memory allow. Under any policy but "tensorshare", the default is two.

    Raises:
        DeviceError: If a device is unknown, or MPS is wanted and is not installed.
        InputError: If the folder cannot be used, or the arguments conflict.

    Example:
        >>> lab = ts.Lab()
        >>> jobs = [
        ...     ts.Job("python train.py --model cnn", name="cnn", max_slowdown=1.3, steps=5000),
        ...     ts.Job("python finetune.py", name="lm", max_slowdown=1.5, steps=2000),
        ... ]
        >>> lab.profile(jobs)
        >>> lab.select_pairs(jobs)
        >>> report = lab.run(jobs).wait()
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        devices: str | Iterable[str] | None = None,
        *,
        beside_others: bool = False,
        cluster: str | None = None,
        shared: str | os.PathLike[str] | None = None,
        mps: bool = False,
        max_jobs_per_device: int | None = None,
    ) -> None:
        check_size_limit(max_jobs_per_device)
        self._max_jobs = max_jobs_per_device and int(max_jobs_per_device)
        check_flag(beside_others=beside_others, mps=mps)
        if cluster is not None and devices is not None:
            raise InputError(
                f"Give devices or cluster. To choose a machine's, set {ALLOWED_VARIABLE} before ray start."
            )
        if cluster is None and shared is not None:
            raise InputError("shared is for the machines of a cluster. Give cluster= too.")
        found = find_devices(devices) if cluster is None else survey.find(cluster, shared, bool(mps))
        for core in (device for device in found if mps and device.core is not None):
            raise InputError(f"MPS needs a GPU, and {core.name} is a CPU core. Leave mps out.")
        found = under_mps(found) if mps and cluster is None else found
        self._devices = tuple(replace(device, beside_others=bool(beside_others)) for device in found)
        if path is None:  # Each machine has its own, since a cluster's nodes often share a home folder.
            path = platformdirs.user_data_path("tensorshare") / platform.node()
        folder = Path(path).expanduser().resolve()
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not any(folder.iterdir()):  # A folder that already holds files keeps its permissions.
                folder.chmod(0o700)
        except OSError as error:
            raise InputError(f"Cannot use {folder} as the lab's folder: {error.strerror}.") from error
        self._store = Store(folder)
        for kind, driver in {device.kind: device.driver for device in self._devices if device.driver}.items():
            self._store.note_driver(kind, driver)
        self._runs: dict[int, Run] = {}  # These objects hold what a retry needs and the store does not keep.

    @property
    def path(self) -> Path:
        """The absolute path of the folder that keeps this lab's queue, logs and measurements."""
        return self._store.folder

    @property
    def devices(self) -> list[str]:
        """The names of this lab's devices, such as `["cuda:0", "cuda:1"]`."""
        return [device.name for device in self._devices]

    def profile(
        self,
        jobs: Jobs,
        *,
        seconds: float = profiler.SECONDS,
        timeout_s: float = TIMEOUT_S,
        refresh: bool = False,
        probes: bool | Jobs = False,
        progress: Progress = True,
    ) -> Profiles:
        """Run each job alone until its speed is known, then kill it. Stored profiles are reused.

        Each job runs once on each kind of device in the lab. Services are left out.

        Args:
            jobs: One job or several.
            seconds: How long to measure, after warm-up.
            timeout_s: How long to wait for a step before reporting that the job shows none.
            refresh: Measure again, as after editing a script, and forget the job's measured pairs.
            probes: Also time each job beside three bundled probe jobs, or beside these jobs,
                for half of `seconds` each. That tells a model far more than a profile does.
            progress: Whether to show a bar, or a function of (done, total, doing) that may raise to cancel.

        Raises:
            JobFailed: If a job crashes. The other jobs' profiles are stored first.

        Example:
            >>> jobs = ts.workloads.examples()
            >>> lab.profile(jobs).to_frame()[["step_s", "busy_share", "peak_memory_mib"]]
            >>> lab.profile(jobs[0], seconds=10, refresh=True)
        """
        given, kinds = as_batch(jobs), self._devices_by_kind()
        batch = [job for job in given if not job.objective]
        check_positive(seconds=seconds, timeout_s=timeout_s)
        if isinstance(probes, bool):
            probes_by_kind = {
                k: workloads.probes(d[0].core is None) if probes and batch else [] for k, d in kinds.items()
            }
        else:
            probes_by_kind = dict.fromkeys(kinds, as_batch(probes))
        check_workers(batch, self._devices)
        singles = [job for job in batch if job.workers == 1]
        work = [(kinds[kind], [*batch, *probes_by_kind[kind]]) for kind in kinds]
        notes = [f"{job.name} is a service: it is watched as it runs." for job in given if job.objective]
        if any(probes_by_kind.values()):
            self._refuse_timing(probes_by_kind[self._devices[0].kind], "probes")
            notes += [
                f"{job.name} has several workers, and meets no probes." for job in batch if job.workers > 1
            ]
        with reporting(progress) as report:
            solo = DryRun(seconds, timeout_s)
            notes += dry_runs.profile(self._store, work, solo, report, batch if refresh else ())
            for kind in filter(probes_by_kind.get, kinds):
                # The probes are also timed beside each other, since a model reads each job against that.
                pairs = self._unmeasured_pairs(
                    kind, [*combinations(probes_by_kind[kind], 2), *product(singles, probes_by_kind[kind])]
                )
                timing = DryRun(max(TRUSTED_AFTER_S, seconds / 2), timeout_s, meter=True)
                notes += dry_runs.time_pairs(self._store, kinds[kind], pairs, timing, report)[1]
        return Profiles(self._stored_profiles(batch), notes)

    def profiles(self, jobs: Jobs) -> Profiles:
        """Return the stored profiles of those jobs that have one, without running anything.

        Example:
            >>> lab.profiles(jobs).to_frame()
        """
        return Profiles(self._stored_profiles(self._as_sweeps(as_batch(jobs))))

    def measure_pairs(
        self,
        jobs: Iterable[Job] | Iterable[tuple[Job, Job]],
        *,
        budget_s: float = math.inf,
        seconds: float = meter.SECONDS,
        timeout_s: float = TIMEOUT_S,
        device: str | None = None,
        progress: Progress = True,
    ) -> Timings:
        """Time jobs side by side, then kill them. Jobs with no profile are profiled first.

        Args:
            jobs: Given pairs of jobs, it times just those, in order. Given jobs, it times the pairs among
                them that have no measurement, the most informative first.
            budget_s: Stop after this long on the device, start-ups included.
            seconds: How long each pair runs together.
            timeout_s: How long a job may go without a step before its timing is given up.
            device: Measure on a device of the same kind as this one. The default is the lab's first.
            progress: Whether to show a bar, or a function of (done, total, doing) that may raise to cancel.

        Raises:
            InputError: If a job is a service or has several workers, or the lab is on a cluster.
            JobFailed: If a job crashes. The other pairs are stored first.

        Example:
            >>> jobs = ts.workloads.examples()
            >>> lab.measure_pairs([(jobs[0], jobs[1])])
            >>> lab.measure_pairs(jobs, budget_s=120)
        """
        batch, pairs = as_batch_or_pairs(jobs)
        _refuse_services(batch, "measure_pairs")
        self._refuse_timing(batch, "measure_pairs")
        kind = self._device(device).kind
        check_positive(seconds=seconds, timeout_s=timeout_s)
        if budget_s != math.inf:
            check_positive(budget_s=budget_s)
        if seconds < TRUSTED_AFTER_S:
            raise InputError(
                f"seconds must be at least {TRUSTED_AFTER_S:g}: a shorter timing is not trusted."
            )
        devices = self._devices_by_kind()[kind]
        with reporting(progress) as report:
            solo = DryRun(profiler.SECONDS, timeout_s)
            doubts = dry_runs.profile(self._store, [(devices, _comparable_batch(batch))], solo, report)
            if pairs is None:
                pairs = self._unmeasured_pairs(kind, combinations(batch, 2))
                with suppress(ImportError):  # Without numpy and scipy, they are timed in the order given.
                    tables = self._tables(device, self._learned(devices[0], batch).predictor)
                    pairs = tables.most_informative(pairs) if pairs else []
            timing = DryRun(seconds, timeout_s, meter=True)
            timings, notes = dry_runs.time_pairs(self._store, devices, pairs, timing, report, budget_s)
        if budget_s != math.inf and len(timings) < 2 * len(pairs):
            notes.append(
                f"{len(pairs) - len(timings) // 2:,} of {len(pairs):,} pairs are left after {budget_s:g} s."
            )
        return Timings(kind, {job.profile_key: job.name for job in reversed(batch)}, timings, doubts + notes)

    def predict(self, jobs: Jobs, *, device: str | None = None) -> Estimates:
        """Estimate how much each job would slow down beside each other one, without running anything.

        Args:
            jobs: Up to 1,000 jobs. Profile them first for better estimates.
            device: The device that they would share. The default is the lab's first.

        Example:
            >>> estimates = lab.predict(jobs)
            >>> estimates.to_frame()[["job", "partner", "slowdown", "upper", "source"]]
        """
        return self._planner(self._as_sweeps(_comparable_batch(jobs)), self._device(device)).estimates()

    def select_pairs(
        self, jobs: Jobs, *, pin: NamedPairs = (), forbid: NamedPairs = (), device: str | None = None
    ) -> Pairs:
        """Choose the pairs that save the most time within every limit, and say why the others were refused.

        Nothing is run. The choice assumes that both jobs of a pair start together.

        Args:
            jobs: Up to 1,000 jobs.
            pin: Pairs of jobs or names to choose even if other pairs would save more.
            forbid: Pairs of jobs or names that are never to share.
            device: The device that they would share. The default is the lab's first.

        Raises:
            InputError: If a pinned pair is not allowed. A pin overrides no limit.

        Example:
            >>> lab.select_pairs(jobs).pairs
            >>> lab.select_pairs(jobs, forbid=[(jobs[0], jobs[1])])
        """
        batch = with_lengths(self._store, self._as_sweeps(_comparable_batch(jobs)))
        return self._planner(batch, self._device(device)).pairs(Pairing.of(batch, pin, forbid))

    def forecast(
        self,
        jobs: Jobs,
        policy: Any = ("tensorshare", "dedicated", "blind"),
        *,
        pin: NamedPairs = (),
        forbid: NamedPairs = (),
        device: str | None = None,
        devices: int | None = None,
    ) -> "Comparison":
        """Simulate the batch under each policy, on this lab's devices of one kind, without running anything.

        Args:
            jobs: The batch. Each job needs a profile, and `steps` or a length learned from earlier runs.
            policy: One policy or several.
            pin, forbid: These are as in `select_pairs`, and bind only the "tensorshare" policy.
            device: Simulate the devices of the same kind as this one. The default is the lab's first.
            devices: How many such devices to simulate. The default is as many as the lab has.

        Example:
            >>> lab.profile(jobs)
            >>> lab.forecast(jobs, policy=["tensorshare", "dedicated"])
            >>> lab.forecast(jobs, devices=4).to_frame()[["policy", "makespan_s", "largest_group"]]
        """
        from tensorshare.simulation.forecast import forecast
        from tensorshare.simulation.scenario import MOST_DEVICES

        if devices is not None:
            check_count(most=MOST_DEVICES, devices=devices)
        batch, info = with_lengths(self._store, self._as_sweeps(as_batch(jobs))), self._device(device)
        _refuse_services(batch, "forecast")
        policies = listed("policy", policy)
        for each in policies:
            custom.name_of(each)
        pairing, free = Pairing.of(batch, pin, forbid), self._free_memory(info)
        learned = self._learned(info, _jobs_to_model(batch))
        if pairing.pinned:
            Planner(batch, learned, info, free).checked_pins(pairing)
        infos = [info] * int(devices) if devices else self._devices_by_kind()[info.kind]
        paces = self._store.paces(info.kind)
        return forecast(batch, policies, learned.predictor, paces, infos, free, pairing, self._max_jobs)

    def run(
        self,
        jobs: Jobs,
        policy: Any = "tensorshare",
        *,
        pin: NamedPairs = (),
        forbid: NamedPairs = (),
        fail_fast: bool = False,
        on_finish: str | Sequence[Word] | None = None,
    ) -> Run:
        """Queue the jobs and return their `Run` at once. They go on if the notebook closes.

        Args:
            jobs: One job or several. They need not have been profiled.
            policy: "tensorshare" shares where that pays and holds each job to its limit.
                "dedicated" never shares. "blind" always does, whatever the limits. Any other policy that
                `ts.simulate` takes works too, such as a function from a view to a plan, except "oracle".
            pin, forbid: These are as in `select_pairs`. A pinned pair starts together on an idle device.
            fail_fast: Cancel the rest of the run once any job has failed and has no retry left.
            on_finish: A command to run once, when the run has ended, even if the notebook has closed. It gets
                this folder and environment, and TENSORSHARE_RUN, TENSORSHARE_OUTCOME and TENSORSHARE_SUMMARY.

        Raises:
            InputError: If a job, the policy or a pin is refused. Nothing has then been queued.

        Example:
            >>> run = lab.run(ts.workloads.examples())
            >>> report = run.wait()
            >>> lab.run(jobs, fail_fast=True, on_finish='echo "$TENSORSHARE_SUMMARY" > ended.txt')
        """
        batch, name = (
            as_batch(jobs),
            custom.name_of(policy, tuple(name for name in SERVICE_LAWS if name not in POLICIES)),
        )
        if (pairing := Pairing.of(batch, pin, forbid)) and name != "tensorshare":
            raise InputError(f'pin and forbid are for the "tensorshare" policy, not for "{name}".')
        packed_policy = None if isinstance(policy, str) else custom.packed(policy)
        check_flag(fail_fast=fail_fast)
        finish = None if on_finish is None else OnFinish.of(on_finish)
        check_queue_size(len(batch))
        check_order(batch)
        launches = launches_for(batch, self._devices)
        batch, estimates = self._lengths_and_estimates(batch, name)
        if pairing.pinned:
            pinned = [job for job in batch if job.name in pairing.pinned]
            self._planner(pinned, self._devices[0]).checked_pins(pairing)
        options = RunOptions(
            name, self._devices, None, packed_policy, self._max_jobs, bool(fail_fast), finish
        )
        number = submit(self._store, list(zip(batch, launches, strict=True)), options, estimates, pairing)
        self._runs[number] = Run(self._store, number, batch, packed_policy, self._lengths_and_estimates)
        return self._runs[number]

    def runs(self) -> list[Run]:
        """Return every run in this lab's folder, oldest first, including those of earlier notebooks.

        Example:
            >>> latest = ts.Lab().runs()[-1]
            >>> latest.status()
        """
        numbers = self._store.run_ids()
        return [
            self._runs.get(number) or Run(self._store, number, adviser=self._lengths_and_estimates)
            for number in numbers
        ]

    def usage(self, seconds: float = 0.5) -> DeviceUsage:
        """Measure each device's utilisation and memory over the next `seconds`, and our jobs' part of them.

        Example:
            >>> lab.usage().to_frame()[["device", "busy_share", "our_busy_share"]]
        """
        check_positive(seconds=seconds)
        if self._devices[0].cluster:
            found = survey.read(self._devices, self.path, self._store.running(), seconds)
        else:
            found = occupancy.read(self._devices, self.path, self._store.running, seconds)
        running = self._store.running()
        names = [[job.name for job in running if job.address == d.address] for d in self._devices]
        return DeviceUsage(list(zip(self._devices, names, found, strict=True)))

    def model(self, *, device: str | None = None) -> "Model":
        """Return the model behind `predict`, fitted to all that has been measured up to now.

        Args:
            device: The model is for devices of the same kind as this one. The default is the lab's first.

        Example:
            >>> lab.measure_pairs(jobs)
            >>> lab.model().evaluate()
        """
        return self._tables(device).model()

    def measurements(self, *, device: str | None = None) -> "Measurements":
        """Return, as a table, the profiles and pairs that this lab has measured or imported.

        Args:
            device: The table is for devices of the same kind as this one. The default is the lab's first.

        Example:
            >>> lab.measurements().to_csv("solo.csv", "pairs.csv")
        """
        return self._tables(device).measurements()

    def import_measurements(self, table: "Measurements", *, device: str | None = None) -> None:
        """Add a table to what this lab learns from.

        The table's pairs count as measured for the jobs whose `workload` it names.

        Args:
            table: Measurements, such as those of another lab.
            device: One of this lab's devices that is of the kind on which the table was measured. It is
                needed only if the table has another name for that kind than this lab has.

        Raises:
            InputError: If `device` is not given, and the lab has no device of the table's kind.

        Example:
            >>> lab.import_measurements(ts.read_measurements("solo.csv", "pairs.csv"))
        """
        from tensorshare.api.lab_tables import import_table
        from tensorshare.datasets.tables.measurements import checked

        kinds = {kind.casefold(): kind for kind in self._devices_by_kind()}
        kind = kinds.get(checked(table).device.casefold()) if device is None else self._device(device).kind
        if kind is None:
            raise InputError(
                f"The table was measured on {table.device!r}, not on {' or '.join(kinds.values())}. "
                f"If that is the same hardware, say so with device={self.devices[0]!r}."
            )
        import_table(self._store, table, kind)

    def __repr__(self) -> str:
        drained = dict.fromkeys(self._store.drains(), "drained")
        about = {d.name: filter(None, [d.kind, drained.get(d.address), d.note]) for d in self._devices}
        lines = [f"  {name}: {'; '.join(parts)}" for name, parts in about.items()]
        return "\n".join([f"Lab at {self.path}", *lines])

    def _refuse_timing(self, batch: list[Job], what: str) -> None:
        """Raise `InputError` on a cluster or for a multi-worker job, where pairs cannot be timed."""
        instead = "Such pairs are measured whenever they share in a run."
        if self._devices[0].cluster:
            raise InputError(f"{what} cannot be used on a cluster. {instead}")
        for job in (job for job in batch if job.workers > 1):
            raise InputError(
                f"{what} is for jobs of one worker, and {job.name!r} has {job.workers}. {instead}"
            )

    def _devices_by_kind(self) -> dict[str, list[DeviceInfo]]:
        return {first.kind: [d for d in self._devices if d.kind == first.kind] for first in self._devices}

    def _device(self, name: str | None) -> DeviceInfo:
        for device in self._devices:
            if name in (None, device.name):
                return device
        raise DeviceError(f"Unknown device {name!r}. This lab has {', '.join(self.devices)}.")

    def _unmeasured_pairs(self, kind: str, pairs: Iterable[tuple[Job, Job]]) -> list[tuple[Job, Job]]:
        """Return one pair of jobs for each pair of workloads that lacks a measurement in either direction."""
        measured, wanted = self._store.predictor().measured(kind), dict[frozenset[str], tuple[Job, Job]]()
        for a, b in pairs:
            keys = (a.profile_key, b.profile_key)
            if keys not in measured or keys[::-1] not in measured:
                wanted.setdefault(frozenset(keys), (a, b))
        return list(wanted.values())

    def _lengths_and_estimates(
        self, batch: list[Job], policy: str
    ) -> tuple[list[Job], dict[PairKey, Estimate]]:
        """Return the jobs with their learned lengths, and the estimates that the policy will need.

        The estimates also cover the jobs that are already in the queue, since a new job may meet those.
        """
        if (core := next((d for d in self._devices if d.core is not None), None)) is not None:
            for job in (job for job in batch if job.objective and job.objective.mps):
                raise InputError(f"Job {job.name!r}: MPS needs a GPU, and {core.name} is a CPU core.")
        batch = self._as_sweeps(batch)
        workloads = dict.fromkeys([*(job.profile_key for job in batch), *self._store.open_workloads()])
        modelled, estimates = list(workloads)[:MOST_WORKLOADS_MODELLED], dict[PairKey, Estimate]()
        may_meet = len(batch) + self._store.open_count() > 1
        for info, *_ in (
            () if policy in WITHOUT_PREDICTIONS or not may_meet else self._devices_by_kind().values()
        ):
            estimates |= self._learned_of(info, modelled).learned
        return with_lengths(self._store, batch), estimates

    def _as_sweeps(self, batch: list[Job]) -> list[Job]:
        return with_shared_profiles(self._store, self._devices_by_kind(), batch)

    def _stored_profiles(self, batch: list[Job]) -> list[tuple[str, Profile]]:
        predictor, kinds = self._store.predictor(), self._devices_by_kind()
        return [(j.name, p) for k in kinds for j in batch if (p := predictor.profile(k, j.profile_key))]

    def _free_memory(self, device: DeviceInfo) -> Memory:
        if device.cluster:
            return Memory(survey.available_mib(device, self.path, self._store.running()))
        return occupancy.free_memory(device, self.path, self._store.running())

    def _planner(self, batch: list[Job], device: DeviceInfo) -> Planner:
        return Planner(batch, self._learned(device, batch), device, self._free_memory(device))

    def _learned(self, device: DeviceInfo, batch: list[Job]) -> LearnedEstimates:
        return self._learned_of(device, [job.profile_key for job in batch])

    def _learned_of(self, device: DeviceInfo, workloads: list[str]) -> LearnedEstimates:
        predictor = self._store.predictor()
        return LearnedEstimates(
            predictor,
            device.kind,
            workloads,
            lambda keys: self._tables(device.name, predictor).model_of(keys),
        )

    def _tables(self, device: str | None, predictor: SlowdownPredictor | None = None) -> "LabTables":
        from tensorshare.api.lab_tables import LabTables

        return LabTables(self._store, predictor or self._store.predictor(), self._device(device))


def _comparable_batch(jobs: Jobs) -> list[Job]:
    batch = as_batch(jobs)
    if len(batch) > MOST_JOBS_COMPARED:
        raise InputError(
            f"{len(batch):,} jobs are too many to compare pair by pair; the limit is {MOST_JOBS_COMPARED:,}. "
            "lab.run has no such limit."
        )
    return batch


def _refuse_services(batch: list[Job], call: str) -> None:
    for job in (job for job in batch if job.objective):
        raise InputError(f"{job.name!r} is a service, and lab.{call} is for jobs with steps. Leave it out.")


def _jobs_to_model(batch: list[Job]) -> list[Job]:
    """Return the jobs of the batch's first `MOST_WORKLOADS_MODELLED` workloads."""
    first = set(list(dict.fromkeys(job.profile_key for job in batch))[:MOST_WORKLOADS_MODELLED])
    return [job for job in batch if job.profile_key in first]
