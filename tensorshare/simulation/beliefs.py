"""What the scheduler of a simulation knows at the start: nothing, a user's predictor, or the truth itself."""

import math
from collections.abc import Sequence
from random import Random

from tensorshare.core.errors import InputError
from tensorshare.core.queue import MOST_JOBS_PER_DEVICE
from tensorshare.core.records import Estimate, OomPair, Profile, Timing
from tensorshare.datasets.tables.measurements import Measurements
from tensorshare.prediction.estimates import Estimates
from tensorshare.prediction.groups import DEVIATIONS
from tensorshare.prediction.learning.model import Model
from tensorshare.prediction.predictor import SlowdownPredictor
from tensorshare.simulation.groups import group_slowdown
from tensorshare.simulation.world import World


class Beliefs:
    """What a user's `predictor` says of the truth table's jobs.

    Attributes:
        device: The kind of device that the predictor is for.
        model: The predictor, if it is a model, which can be fitted again as pairs are measured.
    """

    def __init__(self, predictor: object, truth: Measurements) -> None:
        self.model = predictor if isinstance(predictor, Model) else None
        if self.model:
            predictor = self.model.predict(job for job in truth.jobs if job in self.model.table.families)
        if not isinstance(predictor, Estimates):
            raise InputError(
                f"predictor must be a model, what predict returns, or None, not {type(predictor).__name__}."
            )
        self.device, self._unfit = predictor.device, predictor.unfit_pairs()
        self._estimates = {p: e for p, e in predictor.by_pair().items() if truth.families.keys() >= set(p)}
        if not self._estimates:
            raise InputError("The predictor knows none of the truth table's jobs by name.")

    def predictor(self, world: World, random: Random) -> SlowdownPredictor:
        """Return a new predictor that has these estimates, and a profile of each workload."""
        kind, estimates = world.device_kind, self._estimates.items()
        measured = [
            Timing(kind, *p, e.slowdown, None) for p, e in estimates if e.source == "measured" and e.slowdown
        ]
        predictor = SlowdownPredictor(_profiles(world, random), timings=measured, stand_ins=world.ranks)
        if not self.model:
            predictor.adopt({(kind, *pair): e for pair, e in estimates if e.source == "predicted"})
        for pair in self._unfit:
            predictor.add(OomPair(kind, *pair))
        return predictor


class Oracle(SlowdownPredictor):
    """A predictor that knows every slowdown in the truth table, and so needs no margin in pairs.

    Its jobs still meet the devices' noise.
    """

    def __init__(self, world: World, random: Random) -> None:
        super().__init__(_profiles(world, random))
        self._world = world
        self.oom_pairs = {(world.device_kind, *pair) for pair in world.unfit}
        self._truth = {pair: Estimate(s, s, "measured", "the truth") for pair, s in world.slowdowns.items()}

    def predict(self, device_kind: str, pairs: Sequence[tuple[str, str]]) -> list[Estimate]:
        """Return the truth for each pair."""
        true, unfit = self._world.true_workload, Estimate(None, None, "unknown", "does not fit")
        return [self._truth.get((true(a), true(b)), unfit) for a, b in pairs]

    def predict_group(self, device_kind: str, workload: str, partners: tuple[str, ...]) -> Estimate:
        """Return the truth for a group, with a bound that covers the noise."""
        pairs = self.predict(device_kind, [(workload, partner) for partner in partners])
        if len(pairs) == 1 or not all(pair.slowdown for pair in pairs):
            return min(pairs, key=lambda pair: pair.slowdown or 0.0)
        true = self._world.true_workload
        workload, partners = true(workload), tuple(sorted(map(true, partners)))
        in_pairs = 1 + sum((pair.slowdown or 1.0) - 1 for pair in pairs)
        slowdown = group_slowdown(self._world, workload, partners, in_pairs)
        # The noise of each meeting adds up in a group, where no job can wait the rest out.
        noise = self._world.imperfections.pair_noise * math.hypot(*(pair.slowdown or 1.0 for pair in pairs))
        upper = group_slowdown(self._world, workload, partners, in_pairs + DEVIATIONS * noise)
        return Estimate(slowdown, upper, "measured", "the truth")

    def timed_size(self, device_kind: str, workload: str) -> int:
        """Return the largest size, since no group needs a trial."""
        return MOST_JOBS_PER_DEVICE


def _profiles(world: World, random: Random) -> list[Profile]:
    """Return a profile of each workload, whose step time is off by the world's `profile_error`."""
    return [
        Profile(
            name,
            world.device_kind,
            steps=1,
            step_s=workload.step_s * random.lognormvariate(0, world.imperfections.profile_error),
            busy_share=workload.shown_share,
            host_share=world.imperfections.host_share or None,
            peak_memory_mib=workload.memory_mib,
            workers=1,
            startup_s=workload.startup_s,
        )
        for name, workload in world.workloads.items()
    ]
