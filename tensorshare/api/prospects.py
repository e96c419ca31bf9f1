"""What is expected of a batch before it runs, and what only running it can tell."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from tensorshare.api import planning
from tensorshare.api.lab import Lab
from tensorshare.api.results.phases import WAITING, Span, crowds_of, split_by
from tensorshare.core.job import Job
from tensorshare.core.pairing import NamedPairs, Pairing

_NOMINAL_S = 300  # A job of unknown length is played for this long, only to see whom it would share with.


class Prospect(NamedTuple):
    """The scheduler's own policy, played on the lab's estimates.

    Attributes:
        unprofiled, stepless, endless: The names of the jobs that have no profile, that showed no steps in
            theirs, and whose number of steps is unknown.
        spans: By name, what each of the other jobs does when in the simulation.
        times: The seconds that those take if they share, and in turn. It is None if any is `endless`.
        groups: By each device's name, the largest group that it holds in the simulation.
    """

    unprofiled: list[str]
    stepless: list[str]
    endless: list[str]
    spans: dict[str, list[Span]] | None = None
    times: tuple[float, float] | None = None
    groups: dict[str, list[str]] | None = None


def prospect_of(lab: Lab, jobs: Sequence[Job], pin: NamedPairs = (), forbid: NamedPairs = ()) -> Prospect:
    """Play a batch on the lab's first kind of device, as far as its jobs are known. Services are left out."""
    store, kind = lab._store, lab._devices[0].kind
    batch = planning.with_totals(store, lab._batch([job for job in jobs if not job.objective]))
    paces, profiled = store.measurements.paces(kind), set(lab.profiles(batch).to_frame().name)
    known = [job for job in batch if job.profile_key in paces]
    prospect = Prospect(
        [job.name for job in batch if job.name not in profiled],
        [job.name for job in batch if job.name in profiled and job.profile_key not in paces],
        [job.name for job in known if not job.steps],
    )
    if not known:
        return prospect
    known = [
        job if job.steps else replace(job, steps=math.ceil(_NOMINAL_S / paces[job.profile_key].step_s))
        for job in known
    ]
    devices, pairing = planning.by_kind(lab._devices)[kind], pairing_among(known, pin, forbid)
    policies = ["tensorshare", "dedicated"]
    shared, in_turn = planning.forecast(store, devices, known, policies, pairing, lab._max_jobs).results
    times = (shared.summary()["makespan_s"], in_turn.summary()["makespan_s"])
    stays = {
        job.name: [Span(stay.launch_s, stay.end_s, "", devices[stay.device].name) for stay in job.segments]
        for job in shared._outcomes
    }
    crowds = crowds_of((stay.address, stay.start_s, stay.end_s) for own in stays.values() for stay in own)
    spans = {
        name: [Span(0.0, own[0].start_s, WAITING), *(part for stay in own for part in split_by(crowds, stay))]
        for name, own in sorted(stays.items(), key=lambda each: each[1][:1])
        if own
    }
    groups = _largest_groups(stays)
    return prospect._replace(spans=spans, times=None if prospect.endless else times, groups=groups)


def pairing_among(jobs: Sequence[Job], pin: NamedPairs, forbid: NamedPairs) -> Pairing:
    """Return the pins and bans, given by name, less those that name any other job."""
    names = {job.name for job in jobs}
    pins, bans = ([pair for pair in pairs if names.issuperset(pair)] for pairs in (pin, forbid))
    return Pairing.of(jobs, pins, bans)


def _largest_groups(stays: Mapping[str, Sequence[Span]]) -> dict[str, list[str]]:
    changes = defaultdict[str, list[tuple[float, bool, str]]](list)
    for name, own in stays.items():
        for stay in own:
            changes[stay.address] += [(stay.start_s, True, name), (stay.end_s, False, name)]
    largest = defaultdict[str, list[str]](list)
    for device, moments in sorted(changes.items()):
        group: dict[str, bool] = {}
        for _, joins, name in sorted(moments):
            if joins:
                group[name] = True
            else:
                group.pop(name, None)
            largest[device] = max(largest[device], list(group), key=len)
    return largest
