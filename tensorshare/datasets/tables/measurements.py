"""The table of solo figures and pair slowdowns that a model learns from."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from tensorshare.core.errors import InputError
from tensorshare.core.files import replace_files
from tensorshare.core.records import Profile
from tensorshare.core.spreadsheets import text_of
from tensorshare.core.table import Table
from tensorshare.sheets.cells import folded

if TYPE_CHECKING:
    import pandas

Floats = NDArray[np.float64]
Ints = NDArray[np.intp]
Mask = NDArray[np.bool_]
Pair = tuple[str, str]

FIGURES = ("steps_per_s", "gpu_util_pct", "memory_util_pct", "memory_mib", "host_util_pct")
MOST_JOBS = 1000
_PAIR_COLUMNS = {"device": "str", "job": "str", "partner": "str", "fits": "boolean", "slowdown": "float64"}


@dataclass(frozen=True)
class Solo:
    """What a table records of one job running alone.

    Attributes:
        figures: Its values for any of `FIGURES`. A figure that is not known is left out.
        workload: Its key in a lab, if that is not its name.
    """

    job: str
    family: str
    figures: Mapping[str, float] = field(default_factory=dict)
    workload: str | None = None


class Names:
    """An index of jobs by name. It accepts another letter case or Unicode form that leaves no doubt."""

    def __init__(self, names: Iterable[str]) -> None:
        self._exact = {name: row for row, name in enumerate(names)}
        self._folded: dict[str, int | None] = {}
        for name, row in self._exact.items():
            self._folded[folded(name)] = None if folded(name) in self._folded else row

    def row(self, name: object, where: str = "") -> int:
        """Return the named job's row number, or raise InputError with a message that starts with `where`."""
        row = self._exact.get(name, self._folded.get(folded(name))) if isinstance(name, str) else None
        if row is None:
            close = get_close_matches(str(name), self._exact, 1)
            hint = f" Did you mean {close[0]!r}?" if close else ""
            raise InputError(f"{where}unknown job {name!r}: it has no solo row.{hint}")
        return row


