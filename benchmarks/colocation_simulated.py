"""How many GPUs training beside services saves, simulated from Lucid's measurements on an RTX 3090."""

import sys

import numpy as np
import pandas as pd

import tensorshare as ts

SERVICES, TRAINERS = 40, 600  # the trainers would keep as many GPUs busy as there are services
SERVICE_PCT, OBJECTIVE = 35, 1.5  # near the live benchmark's service
DEVICE_MIB = 24 * 1024
PLENTY = 400  # devices, so that no job waits
SEEDS = (0, 1, 2)
POLICIES = ("dedicated", "gpucolo", "corrgpu", "kube-knots")


def trace_of(solo: pd.DataFrame, seed: int) -> pd.DataFrame:
    """Lucid measured no inference, so its lightest training jobs stand in for services."""
    trainers = ts.synthetic_trace(TRAINERS, load=SERVICES, seed=seed)
    light = solo.index[solo.gpu_util_pct <= SERVICE_PCT]
    services = pd.DataFrame({"job": np.random.default_rng(seed).choice(light, SERVICES)}).assign(
        arrival_s=0.0, duration_s=trainers.arrival_s.max(), max_slowdown=OBJECTIVE, service=True
    )
    return pd.concat([services, trainers], ignore_index=True)


def without_slots(jobs: pd.DataFrame, solo: pd.DataFrame) -> int:
    """First-fit of the jobs that run at the busiest moment, with any number of any kind on a device."""
    moments = ((jobs.launch_s <= at) & (at < jobs.end_s) for at in jobs.launch_s)
    running = solo.loc[jobs.job[max(moments, key=sum)]].reset_index()
    series = running[["gpu_util_pct"]].T
    return ts.pack(series, "mean", memory=running.memory_mib, device_memory_mib=DEVICE_MIB).summary()["gpus"]


def main() -> int:
    truth = ts.datasets.lucid(placeholders=False)
    solo, rows, unlimited = truth.solo_frame().set_index("job"), [], []
    for seed in SEEDS:
        options = {"devices": PLENTY, "seed": seed, "device_memory_mib": DEVICE_MIB, "progress": False}
        results = ts.compare(trace_of(solo, seed), truth, policy=POLICIES, **options).results
        for result in results:
            jobs = result.to_frame()
            # Each policy opens the first idle device, so those ever used are the most in use at once.
            figures = {"gpus": jobs.device.nunique(), "trainer": jobs.slowdown[SERVICES:].mean()}
            rows.append({"policy": result.setting.policy, **result.summary(), **figures})
        unlimited.append(without_slots(results[0].to_frame(), solo))
    means = pd.DataFrame(rows).groupby("policy", sort=False).mean()
    saved = 1 - means / means.loc["dedicated"]
    print(
        f"\nSimulated: {SERVICES} services and {TRAINERS} synthetic trainers, the mean of {len(SEEDS)} seeds."
    )
    print(truth.credit)
    print(f"{'':12}most GPUs   saved  GPU-hours saved  kWh saved  objectives missed  trainers' slowdown")
    for policy, row in means.iterrows():
        print(
            f"{policy:12}{row.gpus:9.1f}{saved.gpus[policy]:8.1%}{saved.gpu_hours[policy]:17.1%}"
            f"{saved.kwh[policy]:11.1%}{row.objectives_missed_rate:19.2%}{row.trainer:20.2f}"
        )
    ours, bound = saved.gpus["gpucolo"], 1 - np.mean(unlimited) / means.gpus["dedicated"]
    print(
        f'\n"gpucolo" saves {ours:.1%} of separate GPUs; the paper, 74.9% with 1.1% of objectives missed.',
        "Its figure means four jobs on a GPU. The engine holds two, so it cannot save over 50%.",
        f"Each pair also needs one of the {SERVICES} services, and room in utilisation and memory.",
        f"With any number on a GPU, first-fit would save {bound:.1%} here, where trainers average "
        f"{solo.gpu_util_pct.mean():.0f}% utilisation.",
        "The paper replayed other jobs, from Alibaba's PAI trace.",
        sep="\n",
    )
    return 0


if __name__ == "__main__":
    sys.exit(main())
