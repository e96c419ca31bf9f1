"""The rules that all tables share, and sacct's output after a spreadsheet."""

import io
from datetime import datetime

import pytest

import tensorshare as ts
from tensorshare.sheets.times import time_of
from tensorshare.workloads.load import read_arrivals

pytestmark = pytest.mark.filterwarnings("error")
TRACE = "arrival_s,duration_s,name\n0,600,a\n1200,86400,b\n1800,60,c\n"


def read(text, *arguments, **options):
    return ts.read_trace(io.StringIO(text), *arguments, **options).to_dict("list")


@pytest.mark.parametrize(
    "text",
    [
        "name;arrival_s;duration_s\na;1.200;86.400\n",
        "name\tarrival_s\tduration_s\na\t1.200\t86.400\n",
        "name,arrival_s,duration_s\na,1.200,86.400\nb,0,600\n",
    ],
)
def test_a_mark_that_may_be_for_thousands_needs_an_argument(text):
    with pytest.raises(ts.InputError, match=r"row 2: duration_s '86.400' is ambiguous.*decimal=\",\""):
        read(text)
    assert read(text, decimal=",")["duration_s"][0] == 86400
    assert read(text, decimal=".")["duration_s"][0] == 86.4


@pytest.mark.parametrize(
    ("text", "duration_s"),
    [
        ("arrival_s;duration_s\n0,5;86.400", 86400),
        ("arrival_s;duration_s\n0.5;86.400", 86.4),
        ("arrival_s;duration_s\n1.200.000;86.400", 86400),
        ("arrival_s;duration_s;max_slowdown\n0;86.400;1,125", 86400),
        ("arrival_s;duration_s;steps\n0;86.400;1.500", 86400),
        ("arrival_s;duration_s\n0;86 400 s", 86400),
        ('arrival_s,duration_s\n0.5,"86,400"', 86400),
        ("arrival_s,duration_s\n1.200,86.400", 86.4),
        ("arrival_s,duration_s\n0,86.412\n1,600", 86.412),
    ],
)
def test_the_other_numbers_settle_a_mark(text, duration_s):
    assert read(text)["duration_s"][0] == duration_s


def test_memory_with_a_point_for_thousands():
    def memory(**options):
        solo = io.StringIO("device;job;family;steps_per_s;memory_mib\ng;a;f;3;10.240\n")
        table = ts.read_measurements(solo, io.StringIO("device;job;partner;fits;slowdown"), **options)
        return table.solo[0].figures["memory_mib"]

    with pytest.raises(ts.InputError, match=r"memory_mib '10.240' is ambiguous.*decimal="):
        memory()
    assert memory(decimal=",") == 10240


@pytest.mark.parametrize(
    "text",
    [
        TRACE + ",87060,Total\n",
        TRACE + "3000,87060,Grand total\n1000,29020,Average\n",
        TRACE + "Total,87060,\nMax,86400,\n",
        TRACE.replace("1800", "1200,87000,Subtotal\n1800") + "3000,87060,Summe\n",
        TRACE.replace("name\n", "name\n3000,87060,TOTAL\n"),
        TRACE.replace("name\n", "name\n(s),(s),\n"),
        TRACE.replace("name\n", "name\n-,-,\n"),
        TRACE.replace("600", "\uff16\uff10\uff10\uff0e\uff10"),
        "```\n" + TRACE + "```\n",
        "sep=,\nsorted by,arrival_s\n" + TRACE,
        TRACE.replace(",c", ',"c'),
        "|arrival_s|duration_s|name|\n|---|---|---|\n|0|600|a|\n|1200|86400|b|\n|1800|60|c|\n",
    ],
)
def test_what_is_no_job_is_left_out(text):
    assert read(text) == read(TRACE)


