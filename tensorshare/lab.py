"""The object that a user holds. It delegates, and has no algorithms of its own."""

import math
import os
import platform
from collections.abc import Iterable
from itertools import combinations, permutations, product
from pathlib import Path
from typing import TYPE_CHECKING, Any

import platformdirs

from tensorshare import dry_runs, workloads
from tensorshare.core.arguments import check_positive, listed
from tensorshare.core.errors import DeviceError, InputError
from tensorshare.core.job import Job, as_batch, as_batch_or_pairs
from tensorshare.core.queue import DryRun
from tensorshare.core.records import DeviceInfo, Estimate
from tensorshare.devices.discovery import find_devices, open_device
from tensorshare.devices.launch import prepare
from tensorshare.engine import profiler
from tensorshare.forecaster import Forecaster
from tensorshare.measuring import meter
from tensorshare.policies import WITHOUT_PREDICTIONS, custom
from tensorshare.predictors.knowledge import TRUSTED_AFTER_S, PairKey
from tensorshare.results.estimates import Estimates
from tensorshare.results.pairs import Pairs
from tensorshare.results.profiles import Profiles
from tensorshare.results.timings import Timings
from tensorshare.run import Run, submit
from tensorshare.selection import Candidate, best_pairs, judge_pairs
from tensorshare.store import Store

if TYPE_CHECKING:  # these need numpy and scipy, which profiling and running do not
    from tensorshare.lab_tables import LabTables
    from tensorshare.learning.model import Model
    from tensorshare.results.comparison import Comparison
    from tensorshare.tables.measurements import Measurements

MOST_JOBS_COMPARED = 1000  # `predict` and `select_pairs` have a row for every pair
MOST_WORKLOADS_MODELLED = 100  # of a run; later ones are paired on the prior
TIMEOUT_S = 60.0

Jobs = Job | Iterable[Job]


