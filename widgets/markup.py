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


def headline(text: object) -> Markup:
    """Return a view's answer, in large type."""
    return _block(_bold(text), "margin:8px 0 2px;font-size:1.3em")


def note(text: object) -> Markup:
    """Return a remark in fainter type, or nothing if there is no text."""
    return _block(text, "margin:2px 0;opacity:0.75") if text else Markup()


def listed(names: Sequence[str], most: int = 4) -> str:
    """Join the first few names, and count the others."""
    return "; ".join(names[:most]) + f"; and {len(names) - most:,} more" * (len(names) > most)


def counted(count: int, noun: str = "job") -> str:
    """Return a number with its noun, as "1 job" or "2 jobs"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def warning(text: object) -> Markup:
    """Return the text in an orange box, which screen readers announce as an alert."""
    style = f"margin:4px 0;padding:4px 10px;border-left:4px solid {ORANGE};background:{ORANGE}22"
    return Markup('<div role="alert">{}</div>').format(_block(text, style))


def log(text: str) -> Markup:
    """Return a job's output in a framed, monospaced block."""
    font = "font-family:var(--jp-code-font-family,monospace);font-size:12px"
    lines = Markup('<pre style="all:unset">{}</pre>').format(text)
    # A reversed column starts out scrolled to its end.
    scrolls = "max-height:170px;overflow-y:auto;display:flex;flex-direction:column-reverse"
    return _block(lines, f"{font};padding:6px;border:1px solid #8886;{scrolls}")


def code(text: str) -> Markup:
    """Return a command or a path, which one click selects for copying."""
    style = "font-family:var(--jp-code-font-family,monospace);font-size:12px;user-select:all"
    return Markup('<span style="{}">{}</span>').format(style, text)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Markup:
    """Return a table in which only the long cells wrap."""

    def line(cells: Sequence[object], role: str = "", shown: Callable[[object], Markup] = escape) -> str:
        wraps = map(_wrapping, cells)
        inner = "".join(
            _CELL.format(role, wrap, shown(cell)) for wrap, cell in zip(wraps, cells, strict=True)
        )
        return f'<tr style="border-bottom:1px solid #8884">{inner}</tr>'

    lines = Markup("".join([line(header, ' role="columnheader"', _bold), *map(line, rows)]))
    return _block(
        Markup('<table style="border-collapse:collapse">{}</table>').format(lines),
        "margin:4px 0;overflow-x:auto",
    )


def _wrapping(cell: object) -> str:
    if isinstance(cell, _Bar):
        return "normal"
    return "pre" if len(str(cell)) <= _SHORT else "pre-wrap;min-width:9em"


class _Bar(Markup):
    """A bar with its label, which a narrow table puts one above the other."""


def bar(parts: Sequence[tuple[float, str]], label: str, width: int = 56) -> Markup:
    """Return a stacked bar, and a label beside or below it. Each part is a share and its colour."""
    filled = Markup().join(
        Markup('<span style="width:{:.0%};background:{}"></span>').format(min(1.0, max(0.0, share)), colour)
        for share, colour in parts
    )
    box = f"display:inline-flex;width:{width}px;height:10px;margin-right:6px;background:#8883"
    both = '<span style="{}">{}</span><span style="display:inline-block;white-space:nowrap">{}</span>'
    return _Bar(both).format(box, filled, label)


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
