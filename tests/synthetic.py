"""Made-up tables in which a job's character is hidden from its solo row, and shows in its co-runs."""

import numpy as np
import pandas as pd

import tensorshare as ts

PROBES = ["f0 job0", "f1 job0", "f2 job0"]


def frames(families=7, jobs=4, seed=0, utilisation=False, device="made-up"):
    random = np.random.default_rng(seed)
    names = [f"f{family} job{job}" for family in range(families) for job in range(jobs)]
    sensitivity, pressure = (
        random.uniform(0.15, 1, families).repeat(jobs) * random.lognormal(0, 0.2, len(names))
        for _ in range(2)
    )
    solo = pd.DataFrame({"device": device, "job": names, "family": [name.split()[0] for name in names]})
    solo["steps_per_s"] = random.lognormal(2, 1, len(names))
    if utilisation:
        sensitivity = pressure = random.uniform(0.05, 1, len(names))
        solo["gpu_util_pct"] = 100 * pressure
    slowdown = (1 + 1.5 * np.outer(sensitivity, pressure)) * random.lognormal(0, 0.02, (len(names),) * 2)
    pairs = {
        "device": device,
        "job": np.repeat(names, len(names)),
        "partner": names * len(names),
        "fits": True,
    }
    return solo, pd.DataFrame(pairs | {"slowdown": np.maximum(1, slowdown).ravel()})


def table(**options):
    return ts.read_measurements(*frames(**options))


def by_pair(estimates):
    return estimates.to_frame().set_index(["job", "partner"])
