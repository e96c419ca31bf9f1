"""Matrix completion, in which a Gaussian process over pairs infers unmeasured slowdowns from measured ones.

A job is described by its solo figures, its sensitivity (its speed beside three probes) and its pressure
(their speeds beside it). Pairs of like jobs slow alike. The process models speed, `1 / slowdown`, on
top of the contention prior, because a few huge slowdowns would otherwise outweigh all the rest.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace

import numpy as np
from scipy.sparse.linalg import LinearOperator, cg
from scipy.spatial.distance import cdist

from tensorshare.core.budget import SWITCHING
from tensorshare.datasets.tables.measurements import FIGURES, Floats, Ints, Mask

PROBES = 3
BUSY = FIGURES.index("gpu_util_pct")
_IS_PERCENT = np.array([name.endswith("_pct") for name in FIGURES])
# Differences below these are never blown up into features: 10 points of a share, or half a log unit.
_LEAST_SPREAD = np.where(_IS_PERCENT, 0.1, 0.5)
_LEAST_SPEED_SPREAD = 0.02

# These are variances, as multiples of the variance that like jobs share.
_NOISE = 0.4
# A job has quirks that show with any partner, as its family does, and quirks that show with particular ones.
_OWN, _OWN_BY_PARTNER = 0.1, 0.2
_FAMILY_BY_PARTNER = 0.08
_WITHIN_FAMILY = 0.3  # Jobs of one family compete for the same things.
_MUTUAL = 0.5  # What slows one job of a pair tends to slow the other.
_LINEAR = 0.15  # The linear term carries a trend past the jobs that have been seen.
_PRIOR_SLOPE = 100.0
_LENGTH_SCALE = 2.25  # Jobs count as alike over this distance.
_OTHER_ROLE = 0.6  # A job's pressure has this weight in judging its sensitivity, and the reverse.


@dataclass(frozen=True)
class Traits:
    """What the completion knows of some jobs. Each array has a row for each job.

    Attributes:
        solo: The job's standardised solo figures, with 0 where one is unknown.
        busy: Its busy share, or NaN if that is unknown.
        lacking: The share of the table's solo figures that it lacks.
        sensitivity: Its standardised speed beside each probe.
        pressure: Each probe's standardised speed beside it.
        row: Its row in the table, or -1 if it has none.
        family: Its family's number, or -1 if that is unknown.
        partners: The number of partners that it has been measured with.
        least: The floor of its estimates. This is 1, unless noise has put a measured slowdown under 1.
    """

    solo: Floats
    busy: Floats
    lacking: Floats
    sensitivity: Floats
    pressure: Floats
    row: Ints
    family: Ints
    partners: Ints
    least: Floats

    def __getitem__(self, rows: Ints | Mask) -> "Traits":
        return Traits(*(getattr(self, field.name)[rows] for field in fields(self)))

    def __len__(self) -> int:
        return len(self.row)


def same_family(jobs: Traits, others: Traits) -> Mask:
    """Tell, for each job and each of `others`, whether the two are known to be of one family."""
    same: Mask = (jobs.family[:, None] == others.family) & (others.family >= 0)
    return same


def prior_slowdown(jobs: Traits, partners: Traits) -> Floats:
    """Return the contention prior of each job beside each partner, with NaN where a busy share is unknown."""
    return 1 + SWITCHING * np.outer(jobs.busy, partners.busy)


def partner_counts(measured: Mask) -> Ints:
    """Count the partners that each job has been measured with, in either direction."""
    counts: Ints = (measured | measured.T).sum(1)
    return counts


def choose_probes(slowdown: Floats, family: Ints, allowed: Mask | None = None) -> Ints:
    """Return the rows of up to `PROBES` jobs to serve as probes, among those `allowed`.

    The probes are widely measured jobs beside which the least measured ones were run. Where there is a
    choice, they are a light, a medium and a heavy one, of different families if possible.
    """
    measured = ~np.isnan(slowdown)
    counts = partner_counts(measured)
    votes = counts * ((measured | measured.T) @ (1 / np.maximum(counts, PROBES) ** 2))
    votes = votes if allowed is None else votes * allowed
    ranked = np.argsort(-votes, kind="stable")[: np.count_nonzero(votes)]
    if len(ranked) <= PROBES:
        return ranked
    pool = ranked[votes[ranked] >= 0.9 * votes[ranked[PROBES - 1]]]
    pressure = np.nansum(np.log(slowdown[:, pool]), 0) / np.maximum(1, measured[:, pool].sum(0))
    pool = pool[np.argsort(pressure, kind="stable")]
    sure = votes[pool] * 0.9 > votes[ranked[PROBES]]  # No other job comes near these in votes.
    chosen: list[int] = np.flatnonzero(sure).tolist()
    for share in (5 / 6, 1 / 6, 1 / 2)[len(chosen) :]:
        taken, place = family[pool[chosen]], share * (len(pool) - 1)
        left = [at for at in range(len(pool)) if at not in chosen]
        chosen.append(min(left, key=lambda at: (family[pool[at]] in taken, abs(at - place))))
    return np.take(pool, sorted(chosen))


class Completion:
    """A model of the slowdown of any job beside any other, fitted to a partly measured matrix.

    `figures`, `family` and both axes of `slowdown` are indexed by the table's rows. An unmeasured slowdown is
    NaN.

    Attributes:
        typical: The median of the measured slowdowns.
        probes: The rows of the jobs that serve as probes.
        used: For each of `FIGURES`, whether any job with a measured pair has it.
        traits: The traits of the table's own jobs.
    """

    def __init__(self, figures: Floats, family: Ints, slowdown: Floats) -> None:
        self._slowdown, measured = slowdown, ~np.isnan(slowdown)
        self._partners = partner_counts(measured)
        self._least = np.fmin.reduce(slowdown, axis=1, initial=1.0)
        self._most = np.fmax.reduce(slowdown, axis=None, initial=1 + SWITCHING)
        self.typical = float(np.nanmedian(slowdown))
        self.probes = choose_probes(slowdown, family)

        seen = np.flatnonzero(self._partners)
        self._figures = figures[seen]
        self.used: Mask = np.count_nonzero(~np.isnan(self._figures), axis=0) > 0

        # Two processes are fitted. The first uses no sensitivity or pressure, and infers the unmeasured ones.
        speed = 1 / slowdown[np.ix_(seen, seen)]
        plain = self._plain(figures, np.arange(len(family)), family)
        self._probe_traits = plain[self.probes]
        self._first = _Process(plain[seen], speed, own=1.0, rounds=1)
        sensitivity, pressure = self._beside_probes(plain[seen])
        self._usual = (sensitivity.mean(0), pressure.mean(0))
        spread = np.hstack([sensitivity - self._usual[0], pressure - self._usual[1]]).std()
        self._speed_spread = max(float(spread), _LEAST_SPEED_SPREAD)
        self.traits = self.describe(figures, plain.row, family)
        self._second = _Process(self.traits[seen], speed, own=_OWN, rounds=2)

    def describe(self, figures: Floats, row: Ints, family: Ints) -> Traits:
        """Return the traits of any jobs. For those with a `row` in the table, their co-runs count too."""
        plain = self._plain(figures, row, family)
        beside = self._beside_probes(plain)
        sensitivity, pressure = (
            (b - u) / self._speed_spread for b, u in zip(beside, self._usual, strict=True)
        )
        missing = ((0, 0), (0, PROBES - len(self.probes)))
        return replace(plain, sensitivity=np.pad(sensitivity, missing), pressure=np.pad(pressure, missing))

    def slowdown(self, jobs: Traits, partners: Traits) -> Floats:
        """Estimate the slowdown of each job (a row) beside each partner (a column)."""
        speed = np.maximum(self._second.speed(jobs, partners), 1 / self._most)
        slowdown: Floats = np.maximum(1 / speed, jobs.least[:, None])
        return slowdown

    def novelty(self, jobs: Traits) -> Floats:
        """Rate from 0 to 1 how unfamiliar each job is.

        A job rates 0 if it is just like one that has been measured beside more than the probes.
        """
        known = self.traits[self._partners > min(PROBES, self._partners.max() - 1)]
        likeness = alike(_coordinates(jobs, 1, 1), _coordinates(known, 1, 1)).max(1)
        novelty: Floats = 1 - likeness * (1 - jobs.lacking)
        return novelty

    def _plain(self, figures: Floats, row: Ints, family: Ints) -> Traits:
        """Return traits in which sensitivity and pressure are left at 0."""
        solo, listed = standardised(figures, self._figures), row >= 0
        blank = np.zeros((len(row), PROBES))
        return Traits(
            np.nan_to_num(solo),
            figures[:, BUSY] / 100 if self.used[BUSY] else np.full(len(row), np.nan),
            np.isnan(solo[:, self.used]).sum(1) / max(1, self.used.sum()),
            blank,
            blank,
            row,
            family,
            np.where(listed, self._partners[row], 0),
            np.where(listed, self._least[row], 1.0),
        )

    def _beside_probes(self, jobs: Traits) -> tuple[Floats, Floats]:
        """Return each job's speed beside the probes and theirs beside it, inferred where not measured."""
        inferred = (
            self._first.speed(jobs, self._probe_traits),
            self._first.speed(self._probe_traits, jobs).T,
        )
        sensitivity, pressure = (
            np.where(np.isnan(measured) | (jobs.row < 0)[:, None], guess, 1 / measured)
            for matrix, guess in zip((self._slowdown, self._slowdown.T), inferred, strict=True)
            for measured in [matrix[np.ix_(jobs.row, self.probes)]]
        )
        return sensitivity, pressure


