"""The methods through which a user reads the results of one run, or of several side by side."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from tensorshare.api.metrics.tables import RunMetrics

if TYPE_CHECKING:
    import pandas

    from tensorshare.api.results.frames import Ranking


class HasResults:
    """The results of a `Run`, or of `Runs`. They can be read at any time, from any process."""

    _metrics: RunMetrics

    def results(self, *, metrics: Mapping[str, str] | None = None) -> "pandas.DataFrame":
        r"""Return a row for each job, as it stands now: name, state, parameters, last metrics and `out`.

        Metrics are found by their names in what the jobs print, log or return. A parameter or metric whose
        name is taken gets a column such as "parameter.name" or "metric.lr".

        Args:
            metrics: Patterns for metrics that are printed in an unusual way, as in `Job`. The run keeps them.

        Example:
            >>> run.results().groupby("lr").accuracy.mean()
            >>> run.results(metrics={"bleu": r"BLEU4 -> (\S+)"})
        """
        return self._metrics.frame(metrics)

    def best(
        self,
        metric: str | None = None,
        mode: str | None = None,
        *,
        over: str | Iterable[str] | None = None,
        at: str | None = None,
        metrics: Mapping[str, str] | None = None,
    ) -> "pandas.Series":
        """Return the job that is best by a metric or, with `over`, the best setting.

        Only sound jobs are compared: those that are done, were not pruned, and did not end with NaN or
        infinity in the metric or in a loss. The row shows a note, which is also its `attrs["note"]`, that
        counts the jobs left out. If no sound job has a value, as early in a run, the best of the others is
        returned with a warning.

        Args:
            metric: The metric's name, in any usual spelling: "val_acc" finds "Validation Accuracy". A search
                has its own by default.
            mode: "max" or "min". It may be left out for a name that can mean only one, such as "val_loss".
            over: Parameters to average over, such as "seed". The row then has the other parameters, the mean
                under the metric's name, its `std`, the number `n` of jobs, and the `best_job` with its `out`.
            at: Which of a job's values counts: the "last", which is the default, or the "best".
            metrics: This is as in `results`.

        Raises:
            InputError: If the name fits no metric or several, no job has a number for it, or `mode`
                is needed.

        Example:
            >>> run.best("accuracy", mode="max")["lr"]
            >>> run.best("val_acc", over="seed", at="best")[["lr", "val_acc", "std", "n"]]
        """
        return self.ranking(metric, mode, over=over, at=at, metrics=metrics).best()

    def ranking(
        self,
        metric: str | None = None,
        mode: str | None = None,
        *,
        over: str | Iterable[str] | None = None,
        at: str | None = None,
        metrics: Mapping[str, str] | None = None,
    ) -> "Ranking":
        """Return the DataFrame of which `best` gives the first row. It draws itself, with its spread.

        Example:
            >>> run.ranking("val_acc", over="seed", at="best")
        """
        from tensorshare.api.results.frames import Ranking

        return Ranking.of(self._metrics.ranked(metric, mode, over, at, metrics))

    def metrics(
        self, names: str | Iterable[str] | None = None, *, metrics: Mapping[str, str] | None = None
    ) -> "pandas.DataFrame":
        """Return every value logged or printed so far, as `name`, `metric`, `step` and `value`.

        Args:
            names: One job's name or several, which may have wildcards. The default is all jobs.
            metrics: This is as in `results`.

        Example:
            >>> run.metrics().query("metric == 'loss'").pivot_table("value", "step", "name").plot()
        """
        return self._metrics.points_frame(names, metrics)