def test_a_job_may_have_the_name_of_a_summary():
    assert read(TRACE + "1900,70,mean\n2000,86400,max\n2100,5,total loss\n")["name"][3:] == [
        "mean",
        "max",
        "total loss",
    ]
    with pytest.warns(UserWarning, match="row 5: 'Total for Ann' is left out"):
        assert read(TRACE + "3000,87060,Total for Ann\n") == read(TRACE)
    with pytest.warns(UserWarning, match="row 5: 'Total' is read as data") as warned:
        assert read(TRACE + "1900,70,Total\n")["name"][-1] == "Total"
    assert warned[0].filename == __file__


@pytest.mark.parametrize(
    "text",
    [
        TRACE.replace(",a", ',"a'),
        TRACE.replace(",a", ',"a').replace(",c", ',"c'),
        TRACE.replace(",a", ',"a').replace(",b", ',b"'),
        TRACE.replace(",a", ',"a') + "2000,60,d\n" * 20_000,
    ],
    ids=["one", "two", "a pair", "long"],
)
def test_a_stray_quote_never_swallows_rows(text):
    with pytest.raises(ts.InputError, match=r"row 2: a quote .* is not closed"):
        read(text)


def test_a_quoted_cell_may_have_several_lines():
    assert read(TRACE.replace(",a", ',"a,\nb" '))["name"] == ["a,\nb", "b", "c"]


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_another_encoding_needs_an_argument(tmp_path, encoding):
    (path := tmp_path / "trace.csv").write_text(TRACE.replace(",a", ",é"), encoding=encoding)
    with pytest.raises(ts.InputError, match=f'not UTF-8.*encoding="{encoding}"'):
        ts.read_trace(path)
    assert ts.read_trace(path, encoding=encoding).name.tolist() == ["é", "b", "c"]


@pytest.mark.parametrize("option", [{"decimal": ";"}, {"dayfirst": "yes"}, {"encoding": "klingon"}])
def test_a_wrong_setting_is_named(tmp_path, option):
    (tmp_path / "trace.csv").write_text(TRACE)
    with pytest.raises(ts.InputError, match=f"{next(iter(option))} must be"):
        ts.read_trace(tmp_path / "trace.csv", **option)


@pytest.mark.parametrize(
    "text",
    [
        "2026/01/05 13:30:00.000",
        "2026-01-05T14:30+01:00",
        "2026/1/5 13:30",
        "1/5/2026 13:30",
        "01/05/26 01:30 PM",
        "05.01.2026 13:30:00,000",
        "5 Jan 2026 13:30",
        "January 5, 2026, 1:30 pm",
        "46027.5625",
        "1767619800",
        "1767619800000",
    ],
)
def test_the_spellings_of_a_time(text):
    assert time_of(text) == datetime(2026, 1, 5, 13, 30)


@pytest.mark.parametrize(
    "text", ["1,5", "May", "13:30", "25/04/2026", "202-6-01-05 22:00", "05.010.26 04:00"]
)
def test_no_time_is_guessed_from_a_part_a_damaged_stamp_or_the_other_order(text):
    assert time_of(text, dayfirst=False) is None


SACCT = """\
JobID|State|Submit|ElapsedRaw|AllocTRES
1001|COMPLETED|2026-01-05T09:00:00|86400|cpu=8,gres/gpu=2
1002|FAILED|2026-01-05T09:20:00|100|cpu=4,gres/gpu=1
"""
JOBS = {"name": ["1001", "1002"], "duration_s": [86400, 100], "arrival_s": [0, 1200], "workers": [2, 1]}
SHEET = SACCT.replace("|", ";")
STEP = "1001.0;COMPLETED;2026-01-05T09:00:06;50;cpu=8,gres/gpu=2\n1002"
COMMAND = "$ sacct -P --format=User,JobID,State,Submit,ElapsedRaw,AllocTRES\n"
FORMS = {
    "ids with a point": SACCT.replace("1001", "1001.0").replace("1002", "1002.0"),
    "ids with two decimals": SHEET.replace("1001", "1001,00").replace("1002", "1002,00"),
    "thousands": SHEET.replace("100", "1.00", 2).replace("86400", "86.400"),
    "a step": SHEET.replace("1002", STEP),
    "a step that lost its point": SHEET.replace("1002", STEP.replace(".0", "")),
    "a step like its job": SHEET.replace("1001", "1001.0").replace("1002", STEP + ".0"),
    "upper case": SACCT.upper(),
    "under its command": COMMAND + SACCT + "[me@login ~]$\n",
    "under a title": "Jobs by JobID, January\n\n" + SACCT,
    "tabs": SACCT.replace("|", "\t"),
    "a total": SHEET + "Total;;;86500;\n",
    "US dates": SHEET.replace("2026-01-05T0", "1/5/2026 "),
    "German dates": SHEET.replace("2026-01-05T", "05.01.2026 "),
    "exports that overlap": SACCT.replace("FAILED", "RUNNING").replace("|100|", "|40|") + SACCT,
}


