"""Packing by utilisation over time, replayed from Alibaba's serving trace. It needs no GPU.

Each packing is fitted on the even half hours of the 94 nearly complete series, and judged on the odd ones.

Our method's form and constants were fixed by cross-validation inside the even half hours. The night is the
last 12 hours. Against "corrgpu", ours has the best of thirteen bounds and three margins, picked by their
judged overload. A control shuffles each job's readings in time before fitting, to show what correlation adds.
"""

import sys
import warnings

import numpy as np
import pandas as pd
from targets import check

import tensorshare as ts

METHODS = ("peak", "first", "mean", "kube-knots", "corrgpu", "tensorshare")
ALPHAS = (0, 0.1, 0.2, 0.3, 0.5, 2)  # every correlation is under 2
BOUNDS = (0, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.125, 0.15, 0.175, 0.2, 0.3, 0.35)
MARGINS = (1.25, 1.5, 2)  # below the overload that a bound of 0 gives: pack as if jobs were this much busier
DEVICE_MIB = 80 * 1024
NIGHT_S = 12 * 3600  # the end of the trace
SHUFFLES = 3


def halves(frame: pd.DataFrame, offset_s: float = 0) -> tuple[pd.DataFrame, pd.DataFrame]:
    even = (frame.index + offset_s) // 1800 % 2 == 0
    return frame[even], frame[~even]


def shuffled(frame: pd.DataFrame, seed: int) -> pd.DataFrame:
    """Each job keeps its readings, in an order of its own."""
    return pd.DataFrame(np.random.default_rng(seed).permuted(frame, axis=0), frame.index, frame.columns)


def scored(fit: pd.DataFrame, judge: pd.DataFrame, method: str = "tensorshare", **options) -> dict:
    later = options.pop("later_memory", None)
    packing = ts.pack(fit, method, **options)
    return packing.judge(judge, later).summary() | {"fitted": packing.summary()["overload"]}


def show(heading: str, results: dict[str, dict]) -> None:
    print(f"\n{heading}\n{'':30}GPUs   cost $  overload: fitted  judged   worst  kWh a day  out of memory")
    for label, r in results.items():
        memory = "" if np.isnan(r["out_of_memory"]) else f"{r['out_of_memory']:15.2%}"
        print(
            f"{label:30}{r['gpus']:4g}{r['cost']:9,.0f}{r['fitted']:18.2%}{r['overload']:8.2%}"
            f"{r['worst_overload']:8.1%}{r['kwh_per_day']:11.0f}{memory}"
        )


def against_corrgpu(even: pd.DataFrame, odd: pd.DataFrame) -> tuple[list[float], list[dict]]:
    """For each alpha, the GPUs that ours needs beyond CorrGPU's at no more overload. And all our results."""
    theirs = {f"corrgpu, alpha {a:g}": scored(even, odd, "corrgpu", max_correlation=a) for a in ALPHAS}
    ours = {f"tensorshare, bound {b:.1%}": scored(even, odd, max_overload=b) for b in BOUNDS}
    for margin in MARGINS:
        busier = (even * margin).clip(upper=100)
        ours[f"tensorshare, 0%, series x{margin:g}"] = scored(busier, odd, max_overload=0)
    show("Each method's own dial", theirs | ours)
    beyond = []
    for label, result in theirs.items():
        fewest = min((r["gpus"] for r in ours.values() if r["overload"] <= result["overload"]), default=None)
        print(f"{label}: {result['gpus']} GPUs. Ours at no more overload: {fewest or 'no bound gives that'}")
        beyond.append((fewest or np.inf) - result["gpus"])
    return beyond, list(ours.values())


def control(even: pd.DataFrame, odd: pd.DataFrame, curve: list[dict]) -> None:
    """Shuffling keeps how busy each job is, and loses when."""
    pairs = even.corr().to_numpy()[np.triu_indices(even.shape[1], 1)]
    print(f"\nMedian correlation: {np.nanmedian(pairs):.2f}. Pairs below 0: {np.mean(pairs < 0):.1%}.")
    results = {}
    for method in ("corrgpu", "tensorshare"):
        runs = [scored(shuffled(even, seed), odd, method) for seed in range(SHUFFLES)]
        results |= {f"{method}, shuffle {seed}": run for seed, run in enumerate(runs)}
    show("Control: fitted on shuffled series, judged on the real ones", results)
    points = sorted((r["gpus"], r["overload"]) for r in curve)
    for run in runs:
        real = np.interp(run["gpus"], *zip(*points, strict=True))
        verdict = "helps" if real < 0.8 * run["overload"] else "adds little or nothing"
        print(
            f"On {run['gpus']} GPUs ours overloads {run['overload']:.2%} from shuffled series, and about "
            f"{real:.2%} from real ones: knowing when jobs are busy {verdict}."
        )


def main() -> int:
    warnings.filterwarnings("ignore", "The series cover")
    series, memory = ts.datasets.alibaba(), ts.datasets.alibaba(memory=True)
    print(f"Replayed from {series.attrs['origin']}: {series.shape[1]} pods. Energy is from a model.")
    (even, odd), (even_mib, odd_mib) = halves(series), halves(memory)
    plain = {method: scored(even, odd, method) for method in METHODS}
    show("Without a memory limit", plain)
    limit = {"memory": even_mib, "later_memory": odd_mib, "device_memory_mib": DEVICE_MIB}
    show("With 80 GB a device", {method: scored(even, odd, method, **limit) for method in METHODS})
    beyond, curve = against_corrgpu(even, odd)
    control(even, odd, curve)

    splits = {"odd, then even": (odd, even), "shifted 15 min": halves(series, 900)}
    splits["shifted, reversed"] = splits["shifted 15 min"][::-1]
    others = {f"{m}, {name}": scored(*both, m) for name, both in splits.items() for m in METHODS[::5]}
    show("Other splits into half hours", others)
    night = series.index > series.index[-1] - NIGHT_S
    print(f"\nMean utilisation is {series[night].mean().mean():.1f}% by night, and", end=" ")
    print(f"{series[~night].mean().mean():.1f}% by day.")
    show("Fitted on the night, judged by day", {m: scored(series[night], series[~night], m) for m in METHODS})

    ours = plain["tensorshare"]
    saved = 1 - ours["gpus"] / plain["peak"]["gpus"]
    met = [
        check('GPUs saved against "peak"', 100 * saved, "%", at_least=55),
        check("time overloaded, on the odd half hours", 100 * ours["overload"], "%", at_most=1),
        check('GPUs beyond "corrgpu" as published, at equal overload', beyond[0], "", at_most=0),
    ]
    lost = [f"{alpha:g}" for alpha, more in zip(ALPHAS, beyond, strict=True) if more > 0]
    print(f'Other alphas at which "corrgpu" needs fewer GPUs than ours: {", ".join(lost) or "none"}.')
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
