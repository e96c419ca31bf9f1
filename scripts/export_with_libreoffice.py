"""Have LibreOffice Calc export the tables in tests/data/libreoffice, in a US and a German locale.

It needs `soffice` on the path, as from Debian's libreoffice-calc. The tests need only the exported files.
The cells hold values and formats. How a number, a date or a truth value is spelt is LibreOffice's doing.
"""

import subprocess
import tempfile
from datetime import datetime, timedelta
from pathlib import Path
from typing import NamedTuple
from xml.sax.saxutils import escape

FOLDER = Path(__file__).parents[1] / "tests" / "data" / "libreoffice"
SEPARATORS = {"en-US": ",", "de-DE": ";"}
START = datetime(2026, 1, 5)


class Percent(float):
    """A share, which the sheet shows as a percentage."""


class Sum(NamedTuple):
    """A formula that sums a range of cells, such as "C4:C6"."""

    cells: str


BUSY = [(0.7, 0.05), (0.65, 0.1), (0.2, 0.8), (0.1, 0.9), (0.0, 1.0), (0.35, 0.4)]
SHEETS = {
    "trace": [
        ["Jobs of week 2"],
        [],
        ["Name", "Arrival (s)", "Duration (s)", "Workers"],
        ["résumé, large", 0, 86_400, 1],
        ["b; small", 1_200, 600, 2],
        ["c", 7_200, 3_600, 1],
        ["Total", None, Sum("C4:C6"), Sum("D4:D6")],
    ],
    "solo": [
        ["device", "job", "family", "steps_per_s", "gpu_util_pct", "memory_mib"],
        ["a100", "resnet", "cnn", 24.5, Percent(0.62), 10_240],
        ["a100", "lstm", "rnn", 1_250.5, Percent(0.3), 812],
    ],
    "pairs": [
        ["device", "job", "partner", "fits", "slowdown"],
        ["a100", "resnet", "lstm", True, 1.125],
        ["a100", "lstm", "resnet", True, 1.3],
        ["a100", "resnet", "resnet", False, None],
    ],
    "gpu_log": [
        ["timestamp", "index", "utilization.gpu [%]", "memory.used [MiB]"],
        *(
            [START + timedelta(hours=hour), gpu, Percent(share), (1_312, 20_480)[gpu]]
            for hour, shares in enumerate(BUSY)
            for gpu, share in enumerate(shares)
        ),
        ["Total", None, None, Sum("D2:D13")],
    ],
    "wide": [
        ["Time", "Hour", "train", "serve", "GPU Total"],
        *(
            [START + timedelta(hours=hour), hour, *map(Percent, shares), Percent(sum(shares))]
            for hour, shares in enumerate(BUSY)
        ),
    ],
    "arrivals": [["Requests"], ["arrival_s"], [0.25], [1.5], [1_200.75]],
}
# LibreOffice imports this as a user would have it do, and so takes the ids for numbers where it can.
SACCT = """\
JobID|JobName|State|Submit|Elapsed|AllocTRES
1001|train|COMPLETED|2026-01-05T09:00:00|1-00:00:00|billing=8,cpu=8,gres/gpu=2
1001.batch|batch|COMPLETED|2026-01-05T09:00:05|1-00:00:00|cpu=8,gres/gpu=2
1001.0|python|COMPLETED|2026-01-05T09:00:06|23:59:00|cpu=8,gres/gpu=2
1002|prepare|COMPLETED|2026-01-05T09:10:00|00:00:30|billing=1,cpu=1
1003|evaluate|FAILED|2026-01-05T09:20:00|00:01:40|billing=4,cpu=4,gres/gpu=1
"""

