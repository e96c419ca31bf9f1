"""Every policy on production traces, simulated on imperfect devices that replay Gavel's V100 measurements.

Takes about an hour on two cores, and exits non-zero if a target is missed. It downloads the public
data, unless TENSORSHARE_DATA names a local copy.

The predictor starts from all slowdowns among ResNet-18, LM and Transformer, and every job's beside three
probes. It learns from a crash which other pairs do not fit, since the table has no memory figures. The
table's median pair has a throughput of 1.37, against 1.13 on the P100 and 1.06 on the K80, which suggests
that it was measured under MPS. The oracle keeps no margin for a pair's noise, so it can break limits. A job's
completion time (JCT) runs from its arrival to its end.

These rules of the default policy answer faults that were seen on the Philly traces: a check must time real
steps, checks correct a profile, a job may stake only so much on trials, and a job near the end of its
allowance keeps its baseline.
"""

import argparse
import functools
import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import product

import numpy as np
import pandas as pd
import rustworkx
from targets import check

import tensorshare as ts
from tensorshare.datasets.tables.measurements import Measurements
from tensorshare.prediction.learning.model import Model

TRACES = {"b436b2": 32, "ed69ec": 12, "0e4a51": 8}
LIMITS = (1.2, 1.5)
POLICIES = ("dedicated", "shortest-first", "blind", "reactive", "paper", "lucid", "oracle", "tensorshare")
NOTHING, HIDDEN = ", nothing measured", ", lengths hidden"
ROWS = (
    *POLICIES,
    "tensorshare" + NOTHING,
    *(p + HIDDEN for p in ("oracle", "tensorshare", "tensorshare" + NOTHING)),
)
MEASURED_FAMILIES = ("ResNet-18", "LM", "Transformer")
PROBES = ("LM (batch size 10)", "ResNet-18 (batch size 128)", "Transformer (batch size 128)")
# With neither, the target is 85% of these savings in percent, which commit b56bbcc had with lengths hidden.
HIDDEN_SAVED = dict(zip(product(TRACES, LIMITS), (14.9, 25.6, 16.5, 23.5, 19.2, 28.0), strict=True))
ITP_DEVICES = 160  # a little under the jobs' mean demand


@functools.cache
def inputs() -> tuple[Measurements, Model]:
    """The truth, and a model of a lab that has measured three families, and all jobs beside three probes."""
    truth = ts.datasets.gavel("v100")
    seen = truth.hold_out(set(truth.families.values()) - set(MEASURED_FAMILIES), PROBES)
    return truth, ts.fit(seen, "xgboost")


def single_gpu(trace: pd.DataFrame) -> pd.DataFrame:
    return trace[trace.workers == 1]


def play(setting: tuple[str, float, str, int]) -> dict[str, object]:
    trace, limit, row, seed = setting
    truth, model = inputs()
    result = ts.simulate(
        single_gpu(ts.datasets.philly(trace)),
        truth=truth,
        predictor=None if NOTHING in row else model,
        devices=TRACES[trace],
        policy=row.partition(",")[0],
        max_slowdown=limit,
        seed=seed,
        hide_lengths=HIDDEN in row,
        progress=False,
    )
    return {"trace": trace, "limit": limit, "row": row, **result.summary()}


def policies(seeds: int) -> list[bool]:
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        results = pd.DataFrame(pool.map(play, product(TRACES, LIMITS, ROWS, range(seeds))))
    checks = []
    for (trace, limit), group in results.groupby(["trace", "limit"], sort=False):
        mean = group.groupby("row", sort=False).mean(numeric_only=True)
        dedicated, blind = mean.loc["dedicated"], mean.loc["blind"]
        saved, increase = 100 * (1 - mean.gpu_hours / dedicated.gpu_hours), mean.mean_slowdown - 1
        shown = {
            "violations %": 100 * mean.violation_rate,
            "GPU-h saved %": saved,
            "mean JCT": mean.mean_jct_s / dedicated.mean_jct_s,
            "p99 JCT": mean.p99_jct_s / dedicated.p99_jct_s,
            "increase %": 100 * increase,
            "of blind's": increase / increase["blind"],
            "spread %": 100 * mean.slowdown_std,
            "of blind's ": mean.slowdown_std / blind.slowdown_std,
        }
        print(f"\n{trace}: {dedicated.jobs:.0f} jobs on {TRACES[trace]} GPUs, limit {limit}, {seeds} seeds")
        print(pd.DataFrame(shown).rename_axis(None).round(2).to_string())
        ours, rates = mean.loc["tensorshare"], shown["violations %"]
        checks += [
            check("violations", rates["tensorshare"], "%", at_most=0.3),
            check("  against a 50th of blind's", rates["tensorshare"], "%", at_most=rates["blind"] / 50),
            check(
                "  against a 30th of reactive's", rates["tensorshare"], "%", at_most=rates["reactive"] / 30
            ),
            check("saving, of the oracle's", 100 * saved["tensorshare"] / saved["oracle"], "%", at_least=90),
            check(
                "  with nothing measured",
                100 * saved["tensorshare" + NOTHING] / saved["oracle"],
                "%",
                at_least=80,
            ),
            check("mean JCT, of dedicated's", ours.mean_jct_s / dedicated.mean_jct_s, "x", at_most=1),
            check("mean JCT, of blind's", ours.mean_jct_s / blind.mean_jct_s, "x", at_most=1),
            check("p99 JCT, of dedicated's", ours.p99_jct_s / dedicated.p99_jct_s, "x", at_most=1.1),
        ]
        unaided = "tensorshare" + NOTHING + HIDDEN
        share = 100 * saved[unaided] / saved["oracle" + HIDDEN]
        checks += [
            check("nothing measured and lengths hidden, violations", rates[unaided], "%", at_most=0.3),
            check("  saving, of the oracle's with lengths hidden", share, "%", at_least=50),
            check("  saving", saved[unaided], "%", at_least=0.85 * HIDDEN_SAVED[trace, limit]),
            check("  mean JCT, of dedicated's", shown["mean JCT"][unaided], "x", at_most=1),
        ]
    return checks


