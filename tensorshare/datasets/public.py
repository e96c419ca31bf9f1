"""Gavel's and Lucid's measurements, converted to tables."""

import ast
import csv
import json
import statistics
from collections import defaultdict

from tensorshare.core.errors import InputError
from tensorshare.datasets.sources import GAVEL, LUCID
from tensorshare.datasets.tables.measurements import Measurements, Pair, Solo

GAVEL_DEVICES = ("v100", "p100", "k80")
PLACEHOLDERS = ("PPO", "TD3")


def gavel(device: str = "v100") -> Measurements:
    """Return Gavel's measurements of 26 single-GPU jobs of 7 families, with speeds but no utilisation.

    The data is under the MIT licence. It is downloaded once, or read from the folder `TENSORSHARE_DATA`.

    Args:
        device: "v100", "p100" or "k80".

    Raises:
        DataError: The file cannot be fetched, or has the wrong checksum.

    Example:
        >>> table = ts.datasets.gavel("p100")
    """
    kind = str(device).lower()
    if kind not in GAVEL_DEVICES:
        raise InputError(f"Gavel has no table for {device!r}. Choose from: {', '.join(GAVEL_DEVICES)}.")
    speeds = json.loads(GAVEL.fetch("simulation_throughputs.json").read_text(encoding="utf-8"))[kind]
    keys = {key: job for key in speeds for job, gpus in [ast.literal_eval(key)] if gpus == 1}
    solo = [
        Solo(job, job.partition(" (")[0], {"steps_per_s": speeds[key]["null"]}) for key, job in keys.items()
    ]
    shared = {
        (job, keys[other]): (speeds[key]["null"], both[0])
        for key, job in keys.items()
        for other, both in speeds[key].items()
        if other in keys
    }
    # A speed of 0 marks a pair that ran out of memory.
    slowdowns = {pair: alone / beside for pair, (alone, beside) in shared.items() if beside}
    scaled = {job: row["null"] for key, row in speeds.items() if (job := ast.literal_eval(key))[1] > 1}
    fits = {pair: pair in slowdowns for pair in shared}
    return Measurements(kind, solo, slowdowns, fits, GAVEL.credit, {j: s for j, s in scaled.items() if s})


def lucid(placeholders: bool = True) -> Measurements:
    """Return Lucid's measurements of 56 jobs of 11 families on an RTX 3090, with utilisation and memory.

    The data is for non-commercial use only. It is downloaded once, or read from the folder
    `TENSORSHARE_DATA`.

    Args:
        placeholders: Keep PPO and TD3, whose pair speeds look like placeholders of 1.0.

    Raises:
        DataError: A file cannot be fetched, or has the wrong checksum.

    Example:
        >>> table = ts.datasets.lucid(placeholders=False)
    """
    speeds: dict[Pair, list[float]] = defaultdict(list)  # Each is a share of the job's speed alone.
    for row in _rows("colocate_info.csv"):
        if row["gpu_num1"] == row["gpu_num2"] == "1":
            first, second = _lucid_name(row, "1"), _lucid_name(row, "2")
            speeds[first, second].append(float(row["speed1"]))
            speeds[second, first].append(float(row["speed2"]))
    paired, solo = {job for job, _ in speeds}, []
    for row in _rows("single_data.csv"):
        if _lucid_name(row) in paired and (placeholders or row["model"] not in PLACEHOLDERS):
            figures = {
                "steps_per_s": float(row["speed"]) / int(row["batchsize"]),
                "gpu_util_pct": float(row["gpu_util"]),
                "memory_util_pct": float(row["gmem_util"]),
                "memory_mib": float(row["gmem"]),
            }
            solo.append(Solo(_lucid_name(row), row["model"], figures))
    jobs = {row.job for row in solo}
    slowdowns = {
        pair: statistics.fmean(1 / s for s in shares)
        for pair, shares in speeds.items()
        if jobs.issuperset(pair)
    }
    return Measurements("rtx3090", solo, slowdowns, credit=LUCID.credit)


def _rows(name: str) -> list[dict[str, str]]:
    return list(csv.DictReader(LUCID.fetch(name).read_text(encoding="utf-8").splitlines()))


def _lucid_name(row: dict[str, str], side: str = "") -> str:
    model, data, batch, amp = (row[column + side] for column in ("model", "dataset", "batchsize", "amp"))
    return f"{model}/{data}/bs{batch}" + ("/amp" if amp == "1" else "")
