"""The list of runs that `Lab.runs` returns."""

from collections.abc import Iterable
from typing import Any, SupportsIndex, overload

from tensorshare.api import upkeep
from tensorshare.api.comparing import HasResults
from tensorshare.api.metrics.tables import RunMetrics
from tensorshare.api.run import Run
from tensorshare.core.errors import InputError
from tensorshare.runtime.store import Store


def number_of(store: Store, label: object) -> int:
    """Return the number of the run that has this name or number, or raise `InputError`."""
    if isinstance(label, str | int) and (number := store.runs.find(label)):
        return number
    names = store.runs.names()[-20:]
    raise InputError(
        f"The lab at {store.folder} has no run {label}." + f" It has {', '.join(names)}." * bool(names)
    )


class Runs(HasResults, list[Run]):
    """A list of runs, in which one can also be looked up by its name. It shows itself as their history.

    Its `results`, `best`, `ranking` and `metrics` put the runs side by side, with a column `run`.

    Example:
        >>> lab.runs()["baseline"].results()
        >>> lab.runs("baseline", "wider").ranking("val_acc", over="seed")
    """

    def __init__(self, store: Store, runs: Iterable[Run]) -> None:
        super().__init__(runs)
        self._store = store

    @property
    def _metrics(self) -> RunMetrics:  # type: ignore[override]
        return RunMetrics([run._handle for run in self], side_by_side=True)

    @overload
    def __getitem__(self, key: SupportsIndex | str) -> Run: ...
    @overload
    def __getitem__(self, key: slice) -> "Runs": ...
    def __getitem__(self, key: Any) -> "Run | Runs":
        if isinstance(key, slice):
            return Runs(self._store, super().__getitem__(key))
        if not isinstance(key, str):
            return super().__getitem__(key)  # type: ignore[no-any-return]
        number = number_of(self._store, key)
        for run in (run for run in self if run.id == number):
            return run
        raise InputError(f"Run {key} is not one of these runs.")

    def __repr__(self) -> str:
        return repr(upkeep.history(self._store, [run.id for run in self]))

    def _repr_html_(self) -> str:
        return upkeep.history(self._store, [run.id for run in self])._repr_html_()