_NAMESPACES = " ".join(
    f'xmlns:{prefix}="urn:oasis:names:tc:opendocument:xmlns:{name}"'
    for prefix, name in {
        **{prefix: f"{prefix}:1.0" for prefix in ("office", "table", "text", "style")},
        **{"number": "datastyle:1.0", "of": "of:1.2"},
    }.items()
)
_NUMBER = '<number:number number:decimal-places="{}" number:min-decimal-places="0" {}/>'
_GROUPED = 'number:min-integer-digits="1" number:grouping="true"'
_TEXT = "<number:text>{}</number:text>"
_FORMATS = {
    "whole": ("number-style", "", _NUMBER.format(0, _GROUPED)),
    "real": ("number-style", "", _NUMBER.format(3, _GROUPED)),
    "percent": ("percentage-style", "", _NUMBER.format(0, _GROUPED) + _TEXT.format("%")),
    "truth": ("boolean-style", "", "<number:boolean/>"),
    # With these attributes, the locale's own format replaces the one that is spelt out.
    "time": (
        "date-style",
        'number:automatic-order="true" number:format-source="language"',
        f"<number:month/>{_TEXT.format('/')}<number:day/>{_TEXT.format('/')}<number:year/>"
        f"{_TEXT.format(' ')}<number:hours/>{_TEXT.format(':')}<number:minutes/>",
    ),
}
_SETTINGS = """<?xml version="1.0"?><oor:items xmlns:oor="http://openoffice.org/2001/registry">
<item oor:path="/org.openoffice.Setup/L10N"><prop oor:name="ooSetupSystemLocale"><value>{}</value></prop>
</item></oor:items>"""


def cell(value: object) -> str:
    """Return a value as a cell of an OpenDocument table."""
    match value:
        case None:
            return "<table:table-cell/>"
        case str():
            return f"<table:table-cell><text:p>{escape(value)}</text:p></table:table-cell>"
        case Sum(cells):
            style, holds = "whole", f'table:formula="of:=SUM([.{cells.replace(":", ":.")}])"'
        case bool():
            style, holds = "truth", f'office:value-type="boolean" office:boolean-value="{str(value).lower()}"'
        case datetime():
            style, holds = "time", f'office:value-type="date" office:date-value="{value.isoformat()}"'
        case _:
            style = {Percent: "percent", int: "whole", float: "real"}[type(value)]
            holds = f'office:value-type="float" office:value="{value}"'
    return f'<table:table-cell table:style-name="{style}" {holds}/>'


def document(rows: list[list[object]]) -> str:
    """Return rows as a flat OpenDocument spreadsheet."""
    styles = "".join(
        f'<number:{tag} style:name="{name}-format" {attributes}>{parts}</number:{tag}>'
        f'<style:style style:name="{name}" style:family="table-cell" style:data-style-name="{name}-format"/>'
        for name, (tag, attributes, parts) in _FORMATS.items()
    )
    table = "".join(f"<table:table-row>{''.join(map(cell, row or [None]))}</table:table-row>" for row in rows)
    return (
        f'<?xml version="1.0" encoding="UTF-8"?><office:document {_NAMESPACES} office:version="1.2" '
        'office:mimetype="application/vnd.oasis.opendocument.spreadsheet">'
        f"<office:automatic-styles>{styles}</office:automatic-styles><office:body><office:spreadsheet>"
        f"<table:table>{table}</table:table></office:spreadsheet></office:body></office:document>"
    )


def export(locale: str, scratch: Path) -> None:
    """Export every table as CSV, from a fresh profile that is set to `locale`."""
    (scratch / "user").mkdir()
    (scratch / "user" / "registrymodifications.xcu").write_text(_SETTINGS.format(locale))
    for name, rows in SHEETS.items():
        (scratch / f"{name}.fods").write_text(document(rows), encoding="utf-8")
    (scratch / "sacct.csv").write_text(SACCT)
    # The options are the separator, the quote and the character set, of which 76 is UTF-8.
    saving = f"csv:Text - txt - csv (StarCalc):{ord(SEPARATORS[locale])},34,76"
    office = ["soffice", f"-env:UserInstallation={scratch.as_uri()}", "--headless"]
    convert = ["--convert-to", saving, "--outdir", str(FOLDER / locale)]
    subprocess.run([*office, *convert, *map(str, sorted(scratch.glob("*.fods")))], check=True)
    opening = "--infilter=CSV:124,34,76,1,,0,false,true"  # The last option detects dates and times.
    subprocess.run([*office, opening, *convert, str(scratch / "sacct.csv")], check=True)


if __name__ == "__main__":
    for each in SEPARATORS:
        with tempfile.TemporaryDirectory() as folder:
            export(each, Path(folder))
