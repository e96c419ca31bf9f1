"""A simulated job's true slowdown beside its partners.

No table gives that of a group of three or more. It is derived from the pairs, and then made as wrong as such
a derivation has been found to be.
"""

import functools
import math
from collections.abc import Sequence
from random import Random

from tensorshare.prediction.queueing import MEDIAN_RATIO, PARTNER_SPREAD, crowding, error_weight
from tensorshare.simulation.process import Process
from tensorshare.simulation.world import World

NOTE = (
    "Groups of three or more are not measured. Their slowdowns are derived from the pairs, with an error "
    "like that found on real triples."
)


def slowdown_among(process: Process, active: Sequence[Process]) -> float:
    """Return a job's slowdown while the `active` jobs run. That of its slowest rank counts."""
    if len(active) < 2:
        return 1.0
    partners = [other for other in active if other in process.beside]
    if len(partners) == 1:
        return _in_pair(process, partners[0])
    return max(_on_device(process, [p for p in partners if at in p.slots]) for at in process.slots)


def _in_pair(process: Process, partner: Process) -> float:
    if process.service and process.first_step_at is not None:
        return 1.0  # A service's requests take longer, but no fewer of them come.
    if process.first_step_at is not None and partner.first_step_at is not None:
        return 1 + (process.beside[partner] - 1) * process.load * partner.load
    stepper = partner if process.first_step_at is None else process
    return 1 + (stepper.beside_start_up - 1) * stepper.load


def _on_device(process: Process, partners: Sequence[Process]) -> float:
    """Return a job's slowdown on one device. Each partner that takes no steps adds its own delay."""
    began = process.first_step_at is not None and not (process.service or process.gap_left_s)
    stepping = [p for p in partners if began and p.first_step_at is not None and not p.gap_left_s]
    delays = sum(_in_pair(process, partner) - 1 for partner in partners if partner not in stepping)
    return delays + slowdown_beside(process, stepping)


def slowdown_beside(process: Process, partners: Sequence[Process]) -> float:
    """Return a job's slowdown while all of these partners take steps on its device."""
    in_pairs = 1 + sum(process.beside[partner] - 1 for partner in partners)
    if len(partners) < 2:
        return in_pairs
    workloads = tuple(sorted(partner.task.workload for partner in partners))
    return group_slowdown(process.world, process.task.workload, workloads, in_pairs)


def group_slowdown(world: World, workload: str, partners: tuple[str, ...], in_pairs: float) -> float:
    """Return a job's slowdown beside `partners`, whose delays in pairs add up to the slowdown `in_pairs`.

    With no noise in pairs there is no error in groups either. Otherwise each partner adds an error of its
    own, which is the same whenever they meet.
    """
    if world.in_group:
        return world.in_group(workload, partners)
    shares = tuple(world.workloads[name].busy_share for name in (workload, *partners))
    factor, error = _crowding_and_error(workload, partners, shares)
    return max(1.0, (1 + factor * (in_pairs - 1)) * (error if world.imperfections.pair_noise else 1.0))


@functools.lru_cache(maxsize=4096)
def _crowding_and_error(
    workload: str, partners: tuple[str, ...], shares: tuple[float | None, ...]
) -> tuple[float, float]:
    known = tuple(1.0 if share is None else share for share in shares)
    log_error = (len(partners) - 1) * math.log(MEDIAN_RATIO)
    for at, partner in enumerate(partners):
        log_error += Random(repr((workload, partner, partners[:at].count(partner)))).gauss(0, PARTNER_SPREAD)
    return crowding(known[1:]), math.exp(error_weight(known) * log_error)
