"""nvidia-smi's logs, as people save them."""

import io

import pandas as pd
import pytest

import tensorshare as ts

FIELDS = "timestamp,index,utilization.gpu,memory.used"
HEADER = "timestamp, index, utilization.gpu [%], memory.used [MiB]\n"
POLLS = [
    f"2026/04/05 16:06:{5 * poll:02}.780, 0, {10 * poll} %, 1541 MiB\n"
    f"2026/04/05 16:06:{5 * poll:02}.783, 1, {90 - poll} %, 20 MiB\n"
    for poll in range(3)
]
ROWS = "".join(POLLS)
LOG = HEADER + ROWS
CLEAN = {"GPU 0": [0, 10, 20], "GPU 1": [90, 89, 88]}
FORMS = {
    "as printed": (LOG, {}),
    "no units": (LOG.replace(" %", "").replace(" MiB", ""), {}),
    "no header": (ROWS, {"fields": f"--query-gpu={FIELDS}"}),
    "a header and the fields": (LOG, {"fields": FIELDS.split(",")}),
    "a header for each poll": ("".join(HEADER + poll for poll in POLLS), {}),
    "from a spreadsheet": ("\ufeff" + LOG.replace(", ", ";").replace("\n", ";\r\n").replace("/", "-"), {}),
    "under its command": (f"$ nvidia-smi --query-gpu={FIELDS} --format=csv\n\n{LOG}", {}),
    "cut in a line": (LOG + "2026/04/05 16:06:15.7", {}),
    "cut in the last cell": (LOG + "2026/04/05 16:06:15.780, 0, 30 %, 15", {}),
    "cut in a quoted cell": (LOG + '2026/04/05 16:06:15.780, 0, 30 %, "1,54', {}),
    "a quoted cell above the last": (LOG.replace("1541 MiB", '"1,541"').replace(" MiB", "").rstrip(), {}),
    "cut, then a new log": (HEADER + POLLS[0] + POLLS[1][:31] + HEADER + POLLS[1] + POLLS[2], {}),
    "cut in a stamp, then a new log": (HEADER + POLLS[0] + "2026/04/0" + HEADER + POLLS[1] + POLLS[2], {}),
    "cut, then more rows": (HEADER + POLLS[0] + POLLS[1][:38] + POLLS[1] + POLLS[2], {}),
    "cut in a stamp, then more rows": (HEADER + POLLS[0] + POLLS[1][:15] + POLLS[1] + POLLS[2], {}),
    "US dates": (LOG.replace("2026/04/05", "4/5/2026"), {"dayfirst": False}),
    "dates that show their order": (LOG.replace("2026/04/05", "25/04/2026"), {}),
    "German dates": (LOG.replace("2026/04/05", "05.04.2026"), {}),
    "thousands": (LOG.replace(", ", ";").replace(" %", "%").replace("1541 MiB", "1,541"), {}),
    "German thousands": (LOG.replace(", ", ";").replace("1541", "1.541"), {}),
    "a total": (LOG + "Total, 3, 297 %, 4683 MiB\n", {}),
    "other columns": (LOG.replace("\n", ", 16, 180\n").replace("16, 180", "Hour, GPU Total", 1), {}),
    "no last newline": (LOG.rstrip(), {}),
    "no index": (LOG.replace(" index,", "").replace(", 0,", ",").replace(", 1,", ","), {}),
    "no times": (ROWS, {"fields": "other,index,utilization.gpu,memory.used"}),
    "neither": (ROWS, {"fields": "other,another,utilization.gpu,memory.used", "gpus": 2}),
}


def read(text, **options):
    return ts.read_gpu_log(io.StringIO(text), **options)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("text", "options"), FORMS.values(), ids=FORMS)
def test_every_form_gives_the_clean_logs_series(text, options):
    assert read(text, **options).to_dict("list") == CLEAN
    assert read(text, field="memory.used", **options).iloc[-1].tolist() == [1541, 20]


def test_what_is_not_available_is_missing_and_what_is_left_out_is_said():
    assert read(LOG.replace("89 %", "[N/A]"))["GPU 1"].isna().tolist() == [False, True, False]
    with pytest.warns(UserWarning, match="no memory.used for GPU 1"):
        assert list(read(LOG.replace("20 MiB", "[Not Supported]"), field="memory.used")) == ["GPU 0"]
    with pytest.warns(UserWarning, match="left out: 4"):
        series = read(HEADER + POLLS[0] + "Unable to determine the device handle\n" + POLLS[1] + POLLS[2])
    assert series.to_dict("list") == CLEAN
    assert series.index[1] == pd.Timestamp("2026-04-05 16:06:05.780")