def timed(trace: pd.DataFrame, devices: int) -> tuple[float, dict[str, float]]:
    truth, model = inputs()
    began = time.perf_counter()
    result = ts.simulate(
        trace, truth=truth, predictor=model, devices=devices, max_slowdown=1.5, progress=False
    )
    return time.perf_counter() - began, result.summary()


def scaling() -> tuple[float, float]:
    """2,000 jobs, and the same ten times over. The short run is timed before and after, as speed drifts."""
    small = ts.synthetic_trace(2000, load=36)
    large = pd.concat(small.assign(arrival_s=small.arrival_s + n * small.arrival_s.max()) for n in range(10))
    seconds = [timed(trace, 32)[0] for trace in (small, small, large, small, small)]
    large_s = seconds.pop(2)
    return sum(seconds) / len(seconds), large_s


def speed() -> list[bool]:
    print("\nSpeed, on one core, under the policy tensorshare")
    small_s, large_s = scaling()
    everything = ts.datasets.itp()
    itp_s, summary = timed(single_gpu(everything), ITP_DEVICES)
    print(f"ITP: {summary['jobs']:,} of {len(everything):,} jobs, {summary['violation_rate']:.3%} violations")
    peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)
    return [
        check("2,000 synthetic jobs", small_s, " s", at_most=10),
        check("ten times the jobs", large_s / small_s, "x", at_most=15),
        check("ITP", itp_s, " s", at_most=300),
        check("ITP, peak memory", peak_gb, " GB", at_most=1),
    ]


def matching() -> list[bool]:
    print("\nts.match against rustworkx's exact matching")
    random, checks = np.random.default_rng(0), []
    speed = np.nan_to_num(1 / inputs()[0].matrix())
    kinds, lengths = random.integers(len(speed), size=1000), random.lognormal(0, 1, 1000)
    uniform = np.triu(random.random((1000, 1000)), 1)
    cases = {
        "uniform": uniform + uniform.T,
        "V100 jobs": (speed + speed.T - 1)[np.ix_(kinds, kinds)] * np.minimum.outer(lengths, lengths),
    }
    for (name, gain), size in product(cases.items(), (200, 1000)):
        gain = gain[:size, :size]
        graph = rustworkx.PyGraph()
        graph.extend_from_weighted_edge_list(
            [(i, j, round(1e9 * gain[i, j])) for i, j in np.argwhere(np.triu(gain, 1) > 0)]
        )
        began = time.perf_counter()
        exact = rustworkx.max_weight_matching(graph, weight_fn=int)
        middle = time.perf_counter()
        ours = ts.match(gain)
        faster = (middle - began) / (time.perf_counter() - middle)
        share = 100 * sum(gain[pair] for pair in ours) / sum(gain[pair] for pair in exact)
        checks.append(
            check(f"{size} {name}, of the optimum", share, "%", at_least=99 if size > 200 else 100 - 1e-5)
        )
        if size > 200:
            checks.append(check(f"{size} {name}, faster", faster, "x", at_least=5))
    return checks


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("policies", "matching", "speed"))
    parser.add_argument("--seeds", type=int, default=1, help="over which the policies' figures are averaged")
    args = parser.parse_args()
    parts = {"policies": lambda: policies(args.seeds), "matching": matching, "speed": speed}
    print("Simulated. Traces: Microsoft's Philly cluster, as prepared for Gavel, and its ITP clusters.")
    print("Speeds:", ts.datasets.gavel().credit)
    print("JCT is from arrival, over dedicated's. Its increase is slowdown less 1, and spread is the s.d.")
    checks = [met for name, part in parts.items() if args.only in (None, name) for met in part()]
    return 0 if all(checks) else 1


if __name__ == "__main__":
    sys.exit(main())
