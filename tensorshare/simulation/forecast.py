"""The simulation behind `Lab.forecast`, which plays a batch on the lab's own estimates before it is run."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

from tensorshare.core.budget import SWITCHING
from tensorshare.core.errors import InputError
from tensorshare.core.job import Job
from tensorshare.core.lengths import Pace
from tensorshare.core.memory import Memory, check_memory
from tensorshare.core.pairing import Pairing
from tensorshare.core.queue import Task, size_limit
from tensorshare.core.records import DeviceInfo
from tensorshare.prediction.predictor import SlowdownPredictor
from tensorshare.scheduling.engine.profiler import TOLD_GAP_SHARE
from tensorshare.scheduling.policies.custom import name_of, policy_of
from tensorshare.simulation.comparison import Comparison
from tensorshare.simulation.loop import play
from tensorshare.simulation.result import Setting, Simulation
from tensorshare.simulation.world import Imperfections, SimulatedJob, Workload, World

EVEN_SPLIT = 1 + SWITCHING  # Two jobs with no estimate are taken to be fully busy.
_NOTE = "Simulated from this lab's profiles and estimates, taken as true, on devices that are free."


def forecast(
    jobs: Sequence[Job],
    policies: Sequence[Any],
    predictor: SlowdownPredictor,
    paces: Mapping[str, Pace],
    devices: Sequence[DeviceInfo],
    free: Memory,
    pairing: Pairing,
    max_jobs_per_device: int | None,
) -> Comparison:
    """Simulate a batch under each policy, taking the predictor's profiles and estimates as true.

    Args:
        paces: The pace of each workload that has a timed profile.
        devices: The devices to simulate, which are all of one kind.
        free: The available memory. Jobs that are known not to fit in it together never share.
        pairing: The pinned and forbidden pairs, which bind only the "tensorshare" policy.

    Raises:
        InputError: A job has no profile with steps, no length, or more workers than there are devices.
    """
    kind, workloads, profiles = devices[0].kind, {}, {}
    for job in jobs:
        profile = predictor.profile(kind, job.profile_key)
        if profile is None or (pace := paces.get(job.profile_key)) is None:
            raise InputError(f"Job {job.name!r} has no profile with steps. Profile it first: lab.profile.")
        if job.steps is None:
            raise InputError(f"Job {job.name!r} has no length to forecast from. Give it its steps.")
        if job.workers > len(devices):
            raise InputError(
                f"Job {job.name!r} has {job.workers} workers, and {len(devices)} devices are {kind}."
            )
        # The simulator has no work after the last step, so that is played as a part of the start-up.
        stepless_s = pace.startup_s + (pace.tail_s or 0.0)
        workloads[job.profile_key] = Workload(pace.step_s, profile.busy_share, stepless_s)
        profiles[job.profile_key] = profile
    pairs = [
        pair
        for pair in (() if devices[0].exclusive else product(workloads, workloads))
        if check_memory([Memory.needed_by(profiles[key]) for key in pair], free).fits is not False
    ]
    slowdowns = {
        pair: e.slowdown or EVEN_SPLIT for pair, e in zip(pairs, predictor.predict(kind, pairs), strict=True)
    }

    def in_group(workload: str, partners: tuple[str, ...]) -> float:
        return predictor.predict_group(kind, workload, partners).slowdown or len(partners) * EVEN_SPLIT

    world = World(kind, workloads, slowdowns, Imperfections(), in_group=in_group)
    world = replace(world, memory_mib=free.device_mib or math.inf, host_mib=free.host_mib)
    is_ordered = any(job.priority or job.after or job.stage for job in jobs)
    notes = [_NOTE, *["Priorities and dependencies are left out."] * is_ordered]
    unseen = [job for job in jobs if paces[job.profile_key].tail_s is None]
    if uneven := [job for job in unseen if profiles[job.profile_key].gap_share >= TOLD_GAP_SHARE]:
        notes.append(
            f"The profiles of {_named(uneven)} have long gaps between steps, which are taken to recur."
        )
    if unseen:
        notes.append(
            f"No whole run of {_named(unseen)} has been timed, so later validation and any work after the "
            "last step are left out."
        )
    limits = {job.max_slowdown for job in jobs}

    def result(policy: Any) -> Simulation:
        setting = Setting(name_of(policy), len(devices), min(limits) if len(limits) == 1 else math.nan, 0)
        queue = _batch(jobs, policy, pairing, size_limit(policy, max_jobs_per_device))
        played = play(world, queue, policy_of(policy), copy.deepcopy(predictor), len(devices), 0)
        return Simulation(setting, kind, *played, notes)

    results = [result(policy) for policy in policies]
    dedicated = next((r for r in results if r.setting.policy == "dedicated"), None) or result("dedicated")
    return Comparison("Forecast", results, {0: dedicated.summary()["gpu_hours"]})


def _batch(jobs: Sequence[Job], policy: Any, pairing: Pairing, most: int) -> list[SimulatedJob]:
    """Return the jobs as they are played under a policy, in groups of at most `most`."""
    place: dict[str | None, int] = {job.name: at for at, job in enumerate(jobs)}
    batch, ours = [], policy == "tensorshare"
    for job in jobs:
        task = Task(
            0, job.name, job.profile_key, job.max_slowdown, job.steps, (), "", max_jobs_per_device=most
        )
        task = replace(task, alone=job.alone, workers=job.workers, owner=job.owner)
        if ours:
            pinned, apart = place.get(pairing.pinned.get(job.name)), pairing.apart.get(job.name, frozenset())
            task = replace(task, pinned=pinned, apart=apart)
        batch.append(SimulatedJob(task, suspendable=job.suspend != "never" and not ours))
    return batch


def _named(jobs: Sequence[Job]) -> str:
    return jobs[0].name + f" and {len(jobs) - 1:,} more" * (len(jobs) > 1)
