"""The rows and notes in which a run's report describes its services."""

from tensorshare.core.objective import Objective
from tensorshare.core.records import ENDED, Status
from tensorshare.core.serving import Serving
from tensorshare.core.table import Row

COLUMNS = {
    "name": "str",
    "statistic": "str",
    "objective_s": "float64",
    "latency_s": "float64",
    "requests": "int64",
    "windows": "int64",
    "windows_met": "int64",
    "missed_alone": "int64",
    "unattainable": "bool",
}
WINDOW_COLUMNS = {
    "name": "str",
    "time_s": "float64",
    "requests": "int64",
    "latency_s": "float64",
    "objective_s": "float64",
    "trainer_share": "float64",
    "alone": "bool",
}


def summary(name: str, objective: Objective, status: Status) -> Row:
    """Return a service's row in `Report.services`."""
    serving = status.serving or Serving()
    return vars(serving) | {
        "name": name,
        "statistic": objective.statistic,
        "objective_s": objective.latency_s,
        "windows_met": serving.met,
        "unattainable": serving.unattainable,
    }


def windows(name: str, objective: Objective, status: Status, submitted_s: float) -> list[Row]:
    """Return a service's rows in `Report.latencies`, timed from the submission of its run."""
    return [
        window._asdict()
        | {"name": name, "time_s": submitted_s + window.end_s, "objective_s": objective.latency_s}
        for window in (status.serving or Serving()).recent
    ]


def notes(name: str, objective: Objective, status: Status) -> list[str]:
    """Return sentences that say how a service stands against its objective."""
    if (serving := status.serving) is None:
        return []
    found, limit = [], f"{objective.statistic} objective of {in_words(objective.latency_s)}"
    if serving.latency_s is not None:
        found.append(
            f"{name} met its {limit} in {serving.met:,} of {serving.windows:,} windows, "
            f"at {in_words(serving.latency_s)} on average."
            + f" No trainer was to blame in {serving.missed_alone:,} of the rest."
            * bool(serving.missed_alone)
        )
    elif status.state in ENDED and not serving.note:
        found.append(f"{name} reported no latency. Use ts.request(), ts.report_latency() or metrics_url.")
    if serving.unattainable:
        found.append(f"{name}'s objective cannot be met even alone, at its latest load.")
    return found + [f"{name}: {serving.note}."] * bool(serving.note)


def in_words(seconds: float) -> str:
    """Return a duration as text, in milliseconds if it is under a second."""
    return f"{1000 * seconds:.3g} ms" if seconds < 0.9995 else f"{seconds:,.2f} s"
