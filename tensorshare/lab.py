"""The object that a user holds. It delegates, and has no algorithms of its own."""

import math
import os
import platform
from collections.abc import Iterable
from itertools import combinations, permutations
from pathlib import Path

import platformdirs

from tensorshare.core.errors import DeviceError, InputError, JobFailed
from tensorshare.core.job import Job, as_batch
from tensorshare.core.records import DeviceInfo, Estimate
from tensorshare.core.scheduling import DryRun
from tensorshare.devices.discovery import find_devices, open_device
from tensorshare.devices.launch import prepare
from tensorshare.engine import profiler
from tensorshare.policies import POLICIES
from tensorshare.predictors.correction import corrected
from tensorshare.predictors.knowledge import Knowledge, PairKey
from tensorshare.results.estimates import Estimates
from tensorshare.results.pairs import Pairs
from tensorshare.results.profiles import Profiles
from tensorshare.run import Run, submit
from tensorshare.selection import Candidate, best_pairs, judge_pairs
from tensorshare.store import Store

MOST_JOBS_COMPARED = 1000  # `predict` and `select_pairs` have a row for every pair
MOST_WORKLOADS_CORRECTED = 100  # of a run, by XGBoost; later ones are paired on the prior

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
        self, jobs: Jobs, *, seconds: float = profiler.SECONDS, timeout_s: float = 60.0, refresh: bool = False
    ) -> Profiles:
        """Run each job alone until its speed is known, then kill it. Stored profiles are reused.

        Args:
            seconds: How long to measure, after warm-up.
            timeout_s: How long to wait for a step before reporting that the job shows none.
            refresh: Measure again, as after editing a script, and forget the job's measured pairs.

        Raises:
            JobFailed: If a job crashes. The other jobs' profiles are stored first.
        """
        batch = as_batch(jobs)
        for argument, value in (("seconds", seconds), ("timeout_s", timeout_s)):
            if not isinstance(value, int | float) or not 0 < value < math.inf:
                raise InputError(f"{argument} must be a number above 0, not {value!r}.")
        kinds, knowledge = self._kinds(), self._store.knowledge()
        distinct = {job.profile_key: job for job in reversed(batch)}
        needed = {}
        for kind in kinds:
            known = {
                key for key in distinct if (p := knowledge.profile(kind, key)) and p.step_s and not refresh
            }
            wanted = [
                job for job in batch if distinct[job.profile_key] is job and job.profile_key not in known
            ]
            needed[kind] = [(job, prepare(job, dry_run=True)) for job in wanted]

        runs = []
        try:
            for kind in filter(needed.get, kinds):
                runs.append(
                    submit(
                        self._store, needed[kind], "dedicated", kinds[kind], {}, DryRun(seconds, timeout_s)
                    )
                )
            for run in runs:
                run.wait()
        except KeyboardInterrupt:
            for run in runs:
                run.cancel()
            raise
        ended = [job for run in runs for job in self._store.jobs(run.id)]
        failures = [f"Job {job.name!r} {job.status.error}" for job in ended if job.status.state == "failed"]
        if failures:
            raise JobFailed(
                "Profiling failed. Any other jobs' profiles are stored.\n\n" + "\n\n".join(failures)
            )
        knowledge = self._store.knowledge()
        return Profiles(
            [(j.name, p) for k in kinds for j in batch if (p := knowledge.profile(k, j.profile_key))]
        )

    def predict(self, jobs: Jobs, *, device: str | None = None) -> Estimates:
        """How much each job would slow beside each other one, on `device` (default: the first)."""
        batch, kind = _compared(jobs), self._device(device).kind
        pairs = list(permutations(batch, 2))
        estimates = self._predictor(kind, batch).predict(
            kind, [(a.profile_key, b.profile_key) for a, b in pairs]
        )
        names = [(a.name, b.name) for a, b in pairs]
        return Estimates(kind, [job.name for job in batch], dict(zip(names, estimates, strict=True)))

    def select_pairs(self, jobs: Jobs, *, device: str | None = None) -> Pairs:
        """The pairs that save the most time within every limit, and why the others were refused."""
        batch, info = _compared(jobs), self._device(device)
        predictor = self._predictor(info.kind, batch)
        candidates = [
            Candidate.fresh(
                j.name, j.profile_key, predictor.profile(info.kind, j.profile_key), j.max_slowdown, j.steps
            )
            for j in batch
        ]
        pairs = list(combinations(range(len(batch)), 2))
        verdicts = judge_pairs(candidates, pairs, predictor, info, open_device(info, self.path).free_mib())
        return Pairs(info.kind, [job.name for job in batch], verdicts, best_pairs(verdicts))

    def run(self, jobs: Jobs, policy: str = "tensorshare") -> Run:
        """Queue the jobs and return at once.

        Args:
            policy: "tensorshare" shares where that pays and holds each job to its limit.
                "dedicated" never shares. "blind" always does, whatever the limits.
        """
        batch = as_batch(jobs)
        if not isinstance(policy, str) or policy not in POLICIES:
            raise InputError(f"Unknown policy {policy!r}. Choose from: {', '.join(POLICIES)}.")
        launches = [(job, prepare(job, dry_run=False)) for job in batch]
        estimates: dict[PairKey, Estimate] = {}
        if policy == "tensorshare":
            knowledge = self._store.knowledge()
            workloads = list(dict.fromkeys(job.profile_key for job in batch))[:MOST_WORKLOADS_CORRECTED]
            for kind in self._kinds():
                estimates |= corrected(knowledge, kind, workloads)
        return submit(self._store, launches, policy, self._devices, estimates)

    def runs(self) -> list[Run]:
        """Every run in this lab's folder, oldest first, including those of earlier notebooks."""
        return [Run(self._store, number) for number in self._store.run_ids()]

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

    def _predictor(self, kind: str, batch: list[Job]) -> Knowledge:
        knowledge = self._store.knowledge()
        knowledge.adopt(corrected(knowledge, kind, [job.profile_key for job in batch]))
        return knowledge


def _compared(jobs: Jobs) -> list[Job]:
    batch = as_batch(jobs)
    if len(batch) > MOST_JOBS_COMPARED:
        raise InputError(
            f"{len(batch):,} jobs are too many to compare pair by pair; the limit is {MOST_JOBS_COMPARED:,}. "
            "lab.run has no such limit."
        )
    return batch
