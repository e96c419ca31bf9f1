"""The form in which commands, a grid or a search space are typed."""

from collections.abc import Callable

import ipywidgets
from markupsafe import Markup

from tensorshare.api.drafts import Draft, parameters_of
from tensorshare.api.standings import text_of
from tensorshare.core.job import Job
from tensorshare.widgets import markup
from tensorshare.widgets.panel import labelled, row, set_visible

_COMMANDS = "python train.py\n\nOr paste several commands, one on each line."
_VALUES = "lr = 0.1, 0.01, 0.001\nseed = 0..2\n\nOr, to search:\nlr = loguniform(1e-4, 1)"
_LIMIT = "Jobs share a device only while none takes over this many times as long as it would alone."
_MODES = [("as its name says", ""), ("highest", "max"), ("lowest", "min")]
_MOST_SHOWN, _MOST_PARAMETERS = 5, 6


class SweepForm(ipywidgets.VBox):
    """Boxes for the commands and for the values to try. A search's own controls appear when they apply.

    Attributes:
        fields: The control for each field of `Draft`. The panel places the one for the limit.
    """

    def __init__(self, on_change: Callable[[object], None]) -> None:
        self.fields = {
            "commands": ipywidgets.Textarea(placeholder=_COMMANDS, rows=6, layout={"width": "auto"}),
            "values": ipywidgets.Textarea(placeholder=_VALUES, rows=6, layout={"width": "auto"}),
            "limit": ipywidgets.FloatText(step=0.05, tooltip=_LIMIT, **labelled("Slowdown limit", "175px")),
            "metric": ipywidgets.Text(
                placeholder="such as val_loss", **labelled("Search for the best", "290px")
            ),
            "mode": ipywidgets.Dropdown(options=_MODES, **labelled("which is")),
            "trials": ipywidgets.IntText(Draft().trials, **labelled("Trials", "120px")),
            "prune": ipywidgets.Checkbox(indent=False, **labelled("End poor trials early")),
        }
        for control in self.fields.values():
            control.observe(on_change, "value")
        boxes = [
            _captioned("Command", self.fields["commands"], "3 1 320px"),
            _captioned("Values to try (optional)", self.fields["values"], "2 1 260px"),
        ]
        self._search = row(*(self.fields[field] for field in ("metric", "mode", "trials", "prune")))
        set_visible(self._search, False)
        super().__init__([row(*boxes), self._search])

    def read(self) -> Draft:
        """Return what the form holds, and show a search's controls if that is one."""
        draft = Draft(**{field: control.value for field, control in self.fields.items()})
        set_visible(self._search, draft.is_search)
        return draft

    def fill(self, draft: Draft) -> None:
        """Put these contents into the form."""
        for field, value in draft._asdict().items():
            self.fields[field].value = value

    def as_html(self) -> Markup:
        """Return nothing, since a saved notebook would have the captions without their boxes."""
        return Markup()


def _captioned(caption: str, box: ipywidgets.Textarea, flex: str) -> ipywidgets.VBox:
    words = ipywidgets.HTML(markup.words(caption, bold=True))
    return ipywidgets.VBox([words, box], layout={"flex": flex, "overflow": "hidden"})


def preview_of(jobs: list[Job], is_search: bool) -> Markup:
    """Show the first of the typed jobs, with the parameters that they will have in the results."""
    if not jobs:
        return Markup()
    if is_search:
        count = markup.counted(len(jobs), "trial")
        return markup.words(
            Markup("<b>A search of {}</b>, such as {}").format(count, markup.code(jobs[0].line))
        )
    parameters = parameters_of(jobs)
    names = list(dict.fromkeys(name for own in parameters for name in own))[:_MOST_PARAMETERS]
    rows = [
        [*(text_of(own.get(name)) for name in names), markup.code(job.line)]
        for job, own in zip(jobs[:_MOST_SHOWN], parameters, strict=False)
    ]
    title = markup.counted(len(jobs)) + f", of which these are the first {len(rows)}" * (
        len(rows) < len(jobs)
    )
    return markup.words(title, bold=True) + markup.table([*names, "command"], rows)
