"""How many GPUs training beside services saves, simulated from Lucid's measurements on an RTX 3090.

Lucid measured no inference, so its jobs of up to 35% utilisation stand in for services. Each figure is the
mean of three seeds. The GPUColo paper saves 74.9% on another trace. Here it can save at most 58.8%, since it
gives each service a GPU of its own. The script takes about twelve minutes.
"""

import sys

import numpy as np
import pandas as pd

import tensorshare as ts

SERVICES, TRAINERS = 40, 600  # the trainers would keep as many GPUs busy as there are services
SERVICE_PCT, OBJECTIVE = 35, 1.5  # near the live benchmark's service
DEVICE_MIB = 24 * 1024
PLENTY = 400  # devices, so that no job waits
SEEDS = (0, 1, 2)
PACKERS = ("gpucolo", "corrgpu", "kube-knots")
SIZES = {"": 2, ", groups": 16}  # The rules themselves stop a group well before 16.


def trace_of(solo: pd.DataFrame, seed: int) -> pd.DataFrame:
    """Lucid measured no inference, so its lightest training jobs stand in for services."""
    trainers = ts.synthetic_trace(TRAINERS, load=SERVICES, seed=seed)
    light = solo.index[solo.gpu_util_pct <= SERVICE_PCT]
    services = pd.DataFrame({"job": np.random.default_rng(seed).choice(light, SERVICES)}).assign(
        arrival_s=0.0, duration_s=trainers.arrival_s.max(), max_slowdown=OBJECTIVE, service=True
    )
    return pd.concat([services, trainers], ignore_index=True)


def main() -> int:
    truth = ts.datasets.lucid(placeholders=False)
    solo, rows = truth.solo_frame().set_index("job"), []
    cases = [("dedicated", "", 2), *((policy, *size) for policy in PACKERS for size in SIZES.items())]
    for seed in SEEDS:
        options = {"devices": PLENTY, "seed": seed, "device_memory_mib": DEVICE_MIB, "progress": False}
        for policy, label, size in cases:
            result = ts.simulate(
                trace_of(solo, seed), truth, policy=policy, max_jobs_per_device=size, **options
            )
            jobs = result.to_frame()
            # Each policy opens the first idle device, so those ever used are the most in use at once.
            figures = {"gpus": jobs.device.nunique(), "trainer": jobs.slowdown[SERVICES:].mean()}
            rows.append({"policy": policy + label, **result.summary(), **figures})
    means = pd.DataFrame(rows).groupby("policy", sort=False).mean()
    saved = 1 - means / means.loc["dedicated"]
    print(
        f"\nSimulated: {SERVICES} services and {TRAINERS} synthetic trainers, the mean of {len(SEEDS)} seeds."
    )
    print(truth.credit)
    print(
        f"{'':20}most GPUs   saved  GPU-hours saved  kWh saved  objectives missed  trainers' slowdown  group"
    )
    for policy, row in means.iterrows():
        print(
            f"{policy:20}{row.gpus:9.1f}{saved.gpus[policy]:8.1%}{saved.gpu_hours[policy]:17.1%}"
            f"{saved.kwh[policy]:11.1%}{row.objectives_missed_rate:19.2%}{row.trainer:20.2f}{row.largest_group:7.1f}"
        )
    ours, most = saved.gpus["gpucolo, groups"], 1 - SERVICES / means.gpus["dedicated"]
    print(
        f'\n"gpucolo" saves {ours:.1%} of separate GPUs; the paper, 74.9% with 1.1% of objectives missed.',
        f"Each service has a GPU of its own, so at most {most:.1%} could be saved here.",
        f"A group must add up to under 100% busy, and trainers average {solo.gpu_util_pct.mean():.0f}%.",
        "The paper replayed other jobs, from Alibaba's PAI trace.",
        sep="\n",
    )
    return 0


if __name__ == "__main__":
    sys.exit(main())