class Lab:
    """Some devices, and a folder that keeps their queue, logs and measurements.

    Args:
        path: The folder, made if need be. Default: one for this user and machine.
        devices: Such as `["cuda:1"]` or `["cpu:0"]`. Default: the visible GPUs, else one CPU core.
    """

    def __init__(
        self, path: str | os.PathLike[str] | None = None, devices: str | Iterable[str] | None = None
    ) -> None:
        self._devices = find_devices(devices)
        if path is None:  # by machine, since a cluster's nodes often share a home folder
            path = platformdirs.user_data_path("tensorshare") / platform.node()
        folder = Path(path).expanduser().resolve()
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"Cannot use {folder} as the lab's folder: {error.strerror}.") from error
        self._store = Store(folder)

    @property
    def path(self) -> Path:
        return self._store.folder

    @property
    def devices(self) -> list[str]:
        return [device.name for device in self._devices]

    def profile(
        self,
        jobs: Jobs,
        *,
        seconds: float = profiler.SECONDS,
        timeout_s: float = TIMEOUT_S,
        refresh: bool = False,
        probes: bool | Jobs = False,
    ) -> Profiles:
        """Run each job alone until its speed is known, then kill it. Stored profiles are reused.

        Args:
            seconds: How long to measure, after warm-up.
            timeout_s: How long to wait for a step before reporting that the job shows none.
            refresh: Measure again, as after editing a script, and forget the job's measured pairs.
            probes: Also time each job beside three bundled probe jobs, or beside these jobs,
                for half of `seconds` each. That tells a model far more than a profile does.

        Raises:
            JobFailed: If a job crashes. The other jobs' profiles are stored first.
        """
        batch, kinds = as_batch(jobs), self._kinds()
        check_positive(seconds=seconds, timeout_s=timeout_s)
        if isinstance(probes, bool):
            beside = {
                k: workloads.probes(d[0].core is None) if probes and batch else [] for k, d in kinds.items()
            }
        else:
            beside = dict.fromkeys(kinds, as_batch(probes))
        work = [(kinds[kind], [*batch, *beside[kind]]) for kind in kinds]
        dry_runs.profile(self._store, work, DryRun(seconds, timeout_s), batch if refresh else ())
        notes = []
        for kind in filter(beside.get, kinds):
            # The probes beside each other too: a model reads each job against those.
            pairs = [*combinations(beside[kind], 2), *product(batch, beside[kind])]
            timing = DryRun(max(TRUSTED_AFTER_S, seconds / 2), timeout_s, meter=True)
            notes += dry_runs.time_pairs(self._store, kinds[kind], self._unmeasured(kind, pairs), timing)[1]
        knowledge = self._store.knowledge()
        found = [(j.name, p) for k in kinds for j in batch if (p := knowledge.profile(k, j.profile_key))]
        return Profiles(found, notes)

    def measure_pairs(
        self,
        jobs: Iterable[Job] | Iterable[tuple[Job, Job]],
        *,
        budget_s: float = math.inf,
        seconds: float = meter.SECONDS,
        timeout_s: float = TIMEOUT_S,
        device: str | None = None,
    ) -> Timings:
        """Time jobs side by side, then kill them. Jobs with no profile are profiled first.

        Args:
            jobs: Pairs of jobs, to time just those, in order. Or jobs, to time the pairs among them
                that have no measurement, the most informative first.
            budget_s: Stop after this long on the device, start-ups included.
            seconds: How long each pair runs together.

        Raises:
            JobFailed: If a job crashes. The other pairs are stored first.
        """
        batch, pairs = as_batch_or_pairs(jobs)
        kind = self._device(device).kind
        check_positive(seconds=seconds, timeout_s=timeout_s)
        if budget_s != math.inf:
            check_positive(budget_s=budget_s)
        if seconds < TRUSTED_AFTER_S:
            raise InputError(
                f"seconds must be at least {TRUSTED_AFTER_S:g}: a shorter timing is not trusted."
            )
        devices = self._kinds()[kind]
        dry_runs.profile(self._store, [(devices, _compared(batch))], DryRun(profiler.SECONDS, timeout_s))
        if pairs is None:
            pairs = self._forecaster(devices[0], batch).most_informative(
                self._unmeasured(kind, combinations(batch, 2))
            )
        timing = DryRun(seconds, timeout_s, meter=True)
        timings, notes = dry_runs.time_pairs(self._store, devices, pairs, timing, budget_s)
        if budget_s != math.inf and len(timings) < 2 * len(pairs):
            notes.append(
                f"{len(pairs) - len(timings) // 2:,} of {len(pairs):,} pairs are left after {budget_s:g} s."
            )
        return Timings(kind, {job.profile_key: job.name for job in reversed(batch)}, timings, notes)

    def predict(self, jobs: Jobs, *, device: str | None = None) -> Estimates:
        """How much each job would slow beside each other one, on `device` (default: the first)."""
        batch, info = _compared(jobs), self._device(device)
        forecaster, keys = self._forecaster(info, batch), {job.name: job.profile_key for job in batch}
        pairs = list(permutations(keys, 2))
        estimates = forecaster.knowledge.predict(info.kind, [(keys[a], keys[b]) for a, b in pairs])
        by_name = dict(zip(pairs, estimates, strict=True))
        return Estimates.of(info.kind, list(keys), by_name, lambda a, b: forecaster.drivers(keys[a], keys[b]))

    def select_pairs(self, jobs: Jobs, *, device: str | None = None) -> Pairs:
        """The pairs that save the most time within every limit, and why the others were refused."""
        batch, info = _compared(jobs), self._device(device)
        predictor = self._forecaster(info, batch).knowledge
        candidates = [
            Candidate.fresh(
                j.name, j.profile_key, predictor.profile(info.kind, j.profile_key), j.max_slowdown, j.steps
            )
            for j in batch
        ]
        pairs = list(combinations(range(len(batch)), 2))
        verdicts = judge_pairs(candidates, pairs, predictor, info, open_device(info, self.path).free_mib())
        return Pairs(info.kind, [job.name for job in batch], verdicts, best_pairs(verdicts))

    def forecast(
        self, jobs: Jobs, policy: Any = ("tensorshare", "dedicated", "blind"), *, device: str | None = None
    ) -> "Comparison":
        """Simulate the batch under each policy, on this lab's devices of one kind. It runs nothing."""
        from tensorshare.simulation.forecast import forecast

        batch, info, policies = as_batch(jobs), self._device(device), listed("policy", policy)
        for each in policies:
            custom.name_of(each)
        knowledge = self._forecaster(info, _modelled(batch)).knowledge
        return forecast(
            batch, policies, knowledge, self._kinds()[info.kind], open_device(info, self.path).free_mib()
        )

    def run(self, jobs: Jobs, policy: Any = "tensorshare") -> Run:
        """Queue the jobs and return at once.

        Args:
            policy: "tensorshare" shares where that pays and holds each job to its limit.
                "dedicated" never shares. "blind" always does, whatever the limits. Or any other
                that `ts.simulate` takes but "oracle", such as a function from a view to a plan.
        """
        batch, name = as_batch(jobs), custom.name_of(policy)
        own = None if isinstance(policy, str) else custom.packed(policy)
        launches = [(job, prepare(job, dry_run=False)) for job in batch]
        estimates: dict[PairKey, Estimate] = {}
        for devices in () if name in WITHOUT_PREDICTIONS else self._kinds().values():
            estimates |= self._forecaster(devices[0], _modelled(batch)).learned
        return submit(self._store, launches, name, self._devices, estimates, own_policy=own)

    def runs(self) -> list[Run]:
        """Every run in this lab's folder, oldest first, including those of earlier notebooks."""
        return [Run(self._store, number) for number in self._store.run_ids()]

    def model(self, *, device: str | None = None) -> "Model":
        """The model behind `predict`, fitted to all that has been measured up to now."""
        return self._tables(device).model()

    def measurements(self, *, device: str | None = None) -> "Measurements":
        """The profiles and pairs that this lab has measured or imported on such a device, as a table."""
        return self._tables(device).measurements()

    def import_measurements(self, table: "Measurements", *, device: str | None = None) -> None:
        """Learn from a table too. Its pairs count as measured for jobs whose `workload` it names.

        Args:
            device: Needed if the table's name for its device is not this lab's: one that is of that kind.
        """
        from tensorshare.lab_tables import import_table
        from tensorshare.tables.measurements import checked

        kinds = {kind.casefold(): kind for kind in self._kinds()}
        kind = kinds.get(checked(table).device.casefold()) if device is None else self._device(device).kind
        if kind is None:
            raise InputError(
                f"The table was measured on {table.device!r}, not on {' or '.join(kinds.values())}. "
                f"If that is the same hardware, say so with device={self.devices[0]!r}."
            )
        import_table(self._store, table, kind)

    def __repr__(self) -> str:
        lines = [f"  {d.name}: {d.kind}" + (f"; {d.note}" if d.note else "") for d in self._devices]
        return "\n".join([f"Lab at {self.path}", *lines])

    def _kinds(self) -> dict[str, list[DeviceInfo]]:
        return {first.kind: [d for d in self._devices if d.kind == first.kind] for first in self._devices}

    def _device(self, name: str | None) -> DeviceInfo:
        for device in self._devices:
            if name in (None, device.name):
                return device
        raise DeviceError(f"Unknown device {name!r}. This lab has {', '.join(self.devices)}.")

    def _unmeasured(self, kind: str, pairs: Iterable[tuple[Job, Job]]) -> list[tuple[Job, Job]]:
        """One for each pair of workloads that lacks a measurement either way round."""
        measured, wanted = self._store.knowledge().measured(kind), dict[frozenset[str], tuple[Job, Job]]()
        for a, b in pairs:
            keys = (a.profile_key, b.profile_key)
            if keys not in measured or keys[::-1] not in measured:
                wanted.setdefault(frozenset(keys), (a, b))
        return list(wanted.values())

    def _forecaster(self, device: DeviceInfo, batch: list[Job]) -> Forecaster:
        return Forecaster(self._store, device, [job.profile_key for job in batch])

    def _tables(self, device: str | None) -> "LabTables":
        from tensorshare.lab_tables import LabTables

        return LabTables(self._store, self._store.knowledge(), self._device(device))


def _compared(jobs: Jobs) -> list[Job]:
    batch = as_batch(jobs)
    if len(batch) > MOST_JOBS_COMPARED:
        raise InputError(
            f"{len(batch):,} jobs are too many to compare pair by pair; the limit is {MOST_JOBS_COMPARED:,}. "
            "lab.run has no such limit."
        )
    return batch


def _modelled(batch: list[Job]) -> list[Job]:
    first = set(list(dict.fromkeys(job.profile_key for job in batch))[:MOST_WORKLOADS_MODELLED])
    return [job for job in batch if job.profile_key in first]