@pytest.mark.parametrize("text", FORMS.values(), ids=FORMS)
def test_sacct_as_people_save_it(text):
    assert read(text, "sacct") == JOBS


@pytest.mark.parametrize("separator", "|;\t")
def test_sacct_with_no_header_under_its_command(separator):
    header, _, rows = SACCT.partition("\n")
    assert read(COMMAND + rows.replace("|", separator), fields=header) == JOBS


def test_a_first_job_whose_name_has_an_option_is_not_taken_for_the_command():
    rows = "1001|train --lr 1|2026-01-05T09:00:00|60|cpu=8,gres/gpu=2\n"
    assert read(rows, fields="JobID,JobName,Submit,ElapsedRaw,AllocTRES")["name"] == ["1001 train --lr 1"]


def test_sacct_with_a_job_that_ran_twice_or_with_steps_alone():
    again = SHEET.replace("COMPLETED", "REQUEUED").replace("1002", "1001")
    assert read(again, "sacct")["duration_s"] == [86400, 100]
    with pytest.raises(ts.InputError, match="only steps of jobs"):
        read(SACCT.replace("1001", "1.batch").replace("1002", "1.1"), "sacct")


def test_sacct_whose_dates_could_be_in_either_order():
    text = SHEET.replace("2026-01-05T09:00", "1/5/2026 9:00").replace("2026-01-05T09:20", "2/5/2026 9:00")
    with pytest.raises(ts.InputError, match=r"row 2: .* ambiguous. Give dayfirst="):
        read(text, "sacct")
    assert read(text, "sacct", dayfirst=True)["arrival_s"] == [0, 86400]
    assert read(text, "sacct", dayfirst=False)["arrival_s"] == [0, 31 * 86400]
    assert read(text.replace("2/5/", "13/5/"), "sacct")["arrival_s"] == [0, 12 * 86400]


@pytest.mark.parametrize(
    "text",
    [
        "Requests, Monday\n\narrival_s\n0.5\n2\n",
        "$ python export.py --columns id,arrival_s\nid\tarrival_s\n1\t2\n2\t0.5\n",
        "id;Arrival (s)\n1;0,5\n2;2\nTotal;2,5\n",
        "arrival_s\n0,5\n2\n",
        "0.5\n2\n",
    ],
)
def test_arrivals_as_people_save_them(tmp_path, text):
    (tmp_path / "arrivals.csv").write_text(text)
    assert read_arrivals(tmp_path / "arrivals.csv") == [0.5, 2]


@pytest.mark.parametrize(
    ("text", "cause"),
    [("id;arrival_s\n1;1.200\n", "line 2: .* ambiguous"), ('arrival_s,note\n1,"a\n2,b\n', "not closed")],
)
def test_arrivals_in_doubt_are_refused(tmp_path, text, cause):
    (tmp_path / "arrivals.csv").write_text(text)
    with pytest.raises(ts.InputError, match=cause):
        ts.workloads.service(ts.Objective(latency_s=0.05), tmp_path / "arrivals.csv")
