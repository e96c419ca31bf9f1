"""The share of each input in an estimate, as exact Shapley values found by withholding every subset."""

import math
from collections.abc import Collection

import numpy as np

from tensorshare.core.table import cell
from tensorshare.datasets.tables.measurements import FIGURES, Floats, Measurements, Solo
from tensorshare.prediction.explanation import Driver
from tensorshare.prediction.learning.completion import Traits
from tensorshare.prediction.learning.fitted import Fitted, inputs_of
from tensorshare.prediction.learning.trials import probed

_CORUNS, _FAMILY = "co-runs", "family"
_ON_A_CORE = {"gpu_util_pct": "core_busy_pct"}  # A table keeps a CPU core's figure under the GPU's name.


def drivers(fitted: Fitted, table: Measurements, job: Solo, partner: Solo) -> list[Driver]:
    """Return the estimate for two jobs of which nothing is known, then the factors that give this pair's."""
    mine, theirs = _inputs(fitted, table, job, "job"), _inputs(fitted, table, partner, "partner")
    both = zip(*inputs_of(table, [job, partner]), (mine, theirs), strict=True)
    jobs, partners = (_variants(fitted, *side) for side in both)
    # The predictor that answers with all of the inputs is the one to explain, whichever are withheld.
    baseline = fitted.calibrations[bool(probed(jobs, partners)[-1, -1])].baseline
    outcomes = fitted.estimate(jobs, partners, baseline)
    effects = _shapley(np.log(outcomes).T.ravel())
    labels = [
        (f"{side}'s {_ON_A_CORE.get(name, name) if table.device.startswith('CPU') else name}", value)
        for side, of in (("job", mine), ("partner", theirs))
        for name, value in of.items()
    ]
    found = [Driver(*label, math.exp(effect)) for label, effect in zip(labels, effects, strict=True)]
    if baseline:
        found = [driver for driver in found if driver.factor != 1]
    return [Driver("two typical jobs", "", float(outcomes[0, 0])), *found]


def _inputs(fitted: Fitted, table: Measurements, job: Solo, side: str) -> dict[str, str]:
    """Return the inputs that the model has for a job, each with its value in words."""
    used = [name for name, use in zip(FIGURES, fitted.completion.used, strict=True) if use]
    inputs = {name: cell(float(job.figures[name])) for name in used if name in job.figures}
    inputs[_FAMILY] = job.family
    partners = {b if a == job.job else a for a, b in table.slowdowns if job.job in (a, b)}
    if partners:
        probes = [table.jobs[row] for row in fitted.completion.probes]
        pairs = {probe: (job.job, probe) if side == "job" else (probe, job.job) for probe in probes}
        seen = [
            f"{table.slowdowns[pair]:.2f}x ({probe})"
            for probe, pair in pairs.items()
            if pair in table.slowdowns
        ]
        detail = f"; {'slowed by' if side == 'job' else 'slows others by'} {', '.join(seen)}" if seen else ""
        inputs[_CORUNS] = f"{len(partners)} measured{detail}"
    return inputs


def _variants(fitted: Fitted, figures: Floats, row: int, family: int, inputs: Collection[str]) -> Traits:
    """Return the job's traits once for each subset of its inputs.

    Bit `n` of a row's number says whether that row has input `n`.
    """
    subsets = np.arange(2 ** len(inputs))
    has = {name: (subsets >> bit) % 2 == 1 for bit, name in enumerate(inputs)}
    never = np.zeros(len(subsets), bool)
    return fitted.completion.describe(
        np.where(np.column_stack([has.get(name, never) for name in FIGURES]), figures, np.nan),
        np.where(has.get(_CORUNS, never), row, -1),
        np.where(has[_FAMILY], family, -1),
    )


def _shapley(outcomes: Floats) -> list[float]:
    """Return each input's Shapley value, given the outcome of every subset, indexed by its bit mask."""
    count, subsets = len(outcomes).bit_length() - 1, np.arange(len(outcomes))
    sizes = np.bitwise_count(subsets)
    weights = np.array([1 / (count * math.comb(count - 1, size)) for size in range(count)])
    effects = []
    for bit in range(count):
        without = subsets[(subsets >> bit) % 2 == 0]
        effects.append(float(weights[sizes[without]] @ (outcomes[without | 1 << bit] - outcomes[without])))
    return effects
