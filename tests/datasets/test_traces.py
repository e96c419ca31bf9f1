import io

import pandas as pd
import pytest

import tensorshare as ts


def read(text, *arguments, **options):
    return ts.read_trace(io.StringIO(text), *arguments, **options).to_dict("list")


PLAIN = "job,steps,arrival_s,workers\nnet,1500,0,1\nlstm,20,12.5,4\n"
EXPECTED = {"job": ["net", "lstm"], "steps": [1500, 20], "arrival_s": [0, 12.5], "workers": [1, 4]}


@pytest.mark.parametrize(
    "text",
    [
        PLAIN,
        "\ufeffJob;Steps;Arrival s;Workers\r\n\r\nnet;1.500;0;\r\nlstm;20;12,5;4\r\n",
        PLAIN.replace("1500", '"1,500"'),
    ],
)
def test_a_plain_trace_as_people_save_it(text):
    assert read(text) == EXPECTED


def test_gavels_layouts(tmp_path):
    lines = ["net\tcd x && run\t-n\t1\t1500\t0.000\t1", "lstm\trun\tdir\t-n\t1\t20\t4\t1.0\t-1.0\t12.5"]
    (tmp_path / "a.trace").write_text("\n".join(lines) + "\n\n")
    assert ts.read_trace(tmp_path / "a.trace").to_dict("list") == EXPECTED
    with pytest.raises(ts.InputError, match="row 2: steps must be a whole number"):
        read("\n".join(lines).replace("\t20\t", "\tmany\t"), "gavel")
    with pytest.raises(ts.InputError, match="row 1: a Gavel trace has"):
        read(PLAIN, "gavel")


def test_itp():
    trace = read("job_id,submission_time,duration,num_gpu\nab-1,226,604,16\n", "itp")
    assert trace == {"name": ["ab-1"], "duration_s": [604], "arrival_s": [226], "workers": [16]}


FIELDS = "JobID,State,Submit,Start,End,ElapsedRaw,AllocTRES,JobName"
SACCT = """\
8|RUNNING|2025-01-01T00:01:00|2025-01-01T00:02:00|Unknown|50|cpu=8,gres/gpu:a100=2,gres/gpu=2,mem=9G|a|"b
8.batch|RUNNING|2025-01-01T00:02:00|2025-01-01T00:02:00|Unknown|50|cpu=8,gres/gpu=2|batch
7_1|FAILED|2025-01-01T00:00:00|2025-01-01T00:00:30|2025-01-02T01:00:31|90001|gres/gpu:v100=1,gres/gpumem=16G|x
9|COMPLETED|2024-12-31T00:00:00|2025-01-01T00:00:00|2025-01-01T00:00:09|9|cpu=1|no gpu
10|PENDING|2025-01-01T00:00:00|Unknown|Unknown|0||waits
"""
FROM_SACCT = {"name": ["7_1 x", '8 a|"b'], "duration_s": [90001, 50], "arrival_s": [0, 60], "workers": [1, 2]}
HEADER = FIELDS.replace(",", "|") + "\n"


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (SACCT, {"fields": FIELDS}),
        (SACCT, {"fields": FIELDS.lower().replace("jobname", "jobname%40").split(",")}),
        (HEADER + SACCT, {"format": "sacct"}),
        (HEADER + SACCT, {"fields": FIELDS}),
        ((HEADER + SACCT).replace("\n", "|\r\n"), {"format": "sacct"}),
        (
            SACCT.replace("|50|", "|00:50|").replace("90001", "1-01:00:01"),
            {"fields": FIELDS.replace("Raw", "")},
        ),
    ],
)
def test_sacct_gives_the_jobs_that_held_a_gpu_once_each(text, options):
    trace = ts.read_trace(io.StringIO(text), **options)
    assert trace.to_dict("list") == FROM_SACCT
    assert "2 jobs left out" in trace.attrs["origin"]


def test_sacct_after_a_banner_or_saved_by_a_spreadsheet():
    text = 'Welcome\nJobID,Submit,ElapsedRaw,AllocTRES\n5,2025-01-01 00:00:00,100,"cpu=2,gres/gpu=1"\n,,,\n'
    assert read(text, "sacct")["duration_s"] == [100]
    with pytest.raises(ts.InputError, match=r"row 3: elapsedraw '1\.000' is ambiguous"):
        read(text.replace(",100,", ",1.000,"), "sacct")


def test_sacct_in_fixed_columns():
    text = """\
JobID     Submit                 Elapsed  AllocTRES
--------- ------------------- ---------- ----------
5         2025-01-01T00:00:00   00:01:40 gres/gpu=1
"""
    assert read(text, "sacct")["duration_s"] == [100]
    with pytest.raises(ts.InputError, match=r"row 3: sacct has cut 'billing=3\+' short"):
        read(text.replace("gres/gpu=1", "billing=3+"), "sacct")


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (SACCT, {"format": "sacct"}, "If there is no header, give fields="),
        (SACCT, {"fields": "JobID,Submit,Elapsed,AllocTRES"}, "row 1: 9 fields, where 4"),
        (SACCT.replace("2025-01-01T00:01:00", "soon"), {"fields": FIELDS}, "row 1: submit is 'soon'"),
        (PLAIN, {"format": "json"}, "Unknown format"),
        (PLAIN.replace("arrival_s", "when"), {}, "missing column 'arrival_s'"),
        (PLAIN.replace("12.5", "-1"), {}, "row 3: arrival_s must be seconds from 0"),
        (PLAIN.replace("12.5", ""), {}, "row 3: arrival_s must be"),
        (PLAIN.replace("1500", "0"), {}, "row 2: steps must be a whole number"),
        (PLAIN.replace("1500", "1e30"), {}, "row 2: steps must be a whole number"),
        (PLAIN.replace("1500", ""), {}, "row 2: a job needs its length"),
        ("arrival_s,duration_s,max_slowdown\n0,5,0.3\n", {}, "row 2: max_slowdown must be at least 1"),
    ],
)
def test_an_error_names_the_cause(text, options, message):
    with pytest.raises(ts.InputError, match=message):
        read(text, **options)


def test_a_synthetic_trace_is_seeded_labelled_and_of_the_load_asked_for():
    trace = ts.synthetic_trace(20_000, load=6, median_s=100)
    pd.testing.assert_frame_equal(trace, ts.synthetic_trace(20_000, load=6, median_s=100))
    assert not trace.equals(ts.synthetic_trace(20_000, load=6, median_s=100, seed=1))
    assert "synthetic" in trace.attrs["origin"]
    assert trace.duration_s.sum() / trace.arrival_s.max() == pytest.approx(6, rel=0.1)
    assert trace.duration_s.median() == pytest.approx(100, rel=0.05)