class Measurements(Table):
    """A table of jobs alone, and of whichever pairs of them were measured, on one kind of device.

    Attributes:
        device: The kind of device on which they were measured.
        jobs: The jobs' names.
        families: Each job's family, by the job's name.
        credit: Who measured them, and the licence, where that is known.
        scaled: A job's steps per second on several devices, by its name and the number of devices.

    Example:
        >>> table = ts.datasets.bundled()
        >>> table.families["cnn wait 0 ms"]
        'cnn'
    """

    def __init__(
        self,
        device: str,
        solo: Sequence[Solo],
        slowdowns: Mapping[Pair, float],
        fits: Mapping[Pair, bool] | None = None,
        credit: str = "",
        scaled: Mapping[tuple[str, int], float] | None = None,
    ) -> None:
        self.scaled = dict(scaled or {})
        self.device, self.credit, self.solo, self.slowdowns = device, credit, list(solo), dict(slowdowns)
        self.fits = {**(fits or {}), **dict.fromkeys(slowdowns, True)}
        self.jobs = [row.job for row in solo]
        self.families = {row.job: row.family for row in solo}
        self.names = Names(self.jobs)

        self._matrix, row = np.full((len(solo),) * 2, np.nan), self.names.row
        for (job, partner), slowdown in slowdowns.items():
            self._matrix[row(job), row(partner)] = slowdown
        measured = ~np.isnan(self._matrix)
        rows = []
        for family in dict.fromkeys(self.families.values()):
            members = np.array([job.family == family for job in solo])
            pairs = int(measured[members].sum())
            rows.append({"family": family, "jobs": int(members.sum()), "measured slowdowns": pairs})
        heading = f"{len(solo):,} jobs and {len(slowdowns):,} slowdowns, measured on {device}"
        columns = dict.fromkeys(("family", "jobs", "measured slowdowns"), "object")
        super().__init__(heading, columns, rows)

    def _footnotes(self) -> list[str]:
        return [*super()._footnotes(), *filter(None, [self.credit])]

    def matrix(self) -> Floats:
        """Return the slowdown of each job (a row) beside each partner (a column), or NaN if unmeasured."""
        return self._matrix.copy()

    def to_frame(self) -> "pandas.DataFrame":
        """Return the pairs as a DataFrame, with the columns of their CSV file.

        Example:
            >>> ts.datasets.bundled().to_frame().nlargest(5, "slowdown")
        """
        return self._pairs_table().to_frame()

    def solo_frame(self) -> "pandas.DataFrame":
        """Return the jobs' solo figures as a DataFrame, with the columns of their CSV file.

        Example:
            >>> ts.datasets.bundled().solo_frame()
        """
        return self._solo_table().to_frame()

    def to_csv(self, solo_csv: str | os.PathLike[str], pairs_csv: str | os.PathLike[str]) -> None:
        """Write the two files that `ts.read_measurements` reads, replacing any that exist.

        Example:
            >>> ts.datasets.bundled().to_csv("solo.csv", "pairs.csv")
        """
        solo, pairs = self.csv_texts()
        replace_files([(solo_csv, solo.encode()), (pairs_csv, pairs.encode())])

    def csv_texts(self) -> list[str]:
        """Return the text of the solo CSV file and that of the pairs CSV file."""
        return [text_of(*table.cells()) for table in (self._solo_table(), self._pairs_table())]

    def hold_out(self, families: str | Iterable[str], probes: Iterable[str] = ()) -> "Measurements":
        """Return the table as if these families were new: their jobs keep only their co-runs with `probes`.

        Raises:
            InputError: A family or a probe is not in the table.

        Example:
            >>> table = ts.datasets.bundled()
            >>> known = table.hold_out("lstm", probes=["probe-light", "probe-medium", "probe-heavy"])
            >>> ts.fit(known).evaluate(table)
        """
        new = {families} if isinstance(families, str) else set(families)
        if unknown := new - set(self.families.values()):
            known = ", ".join(dict.fromkeys(self.families.values()))
            raise InputError(f"Unknown family {unknown.pop()!r}. The table has: {known}.")
        kept = {self.jobs[self.names.row(name)] for name in ([probes] if isinstance(probes, str) else probes)}

        def known_of(pair: Pair) -> bool:
            return not kept.isdisjoint(pair) or new.isdisjoint(self.families[job] for job in pair)

        return self._part(self.solo, known_of)

    def only(self, jobs: Iterable[str]) -> "Measurements":
        """Return a table of just the named jobs and the pairs among them."""
        kept = set(jobs)
        return self._part([row for row in self.solo if row.job in kept], kept.issuperset)

    def _part(self, solo: Sequence[Solo], keeps: Callable[[Pair], bool]) -> "Measurements":
        slowdowns = {pair: value for pair, value in self.slowdowns.items() if keeps(pair)}
        fits = {pair: value for pair, value in self.fits.items() if keeps(pair)}
        return Measurements(self.device, solo, slowdowns, fits, self.credit)

    def _solo_table(self) -> Table:
        columns = {"device": "str", "job": "str", "family": "str"}
        columns |= {
            f: "float64" for f in FIGURES if f == FIGURES[0] or any(f in s.figures for s in self.solo)
        }
        if any(row.workload for row in self.solo):
            columns["workload"] = "str"
        blank = {"device": self.device, **dict.fromkeys(FIGURES)}
        return Table("", columns, [blank | vars(row) | dict(row.figures) for row in self.solo])

    def _pairs_table(self) -> Table:
        pairs = sorted(self.fits, key=lambda pair: tuple(map(self.names.row, pair)))
        values = [(self.device, *pair, self.fits[pair], self.slowdowns.get(pair)) for pair in pairs]
        return Table("", _PAIR_COLUMNS, [dict(zip(_PAIR_COLUMNS, row, strict=True)) for row in values])


def checked(table: object) -> Measurements:
    """Return `table`, or raise InputError if it is not a table of measurements."""
    if not isinstance(table, Measurements):
        raise InputError(f"Expected a table from ts.read_measurements, got {type(table).__name__}.")
    return table


def solo_figures(profile: Profile) -> dict[str, float]:
    """Convert a profile to a table's solo figures, to five significant digits, leaving out unknown ones."""
    figures = {
        "steps_per_s": profile.step_s and 1 / profile.step_s,
        "gpu_util_pct": profile.busy_share and 100 * profile.busy_share,
        "memory_mib": profile.peak_memory_mib or None,
        "host_util_pct": profile.host_share and 100 * profile.host_share,
    }
    return {name: float(f"{value:.5g}") for name, value in figures.items() if value is not None}


def figures_of(solo: Sequence[Solo]) -> Floats:
    """Return a row for each job and a column for each of `FIGURES`, with NaN for what is not known."""
    return np.array([[row.figures.get(f, np.nan) for f in FIGURES] for row in solo]).reshape(-1, len(FIGURES))
