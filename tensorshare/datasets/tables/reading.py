"""`ts.read_measurements`, which checks two CSV files and makes a table of measurements from them."""

from collections.abc import Sequence
from typing import Any

from tensorshare.core.errors import InputError
from tensorshare.core.files import read_text
from tensorshare.datasets.tables.measurements import FIGURES, MOST_JOBS, Measurements, Names, Pair, Solo
from tensorshare.sheets.cells import FACTOR, MIB, PERCENT, POSITIVE, folded
from tensorshare.sheets.grid import split
from tensorshare.sheets.sheet import Layout, Locale, Row, Sheet

_SOLO = Layout(
    ("device", "job", "family", "steps_per_s"),
    dict.fromkeys(FIGURES, PERCENT)
    | {"steps_per_s": POSITIVE, "memory_mib": POSITIVE._replace(units=MIB.units)},
    texts=["workload"],
    keys=("device", "job", "family"),
    number_advice="Leave it empty if it is unknown.",
)
_PAIRS = Layout(
    ("device", "job", "partner", "fits", "slowdown"),
    {"slowdown": FACTOR},
    keys=("device", "job", "partner"),
    number_advice="Leave it empty if it was not measured.",
)


def read_measurements(
    solo_csv: Any,
    pairs_csv: Any,
    *,
    device: str | None = None,
    decimal: str | None = None,
    encoding: str = "utf-8",
) -> Measurements:
    """Read measurements of jobs alone and in pairs. An empty slowdown or an absent row means not measured.

    Args:
        solo_csv: A path or DataFrame with the columns `device, job, family, steps_per_s`, and any of
            `gpu_util_pct, memory_util_pct, memory_mib, host_util_pct, workload`.
        pairs_csv: A path or DataFrame with the columns `device, job, partner, fits, slowdown`. The slowdown
            is that of `job` beside `partner`.
        device: The kind of device to read, if the files hold several.
        decimal: The decimal mark, "." or ",", for files whose own numbers leave it open, as 10.240 does.
        encoding: The files' encoding, such as "utf-16" or "cp1252".

    Raises:
        InputError: A file cannot be read, or a row is invalid, ambiguous or contradicts another.

    Example:
        >>> table = ts.read_measurements("solo.csv", "pairs.csv")
    """
    alone, paired = (
        Sheet(split(*read_text(source, label, encoding), layout.rate), layout, Locale(decimal))
        for source, label, layout in ((solo_csv, "solo_csv", _SOLO), (pairs_csv, "pairs_csv", _PAIRS))
    )
    if not alone:
        raise InputError(f"{alone.name} has a header and no jobs.")
    solo_rows, pair_rows = list(alone), list(paired)
    if device is not None:
        solo_rows, pair_rows = _on(device, solo_rows), _on(device, pair_rows)
        if not solo_rows:
            found = ", ".join(dict.fromkeys(row.text("device") for row in alone))
            raise InputError(f"{alone.name} has no jobs on {device!r}, only on {found}.")
    kind = solo_rows[0].needed("device")
    for row in (*solo_rows, *pair_rows):
        if row.needed("device").casefold() != kind.casefold():
            raise InputError(
                f"{row.where}the device is {row.text('device')!r}, but the first job's is {kind!r}. "
                "Kinds of device are never mixed: choose one with device=."
            )
    solo = _solo(solo_rows)
    return Measurements(kind, solo, *_pairs(pair_rows, [row.job for row in solo]))


def _on(device: str, rows: Sequence[Row]) -> list[Row]:
    return [row for row in rows if row.needed("device").casefold() == str(device).casefold()]


def _solo(rows: Sequence[Row]) -> list[Solo]:
    jobs: dict[str, tuple[Solo, Row]] = {}
    spellings: dict[str, str] = {}
    for row in rows:
        figures = {name: value for name in FIGURES if (value := row.optional(name)) is not None}
        family = spellings.setdefault(folded(row.needed("family")), row.text("family"))
        job = Solo(row.needed("job"), family, figures, row.text("workload") or None)
        first, first_row = jobs.setdefault(job.job, (job, row))
        if first != job:
            raise InputError(
                f"{row.where}{job.job!r} is in row {first_row.position} too, with other figures."
            )
        if len(jobs) > MOST_JOBS:
            raise InputError(f"{row.where}a table holds at most {MOST_JOBS:,} jobs.")
    return [job for job, _ in jobs.values()]


def _pairs(rows: Sequence[Row], jobs: list[str]) -> tuple[dict[Pair, float], dict[Pair, bool]]:
    names, slowdowns, fits = Names(jobs), dict[Pair, float](), dict[Pair, bool]()
    seen_at: dict[Pair, int] = {}
    for row in rows:
        job, partner = (jobs[names.row(row.needed(column), row.where)] for column in ("job", "partner"))
        pair, slowdown, fit = (job, partner), row.optional("slowdown"), row.truth("fits")
        if slowdown is not None:
            if fit is False:
                raise InputError(f"{row.where}fits is False, yet there is a slowdown. Correct one of them.")
            fit = True
        if fit is None:
            continue
        if fits.setdefault(pair, fit) != fit or (
            slowdown and slowdowns.setdefault(pair, slowdown) != slowdown
        ):
            raise InputError(
                f"{row.where}{job!r} beside {partner!r} is in row {seen_at[pair]} too, with another result. "
                "Keep one, or their mean."
            )
        seen_at[pair] = row.position
    return slowdowns, fits