@pytest.mark.parametrize("order", ["as printed", "newest first", "by GPU"])
def test_times_that_excel_cut_to_minutes_and_seconds_are_counted_through_the_hours(order):
    rows = [f"{(50 + 20 * n) % 60}:05.8,{gpu},{10 * n + gpu} %,20 MiB\n" for n in range(7) for gpu in (0, 1)]
    rows = {"as printed": rows, "newest first": rows[::-1], "by GPU": rows[::2] + rows[1::2]}[order]
    text = HEADER + "".join(rows)
    with pytest.warns(UserWarning, match="no date or hour.* the format yyyy-mm-dd hh:mm:ss.000"):
        series = read(text)
    assert series.index.total_seconds().tolist() == [1200 * n for n in range(7)]
    assert series.to_dict("list") == {f"GPU {gpu}": list(range(gpu, 70, 10)) for gpu in (0, 1)}
    with pytest.warns(UserWarning, match="no date"), pytest.raises(ts.InputError, match='align="start"'):
        ts.read_gpu_log({"a": io.StringIO(text), "b": io.StringIO(LOG)})
    with pytest.warns(UserWarning, match="no date"):
        assert (
            len(ts.read_gpu_log({"a": io.StringIO(text), "b": io.StringIO(LOG)}, align="start").columns) == 4
        )


def test_a_log_from_powershell(tmp_path):
    (tmp_path / "gpus.csv").write_text(LOG, encoding="utf-16", newline="\r\n")
    with pytest.raises(ts.InputError, match='encoding="utf-16" from PowerShell'):
        ts.read_gpu_log(tmp_path / "gpus.csv")
    assert ts.read_gpu_log(tmp_path / "gpus.csv", encoding="utf-16").to_dict("list") == CLEAN


def test_a_log_appended_in_the_middle_of_a_poll_starts_again_at_the_first_gpu():
    text = POLLS[0] + POLLS[1][:-8] + POLLS[2]
    series = read(text, fields="timestamp,other,utilization.gpu,memory.used", gpus=2)
    assert series.iloc[-1].to_dict() == {"GPU 0": 20, "GPU 1": 88}


def test_several_logs_line_up_by_the_clock_or_by_their_starts(tmp_path):
    def saved(name, start_s):
        rows = (f"2026/04/05 16:00:{start_s + 2 * n:06.3f}, {n} %\n" for n in range(4))
        (tmp_path / name).write_text("timestamp, utilization.gpu [%]\n" + "".join(rows))
        return tmp_path / name

    a, b, late = saved("a.csv", 0), saved("b.csv", 1.8), saved("late.csv", 40)
    assert ts.read_gpu_log([a, b]).to_dict("list") == {"a": [1, 2, 3], "b": [0, 1, 2]}
    with pytest.raises(ts.InputError, match="share no stretch"):
        ts.read_gpu_log([a, late])
    series = ts.read_gpu_log({"x": a, "y": late}, align="start")
    assert series.to_dict("list") == {"x": [0, 1, 2, 3], "y": [0, 1, 2, 3]}
    with pytest.warns(UserWarning, match="cover 8 seconds"):
        assert ts.pack(series).summary()["gpus"] == 1


@pytest.mark.parametrize(
    ("text", "fields", "cause"),
    [
        ("", None, "is empty"),
        (HEADER, None, "a header and no readings"),
        (ROWS, None, "give what followed --query-gpu"),
        (ROWS, "timestamp,utilization.gpu", "row 1: 4 cells for 2 fields"),
        (ROWS, "timestamp,index,memory.used,utilization.gpu", "row 1: .* not '1541 MiB'"),
        (LOG.replace("2026/04/05", "05/04/2026"), None, "row 2: .* is ambiguous. Give dayfirst="),
        (LOG.replace("2026/04/05", "today"), None, "row 2: timestamp must be"),
        (LOG.replace("2026/04/05 ", ""), None, "row 2: timestamp must be .* give the column the format"),
        (LOG.replace(" %", "").replace("90", "900"), None, "row 3: .* from 0 to 100"),
        (LOG + ROWS.replace("90 %", "5 %"), None, "row 9: a second reading"),
        (ROWS.replace("05.783", "02.000"), "timestamp,other,utilization.gpu,memory.used", "gpus="),
        (
            LOG.replace(" %", "").replace("utilization.gpu", "power.draw"),
            FIELDS[:15],
            "fields: missing column 'utilization.gpu'",
        ),
    ],
)
def test_a_log_that_cannot_be_read_says_why(text, fields, cause):
    with pytest.raises(ts.InputError, match=cause):
        read(text, fields=fields)
