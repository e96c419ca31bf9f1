"""Builders of the panels' HTML. They escape whatever is not `Markup`.

JupyterLab's HTML export drops every style, and shows most tags as text. So these builders use only the tags
that it keeps: div, span, pre, b, table, tr and td.
"""

from collections.abc import Callable, Iterable, Sequence

from markupsafe import Markup, escape

from tensorshare.widgets.drawing import BLUE, ORANGE

_CELL = '<td{} style="text-align:left;padding:2px 14px 2px 0;max-width:32em;white-space:{}">{}</td>'
# Only cells of more characters than this wrap. Otherwise one long name would break every word beside it.
_SHORT = 16


def words(text: object, bold: bool = False) -> Markup:
    """Return a paragraph of text."""
    return _block(_bold(text) if bold else text, "margin:4px 0")


def warning(text: object) -> Markup:
    """Return the text in an orange box, which screen readers announce as an alert."""
    style = f"margin:4px 0;padding:4px 10px;border-left:4px solid {ORANGE};background:{ORANGE}22"
    return Markup('<div role="alert">{}</div>').format(_block(text, style))


def log(text: str) -> Markup:
    """Return a job's output in a framed, monospaced block."""
    font = "font-family:var(--jp-code-font-family,monospace);font-size:12px"
    lines = Markup('<pre style="all:unset">{}</pre>').format(text)
    return _block(lines, f"{font};padding:6px;border:1px solid #8886")


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Markup:
    """Return a table in which only the long cells wrap."""

    def line(cells: Sequence[object], role: str = "", shown: Callable[[object], Markup] = escape) -> str:
        wraps = ("pre" if len(str(cell)) <= _SHORT else "pre-wrap;min-width:9em" for cell in cells)
        inner = "".join(
            _CELL.format(role, wrap, shown(cell)) for wrap, cell in zip(wraps, cells, strict=True)
        )
        return f'<tr style="border-bottom:1px solid #8884">{inner}</tr>'

    lines = Markup("".join([line(header, ' role="columnheader"', _bold), *map(line, rows)]))
    return _block(
        Markup('<table style="border-collapse:collapse">{}</table>').format(lines),
        "margin:4px 0;overflow-x:auto",
    )


def bar(parts: Sequence[tuple[float, str]], label: str) -> Markup:
    """Return a stacked bar followed by a label. Each part, from the left, is a share and its colour."""
    filled = Markup().join(
        Markup('<span style="width:{:.0%};background:{}"></span>').format(min(1.0, max(0.0, share)), colour)
        for share, colour in parts
    )
    box = "display:inline-flex;width:80px;height:10px;margin-right:6px;background:#8883"
    return Markup('<span style="white-space:nowrap"><span style="{}">{}</span>{}</span>').format(
        box, filled, label
    )


def progress(done: float, total: float, label: str) -> Markup:
    """Return a bar that is filled to `done / total`, followed by a label."""
    return bar([(done / total, BLUE)], label)


def duration(seconds: float) -> str:
    """Format a time as "45 s", "2 min 5 s" or "1 h 30 min", and NaN as "-"."""
    if seconds != seconds:  # Only NaN differs from itself.
        return "-"
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60:,} h {minutes % 60} min"
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"


def _bold(text: object) -> Markup:
    return Markup("<b>{}</b>").format(text)


def _block(inner: object, style: str) -> Markup:
    # The classes keep MathJax from reading a name such as $LR_$SEED as a formula.
    common = "white-space:pre-wrap;overflow-wrap:anywhere;line-height:1.45"
    return Markup('<div class="tex2jax_ignore mathjax_ignore" style="{};{}">{}</div>').format(
        common, style, inner
    )
