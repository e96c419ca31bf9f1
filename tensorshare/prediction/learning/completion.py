"""Completes the matrix of slowdowns from the cells that are measured: a Gaussian process over pairs.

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
_SHARES = np.array([name.endswith("_pct") for name in FIGURES])
# Differences below these are never blown up into features: 10 points of a share, or half a log unit.
_LEAST_SPREAD = np.where(_SHARES, 0.1, 0.5)
_LEAST_SPEED_SPREAD = 0.02

# Variances, as multiples of what like jobs share.
_NOISE = 0.4
_OWN, _OWN_BY_PARTNER = 0.1, 0.2  # quirks: with any partner (a family's too), and with particular ones
_FAMILY_BY_PARTNER = 0.08
_WITHIN_FAMILY = 0.3  # jobs of one family compete for the same things
_MUTUAL = 0.5  # what slows one job of a pair tends to slow the other
_LINEAR = 0.15  # carries a trend past the jobs that have been seen
_PRIOR_SLOPE = 100.0
_REACH = 2.25  # the distance over which jobs count as alike
_OTHER_ROLE = 0.6  # the weight of a job's pressure in judging its sensitivity, and the reverse


@dataclass(frozen=True)
class Traits:
    """What is known of some jobs, a row each."""

    solo: Floats  # standardised, and 0 where unknown
    busy: Floats  # share of the time, NaN where unknown
    lacking: Floats  # the share of the table's solo figures that this job lacks
    sensitivity: Floats
    pressure: Floats
    row: Ints  # in the table, or -1
    family: Ints  # or -1
    partners: Ints  # how many it has been measured with
    least: Floats  # 1, or its lowest measured slowdown if noise has put that under 1

    def __getitem__(self, rows: Ints | Mask) -> "Traits":
        return Traits(*(getattr(self, field.name)[rows] for field in fields(self)))

    def __len__(self) -> int:
        return len(self.row)


def same_family(jobs: Traits, others: Traits) -> Mask:
    same: Mask = (jobs.family[:, None] == others.family) & (others.family >= 0)
    return same


def prior_slowdown(jobs: Traits, partners: Traits) -> Floats:
    """The contention prior. NaN where a busy share is unknown."""
    return 1 + SWITCHING * np.outer(jobs.busy, partners.busy)


def partner_counts(measured: Mask) -> Ints:
    counts: Ints = (measured | measured.T).sum(1)
    return counts


def choose_probes(slowdown: Floats, family: Ints, allowed: Mask | None = None) -> Ints:
    """Widely measured jobs that the least measured were run beside. Given a choice: light, medium, heavy."""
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
    sure = votes[pool] * 0.9 > votes[ranked[PROBES]]  # no other job comes near these
    chosen: list[int] = np.flatnonzero(sure).tolist()
    for share in (5 / 6, 1 / 6, 1 / 2)[len(chosen) :]:
        taken, place = family[pool[chosen]], share * (len(pool) - 1)
        left = [at for at in range(len(pool)) if at not in chosen]
        chosen.append(min(left, key=lambda at: (family[pool[at]] in taken, abs(at - place))))
    return np.take(pool, sorted(chosen))


class Completion:
    """`figures`, `family` and both axes of `slowdown` go by the table's rows."""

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

        # Twice: first with no sensitivity or pressure, to fill in those that were not measured.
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
        """The traits of any jobs. Those with a `row` in the table bring their measurements."""
        plain = self._plain(figures, row, family)
        beside = self._beside_probes(plain)
        sensitivity, pressure = (
            (b - u) / self._speed_spread for b, u in zip(beside, self._usual, strict=True)
        )
        missing = ((0, 0), (0, PROBES - len(self.probes)))
        return replace(plain, sensitivity=np.pad(sensitivity, missing), pressure=np.pad(pressure, missing))

    def slowdown(self, jobs: Traits, partners: Traits) -> Floats:
        """Of each job beside each partner."""
        speed = np.maximum(self._second.speed(jobs, partners), 1 / self._most)
        slowdown: Floats = np.maximum(1 / speed, jobs.least[:, None])
        return slowdown

    def novelty(self, jobs: Traits) -> Floats:
        """From 0, for a job just like one that has been measured beside more than the probes, to 1."""
        known = self.traits[self._partners > min(PROBES, self._partners.max() - 1)]
        likeness = alike(_place(jobs, 1, 1), _place(known, 1, 1)).max(1)
        novelty: Floats = 1 - likeness * (1 - jobs.lacking)
        return novelty

    def _plain(self, figures: Floats, row: Ints, family: Ints) -> Traits:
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
    """The covariance of two pairs is a sum of products of job likenesses, so it is never built in full."""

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
        learned = self._covariance(jobs, partners)(self._weights)
        speed: Floats = self._mean + self._prior_speed(jobs, partners) + learned
        return speed

    def _prior_speed(self, jobs: Traits, partners: Traits) -> Floats:
        speed = 1 / prior_slowdown(jobs, partners) - self._usual_prior
        return np.where(np.isnan(speed), 0.0, speed)

    def _covariance(self, jobs: Traits, partners: Traits) -> Callable[[Floats], Floats]:
        """Multiplies weights on the known pairs by their covariance with these pairs."""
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
        """To each known job: by traits alone, with any partner, and with particular partners."""
        here, there = _place(jobs, sensitivity, pressure), _place(self._known, sensitivity, pressure)
        like, trend = alike(here, there), _LINEAR * here @ there.T / (2 * PROBES)
        itself, family = jobs.row[:, None] == self._known.row, same_family(jobs, self._known)
        main = like + self._own * itself + self._own * family
        return like, main, like + trend + _OWN_BY_PARTNER * itself + _FAMILY_BY_PARTNER * family


def standardised(figures: Floats, among: Floats) -> Floats:
    """Scaled so that the figures that `among` has, however many, vary as much together as one trait."""
    mine, theirs = (np.where(_SHARES, f / 100, np.log(np.where(_SHARES, 1.0, f))) for f in (figures, among))
    known = np.ma.masked_invalid(theirs)
    spread = np.maximum(known.std(0).filled(0.0), _LEAST_SPREAD) * np.sqrt(
        max(1, int(np.count_nonzero(known.count(0))))
    )
    scaled: Floats = (mine - known.mean(0).filled(np.nan)) / spread
    return scaled


def _place(jobs: Traits, sensitivity: float, pressure: float) -> Floats:
    return np.hstack([jobs.solo, sensitivity * jobs.sensitivity, pressure * jobs.pressure])


def alike(here: Floats, there: Floats) -> Floats:
    return np.exp(-cdist(here, there, "sqeuclidean") / (2 * _REACH**2))
