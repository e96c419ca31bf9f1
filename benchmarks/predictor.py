"""Predicts slowdown for families that the model has never seen, on public GPU measurements.

Takes about 20 minutes on one core, and exits non-zero if a target is missed. It downloads Gavel's and
Lucid's tables, unless TENSORSHARE_DATA names a local copy.

The probes are the jobs of three other families at a sixth, a half and five sixths of the way from lightest to
heaviest, judged without the held-out family. Lucid's NeuMF was only measured beside itself, so it has none.
One configuration serves all tables. It was chosen by scoring a fixed third of the pairs, and the other two
thirds are of the same jobs. A pair is chosen if it is in the best matching of the admitted ones.
"""

import os

os.environ.update(dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"))

import hashlib
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import pandas as pd
import xgboost
from targets import check

import tensorshare as ts
from tensorshare.datasets.tables.measurements import Measurements
from tensorshare.prediction.learning.completion import PROBES, choose_probes
from tensorshare.prediction.learning.conformal import LIMITS
from tensorshare.prediction.learning.fitted import inputs_of
from tensorshare.prediction.learning.informative import most_informative
from tensorshare.prediction.learning.model import Model

TARGETS = {"V100": 20.0, "P100": 7.5, "K80": 6.3, "RTX 3090": 5.0}
SELECTED_COVERAGE = 87  # This is the target in percent, among admitted pairs and pooled over LIMITS.
Choice = Callable[[Measurements, str], list[str]]


def main() -> int:
    tables = {name: ts.datasets.gavel(name) for name in ("V100", "P100", "K80")}
    tables |= {"RTX 3090": ts.datasets.lucid(), "no PPO, TD3": ts.datasets.lucid(placeholders=False)}
    print("Replayed from public measurements.", *dict.fromkeys(t.credit for t in tables.values()), sep="\n")

    def row(label: str, cells: Iterable[str]) -> None:
        print(f"{label:<44}" + "".join(f"{text:>14}" for text in cells), flush=True)

    def errors(label: str, frames: Iterable[pd.DataFrame], column: str = "slowdown") -> None:
        row(label, (f"{error_pct(frame, column):.2f}" for frame in frames))

    def bounds(label: str, fits: list[list[Model]]) -> list[pd.DataFrame]:
        """Print how the bounds did, and return each table's predictions under all of the limits."""
        frames = scored(fits, LIMITS)
        row(f"{label}: coverage, %", (f"{coverage_pct(frame):.1f}" for frame in frames))
        row("  mean width above the estimate, %", (f"{width_pct(frame):.1f}" for frame in frames))
        for part, some in (("", frames), (", not in design", [f[~used_in_design(f)] for f in frames])):
            row(f"  among admitted{part} (slowdowns)", (among(f[f.admitted]) for f in some))
            row(f"  good pairs cleared{part}, %", (f"{100 * f.admitted[f.good].mean():.1f}" for f in some))
        row("  among chosen (slowdowns)", (among(f[f.chosen]) for f in frames))
        return frames

    def every(choose: Choice, model: str | None = None) -> list[list[Model]]:
        """Fit anew for each family of each table, with that family's other pairs removed."""
        return [[ts.fit(seen, model) for seen, _ in splits(table, choose)] for table in tables.values()]

    def scored(fits: list[list[Model]], limits: Iterable[float] = LIMITS[:1]) -> list[pd.DataFrame]:
        return [held_out(table, models, limits) for table, models in zip(tables.values(), fits, strict=True)]

    print()
    row("Three probes. Mean absolute error, %", tables)
    fits = every(spread_probes)
    ours = scored(fits)
    errors("training median", ours, "median")
    errors("plain XGBoost", [plain_xgboost(table) for table in tables.values()])
    errors("ts.fit(table)", ours)
    errors("  on pairs never scored during design", [frame[~used_in_design(frame)] for frame in ours])
    for model in ("completion", "xgboost", "mlp"):
        errors(f"  model={model!r}", scored(every(spread_probes, model)))
    errors("  with random probes", scored(every(random_probes)))
    print(f"Selection is pooled over the limits from {LIMITS[0]} to {LIMITS[-1]}.")
    pooled = {"three probes": bounds("90% bound", fits)}
    bounds("With one margin", uncorrected(fits))

    print()
    row("No probes. Mean absolute error, %", tables)
    fits = every(lambda table, family: [])
    cold = scored(fits)
    errors("training median", cold, "median")
    errors("ts.fit(table)", cold)
    errors("  on pairs never scored during design", [frame[~used_in_design(frame)] for frame in cold])
    errors("  with no baseline in its place", scored(uncorrected(fits)))
    pooled["no probes"] = bounds("90% bound", fits)
    bounds("With one margin, no baseline", uncorrected(fits))

    print()
    row("Probes, and one more pair a job. Error, %", tables)
    row("most informative first", (f"{after_measuring(table, None):.2f}" for table in tables.values()))
    by_chance = (np.mean([after_measuring(table, seed) for seed in range(5)]) for table in tables.values())
    row("at random", (f"{error:.2f}" for error in by_chance))

    unseen_llms()
    print()
    checks = []
    for (name, target), frame in zip(TARGETS.items(), ours, strict=False):
        checks.append(check(f"{name} error", error_pct(frame), "%", at_most=target))
        checks.append(check(f"{name} coverage", coverage_pct(frame), "%", at_least=85, at_most=97))
    for probes, frames in pooled.items():
        for name, frame in zip(tables, frames, strict=True):
            checks += honesty(f"{name}, {probes}", frame)
    for name in TARGETS:
        checks.append(check(f"{name} fit, in a new process, imports included", fit_s(name), " s", at_most=10))
    for model in ("xgboost", "mlp"):
        checks.append(check(f"all pairs of 300 synthetic jobs, {model}", predict_s(model), " s", at_most=1))
    return 0 if all(checks) else 1


def honesty(label: str, frame: pd.DataFrame) -> list[bool]:
    """Check that the estimates lose to no baseline, and that the bounds hold for the pairs admitted."""
    simplest = np.nanmin([error_pct(frame, baseline) for baseline in ("median", "prior")])
    checks = [check(f"{label}: error, against the best baseline's", error_pct(frame), "%", at_most=simplest)]
    if not frame.admitted.any():
        print(f"     {label}: no pair is admitted, so there is no coverage to check")
        return checks
    covered = coverage_pct(frame[frame.admitted])
    return [*checks, check(f"{label}: coverage among admitted", covered, "%", at_least=SELECTED_COVERAGE)]


def error_pct(frame: pd.DataFrame, column: str = "slowdown") -> float:
    return 100 * (frame[column] / frame.measured - 1).abs().mean(skipna=False)


def coverage_pct(frame: pd.DataFrame) -> float:
    return 100 * (frame.measured <= frame.upper).mean()


def width_pct(frame: pd.DataFrame) -> float:
    return 100 * (frame.upper / frame.slowdown - 1).mean(skipna=False)


def among(frame: pd.DataFrame) -> str:
    """The coverage, in which a slowdown counts once for each limit, and how many distinct ones there are."""
    distinct = len(frame.drop_duplicates(["job", "partner"]))
    return f"{coverage_pct(frame):.1f} ({distinct})" if distinct else "none"


def used_in_design(frame: pd.DataFrame) -> pd.Series:
    """The third of the pairs on which the model's form and constants were chosen."""
    keys = ("|".join(sorted(pair)).encode() for pair in zip(frame.job, frame.partner, strict=True))
    return pd.Series([hashlib.sha256(key).digest()[0] % 3 == 0 for key in keys], frame.index)


def spread_probes(table: Measurements, family: str | None) -> list[str]:
    """A light, a medium and a heavy job, like the bundled probes, judged on the other families alone."""
    rest = table.only(job for job in table.jobs if table.families[job] != family)
    return [rest.jobs[row] for row in choose_probes(rest.matrix(), inputs_of(rest, rest.solo)[2])]


def random_probes(table: Measurements, family: str) -> list[str]:
    """Of three other families, among jobs that fit beside nearly all."""
    rest = table.hold_out(family)
    counts = (~np.isnan(rest.matrix())).sum(0)
    random = np.random.default_rng(list(family.encode()))
    shuffled = [rest.jobs[row] for row in random.permutation(np.flatnonzero(counts >= 0.9 * counts.max()))]
    return list({rest.families[job]: job for job in shuffled}.values())[:PROBES]


def splits(table: Measurements, choose: Choice) -> Iterator[tuple[Measurements, list[str]]]:
    for family in dict.fromkeys(table.families.values()):
        probes = choose(table, family)
        yield table.hold_out(family, probes), probes


def held_out(table: Measurements, models: list[Model], limits: Iterable[float]) -> pd.DataFrame:
    """Each model's predictions for the slowdowns that it has not seen, once under each limit."""
    scored = [model.evaluate(table, max_slowdown=limit) for limit in limits for model in models]
    return pd.concat([evaluation.predictions() for evaluation in scored], ignore_index=True)


def uncorrected(fits: list[list[Model]]) -> list[list[Model]]:
    """The same models under the rules of format 1: one margin for all pairs, and never a baseline."""
    return [[Model(*model._parts()._replace(version=1)) for model in models] for models in fits]


def plain_xgboost(table: Measurements) -> pd.DataFrame:
    """Both jobs' solo figures and probe co-runs in, log slowdown out."""
    frames, truth = [], table.matrix()
    for seen, probes in splits(table, spread_probes):
        known, rows = seen.matrix(), [table.jobs.index(probe) for probe in probes]
        jobs = np.hstack([inputs_of(seen, seen.solo)[0], known[:, rows], known[rows].T])
        train, test = (np.nonzero(cells) for cells in (known > 0, np.isnan(known) & (truth > 0)))
        examples = xgboost.DMatrix(np.hstack([jobs[train[0]], jobs[train[1]]]), np.log(known[train]))
        trees = xgboost.train({"max_depth": 4, "eta": 0.05, "nthread": 1}, examples, 200)
        predicted = np.exp(trees.inplace_predict(np.hstack([jobs[test[0]], jobs[test[1]]])))
        frames.append(pd.DataFrame({"slowdown": predicted, "measured": truth[test]}))
    return pd.concat(frames)


def after_measuring(table: Measurements, seed: int | None) -> float:
    """The error over all unprobed pairs, once as many of them as there are jobs have been measured."""
    start = table.hold_out(table.families.values(), spread_probes(table, None))
    known, truth = start.matrix(), table.matrix()
    wanted = np.argwhere(np.triu(np.isnan(known) & (truth > 0), 1))
    if seed is None:
        figures, _, family = inputs_of(table, table.solo)
        order = most_informative(
            figures, family, np.argwhere(np.triu(known > 0)), wanted, np.ones(len(wanted))
        )
    else:
        order = np.random.default_rng(seed).permutation(len(wanted))
    picked = [(table.jobs[a], table.jobs[b]) for a, b in wanted[order[: len(table.jobs)]]]
    added = {pair: table.slowdowns[pair] for a, b in picked for pair in ((a, b), (b, a))}
    model = ts.fit(Measurements(table.device, table.solo, start.slowdowns | added), "completion")
    predicted, asked = model.predict().to_frame().slowdown.to_numpy(), (np.isnan(known) & (truth > 0)).ravel()
    return 100 * float(np.abs(predicted / truth.ravel() - 1)[asked].mean())


def unseen_llms() -> None:
    table = ts.datasets.bundled(llms=True)
    print(f"\nThe GPT and LoRA jobs, kept out of training. Measured on {table.device}.")
    for label, probes in (("three probes", ts.workloads.PROBES), ("no probes", ())):
        frame = ts.fit(table.hold_out(ts.workloads.LLMS, probes)).evaluate(table).predictions()
        print(
            f"{label}: error {error_pct(frame):.1f}% on {len(frame)} slowdowns (median "
            f"{error_pct(frame, 'median'):.1f}%, contention prior {error_pct(frame, 'prior'):.1f}%); the "
            f"bound covers {coverage_pct(frame):.1f}%, and is {width_pct(frame):.1f}% wide"
        )


def fit_s(name: str) -> float:
    load = "lucid()" if name == "RTX 3090" else f"gavel({name!r})"
    began = time.perf_counter()
    subprocess.run(
        [sys.executable, "-c", f"import tensorshare as ts; ts.fit(ts.datasets.{load})"], check=True
    )
    return time.perf_counter() - began


def predict_s(model: str) -> float:
    """On a table of noisy copies of the RTX 3090's jobs, with a third of its pairs measured."""
    table, random = ts.datasets.lucid(), np.random.default_rng(0)
    rows = random.integers(len(table.jobs), size=300)
    solo = table.solo_frame().iloc[rows].assign(job=[f"job {n}" for n in range(300)])
    slowdown = table.matrix()[np.ix_(rows, rows)] * random.lognormal(0, 0.03, (300, 300))
    job, partner = np.nonzero(random.random((300, 300)) < 1 / 3)
    names = solo.job.to_numpy()
    pairs = {"device": table.device, "job": names[job], "partner": names[partner], "fits": True}
    fitted = ts.fit(
        ts.read_measurements(solo, pd.DataFrame(pairs | {"slowdown": slowdown[job, partner]})), model
    )
    began = time.perf_counter()
    frame = fitted.predict(names).to_frame()
    assert frame.upper.notna().sum() == 300**2
    return time.perf_counter() - began


if __name__ == "__main__":
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    sys.exit(main())