class _Process:
    """A Gaussian process that predicts a job's speed beside a partner, as an offset from the prior.

    The covariance of two pairs is a sum of products of job likenesses, so it is never built in full.
    """

    def __init__(self, known: Traits, speed: Floats, own: float, rounds: int) -> None:
        self._known, self._own = known, own
        measured = ~np.isnan(speed)
        prior = 1 / prior_slowdown(known, known)
        self._usual_prior = float(np.ma.masked_invalid(prior[measured]).mean(keepdims=True).filled(0.0)[0])
        self._prior, self._same = self._prior_speed(known, known), same_family(known, known)
        self._mean = float((speed - self._prior)[measured].mean())
        target, covariance = (speed - self._prior - self._mean)[measured], self._covariance(known, known)
        self._weights = np.zeros_like(speed)
        noise = np.full(len(target), _NOISE)

        def apply(weights: Floats) -> Floats:
            self._weights[measured] = weights
            product: Floats = covariance(self._weights)[measured] + noise * weights
            return product

        operator, weights = LinearOperator((len(target),) * 2, apply, dtype=float), np.zeros(len(target))
        for _ in range(rounds):
            weights = cg(operator, target, weights, rtol=1e-4, maxiter=1000)[0]
            # A measurement that the rest contradict counts for less in the next round.
            misfit = np.abs(noise * weights)
            noise[:] = _NOISE * np.maximum(misfit / max(misfit.mean(), 1e-9), 0.5)
        self._weights[measured] = weights

    def speed(self, jobs: Traits, partners: Traits) -> Floats:
        """Predict the speed, `1 / slowdown`, of each job beside each partner."""
        learned = self._covariance(jobs, partners)(self._weights)
        speed: Floats = self._mean + self._prior_speed(jobs, partners) + learned
        return speed

    def _prior_speed(self, jobs: Traits, partners: Traits) -> Floats:
        speed = 1 / prior_slowdown(jobs, partners) - self._usual_prior
        return np.where(np.isnan(speed), 0.0, speed)

    def _covariance(self, jobs: Traits, partners: Traits) -> Callable[[Floats], Floats]:
        """Return a function that multiplies weights on the known pairs by their covariance with these."""
        job_alike, job_main, job_by = self._likeness(jobs, 1, _OTHER_ROLE)
        partner_alike, partner_main, partner_by = self._likeness(partners, _OTHER_ROLE, 1)
        job_either, partner_either = self._likeness(jobs, 1, 1)[2], self._likeness(partners, 1, 1)[2]
        same, prior = _WITHIN_FAMILY * same_family(jobs, partners), self._prior_speed(jobs, partners)

        def multiply(weights: Floats) -> Floats:
            within = weights * self._same
            product: Floats = (
                (job_main @ weights.sum(1))[:, None]
                + partner_main @ weights.sum(0)
                + job_by @ weights @ partner_by.T
                + _MUTUAL * job_either @ (weights + weights.T) @ partner_either.T
                + same * (job_alike @ within @ partner_alike.T + within.sum())
                + _PRIOR_SLOPE * np.vdot(self._prior, weights) * prior
            )
            return product

        return multiply

    def _likeness(self, jobs: Traits, sensitivity: float, pressure: float) -> tuple[Floats, Floats, Floats]:
        """Return three matrices of how like each job is to each known job.

        The first goes by traits alone. The second adds the quirks that show with any partner, and the third
        those that show with particular partners. `sensitivity` and `pressure` weight those traits.
        """
        here, there = (
            _coordinates(jobs, sensitivity, pressure),
            _coordinates(self._known, sensitivity, pressure),
        )
        like, trend = alike(here, there), _LINEAR * here @ there.T / (2 * PROBES)
        itself, family = jobs.row[:, None] == self._known.row, same_family(jobs, self._known)
        main = like + self._own * itself + self._own * family
        return like, main, like + trend + _OWN_BY_PARTNER * itself + _FAMILY_BY_PARTNER * family


def standardised(figures: Floats, among: Floats) -> Floats:
    """Centre and scale solo figures by those of the jobs in `among`. Unknown figures stay NaN.

    The figures that `among` has, however many, then vary as much together as one trait.
    """
    mine, theirs = (
        np.where(_IS_PERCENT, f / 100, np.log(np.where(_IS_PERCENT, 1.0, f))) for f in (figures, among)
    )
    known = np.ma.masked_invalid(theirs)
    spread = np.maximum(known.std(0).filled(0.0), _LEAST_SPREAD) * np.sqrt(
        max(1, int(np.count_nonzero(known.count(0))))
    )
    scaled: Floats = (mine - known.mean(0).filled(np.nan)) / spread
    return scaled


def _coordinates(jobs: Traits, sensitivity: float, pressure: float) -> Floats:
    return np.hstack([jobs.solo, sensitivity * jobs.sensitivity, pressure * jobs.pressure])


def alike(here: Floats, there: Floats) -> Floats:
    """Return the Gaussian likeness, from 0 to 1, of each row of `here` to each row of `there`."""
    return np.exp(-cdist(here, there, "sqeuclidean") / (2 * _LENGTH_SCALE**2))
