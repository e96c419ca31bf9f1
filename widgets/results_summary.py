"""The answer and the pictures that lead the results, in a panel and in an exported page."""

from markupsafe import Markup

from tensorshare.api.metrics.best import NOT_ENDED
from tensorshare.api.standings import Standings, text_of
from tensorshare.widgets import markup
from tensorshare.widgets.metric_charts import filled_curves, with_curves, worth_drawing
from tensorshare.widgets.parameter_chart import filled_parameters
from tensorshare.widgets.templates import Filled


def answer(standings: Standings) -> Markup:
    """Name the best row with its value, and say what was compared."""
    if not standings.ranked:
        return markup.words("No job has printed a metric yet. A line such as val_acc=0.93 is enough.")
    value, spread = standings.scores[0]
    figure = text_of(value) + ("" if spread is None else f" ± {spread:.2g}")
    best = "Best so far" if NOT_ENDED in standings.results.flaws else "Best"
    words = f"{best}: {standings.labels[0]}, with {standings.choice.metric} {figure}"
    return markup.headline(words) + markup.note(standings.ranked.note)


def result_charts(standings: Standings, picked: int | None = None, is_wide: bool = False) -> list[Filled]:
    """Return the curves and the picture of the parameters, as far as there are any.

    Args:
        picked: The position of a job that is to be drawn thick.
        is_wide: Whether to draw the curves of several metrics, and not only the chosen one's.
    """
    jobs = list(dict.fromkeys([*worth_drawing(standings), *([] if picked is None else [picked])]))
    metrics = with_curves(standings, jobs)[: None if is_wide else 1]
    curves = filled_curves(standings, jobs, metrics, "Curves", picked) if metrics else None
    return [chart for chart in (curves, filled_parameters(standings)) if chart]
