"""Seeded simulations of every policy, whose results are kept in data/simulations.json.

A move or a rename must reproduce them. After a change that is meant to alter them, run this file to record
them again, and say in the commit why they changed.
"""

import functools
import json
from itertools import combinations
from pathlib import Path

import pandas as pd
import synthetic

import tensorshare as ts

RECORD = Path(__file__).parent / "data" / "simulations.json"
SHARING = ("dedicated", "shortest-first", "blind", "reactive", "paper", "lucid", "oracle", "tensorshare")
PREEMPTIVE = ("fine-grained", "themis", "least-attained", "shortest-remaining")
PACKERS = ("corrgpu", "kube-knots", "gpucolo")
FIGURES = ("violations", "gpu_hours", "mean_jct_s", "mean_slowdown", "suspensions", "objectives_missed_rate")


@functools.cache
def cases():
    """Return the arguments of `ts.simulate` for each case, by its name."""
    truth = synthetic.table(families=5, jobs=2)
    known = ts.fit(truth.hold_out("f4", synthetic.PROBES), "completion").predict()
    unfit = {pair: False for a, b in combinations(truth.jobs[:4], 2) for pair in ((a, b), (b, a))}
    fitting = {pair: slowdown for pair, slowdown in truth.slowdowns.items() if pair not in unfit}
    tight = type(truth)(truth.device, truth.solo, fitting, unfit)
    trace = ts.synthetic_trace(60, load=5, median_s=600)
    mixed = trace.assign(workers=[1, 1, 2, 1, 1, 4] * 10, owner=list("xyz") * 20)
    services = pd.DataFrame({"job": truth.jobs[:3], "arrival_s": 0.0, "duration_s": 20_000.0})
    serving = pd.concat([services.assign(service=True, max_slowdown=1.1), trace], ignore_index=True)
    series = pd.DataFrame({job: [20 + 5 * at, 10] for at, job in enumerate(truth.jobs)})
    scenes = {
        "predicted": ((*SHARING, *PREEMPTIVE), {}),
        "several workers": ((*SHARING, *PREEMPTIVE), {"trace": mixed, "per_machine": 2}),
        "lengths hidden": (("tensorshare", "fine-grained"), {"hide_lengths": True}),
        "suspendable": (("tensorshare",), {"suspendable": True}),
        "nothing measured": (("tensorshare", "paper"), {"predictor": None}),
        "some pairs do not fit": (("tensorshare", "blind", "oracle"), {"truth": tight}),
        "services": (("dedicated", "blind", *PACKERS), {"trace": serving, "devices": 6, "series": series}),
    }
    common = {"trace": trace, "truth": truth, "predictor": known, "devices": 4, "seed": 1, "progress": False}
    return {
        f"{scene}: {policy}": common | changes | {"policy": policy}
        for scene, (policies, changes) in scenes.items()
        for policy in policies
    }


def play(name):
    summary = ts.simulate(**cases()[name]).summary()
    return {figure: float(f"{summary[figure]:.10g}") for figure in FIGURES if summary.get(figure)}


if __name__ == "__main__":
    lines = [f"{json.dumps(name)}: {json.dumps(play(name))}" for name in cases()]
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
