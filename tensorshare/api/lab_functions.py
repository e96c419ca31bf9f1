"""The methods of `Lab` that run Python functions for other libraries."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from tensorshare.runtime.store import Store

if TYPE_CHECKING:
    from tensorshare.api.executor import LabExecutor


class FunctionMethods:
    """The part of `Lab` that serves `concurrent.futures` and Optuna."""

    _store: Store
    if TYPE_CHECKING:
        run: Any  # `Lab` defines this method.

    def executor(self, *, profile_by: str | Iterable[str] | None = None, **options: Any) -> "LabExecutor":
        """Return a `concurrent.futures.Executor` that runs each call as a job, in a fresh process.

        The calls of one function share a profile and a device, as the jobs of a sweep do.

        Args:
            profile_by: The arguments that change speed or memory, as in `ts.sweep`.
            options: Arguments for every `Job`, such as `max_slowdown` or `retries`.

        Example:
            >>> with lab.executor(max_slowdown=1.5) as executor:
            ...     accuracies = list(executor.map(train, [0.1, 0.01, 0.001]))
            >>> executor.run.results()
        """
        from tensorshare.api.executor import LabExecutor

        return LabExecutor(self._store, self.run, profile_by, options)
