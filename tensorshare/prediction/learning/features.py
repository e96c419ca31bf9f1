"""The features that all learners share, from which they predict how far the completion is off."""

import numpy as np
from numpy.typing import NDArray

from tensorshare.datasets.tables.measurements import Floats
from tensorshare.prediction.learning.completion import PROBES, Completion, Traits, prior_slowdown, same_family

Features = NDArray[np.float32]


def pair_features(completion: Completion, jobs: Traits, partners: Traits) -> tuple[Floats, Features]:
    """Return the completion's slowdown of each job beside each partner, and each such pair's features."""
    slowdown = completion.slowdown(jobs, partners)
    mine, theirs = _job_features(completion, jobs), _job_features(completion, partners)
    of_pair = [
        np.log(slowdown / completion.typical),
        np.nan_to_num(np.log(prior_slowdown(jobs, partners) / slowdown)),
        same_family(jobs, partners),
        jobs.solo[:, :1] - partners.solo[:, 0],  # This tells which job's steps are shorter.
    ]
    features = np.empty((*slowdown.shape, len(of_pair) + 2 * mine.shape[1]), np.float32)
    features[..., : len(of_pair)] = np.stack(of_pair, -1)
    features[..., len(of_pair) : -mine.shape[1]] = mine[:, None]
    features[..., -mine.shape[1] :] = theirs
    return slowdown, features


def _job_features(completion: Completion, jobs: Traits) -> Floats:
    # Sensitivity and pressure are averaged, because the probes differ from one held-out family to the next.
    probed = np.minimum(jobs.partners, PROBES) / PROBES
    summary = [jobs.sensitivity.mean(1), jobs.pressure.mean(1), probed, completion.novelty(jobs)]
    return np.column_stack([jobs.solo[:, completion.used], *summary])
