"""Tables with a column for each job, as people keep them."""

import io

import pandas as pd
import pytest

import tensorshare as ts

pytestmark = pytest.mark.filterwarnings("error")
JOBS = {"a": [70, 60, 20, 10, 0, 35], "b": [5, 10, 80, 90, 100, 40]}
CLEAN = pd.DataFrame(JOBS)
HOURS = pd.date_range("2026-01-05 21:00", periods=6, freq="h")
US = [f"1/{time.day}/2026 {time.hour}:00" for time in HOURS]
TIMED = CLEAN.assign(time=HOURS.astype(str))
FORMS = {
    "US dates as the index": CLEAN.set_axis(US),
    "US dates in a column": CLEAN.assign(when=US),
    "German dates": CLEAN.assign(Zeit=HOURS.strftime("%d.%m.%Y %H:%M")),
    "a date and a time": CLEAN.assign(Date=HOURS.strftime("%Y-%m-%d"), Time=HOURS.strftime("%I:%M %p")),
    "a time of day": CLEAN.assign(Time=HOURS.strftime("%H:%M")),
    "an hour": CLEAN.assign(Hour=HOURS.hour),
    "an hour as the index": CLEAN.set_axis(pd.Index(range(6), name="Hour")),
    "a day and an hour": CLEAN.assign(Day=HOURS.day, Hour=HOURS.hour),
    "seconds": CLEAN.assign(time_s=range(0, 6 * 3600, 3600)),
    "a total": TIMED.assign(Total=CLEAN.sum(axis=1), Average=CLEAN.mean(axis=1)),
    "a capped total": TIMED.assign(**{"GPU Total": 100}),
    "a row of totals": pd.concat([TIMED, pd.DataFrame([{"time": "Total", **CLEAN.sum()}])]),
    "percent signs": TIMED.assign(a=[f"{value},0 %" for value in JOBS["a"]]),
}


@pytest.mark.parametrize("frame", FORMS.values(), ids=FORMS)
def test_only_the_jobs_are_packed_and_their_hours_are_known(frame):
    with pytest.warns(UserWarning, match="cover 6 hours, which is less than a day"):
        assert ts.pack(frame).series.to_dict("list") == JOBS


@pytest.mark.parametrize("frame", FORMS.values(), ids=FORMS)
def test_a_file_reads_as_its_frame_does(frame):
    text = "Load of the week\n\n" + frame.to_csv(sep=";", index=frame.index.name or frame.index[0] != 0)
    series = ts.read_gpu_log(io.StringIO(text), dayfirst=False)
    assert series.to_dict("list") == JOBS
    with pytest.warns(UserWarning, match="cover 6 hours"):
        ts.pack(series)


def test_what_is_left_out_is_said_and_a_doubtful_total_is_kept():
    assert "sums up the other columns: 'Total'" in repr(ts.pack(CLEAN.assign(Total=CLEAN.sum(axis=1))))
    assert list(ts.pack(CLEAN.assign(mean=3, **{"total loss": 1})).series) == [*JOBS, "mean", "total loss"]
    with pytest.warns(UserWarning, match="'total' counts as a job"):
        assert list(ts.pack(CLEAN.assign(total=3)).series) == [*JOBS, "total"]


def test_a_files_column_of_remarks_is_left_out():
    with pytest.warns(UserWarning, match="'Remarks' holds words"):
        series = ts.read_gpu_log(io.StringIO(TIMED.assign(Remarks="checked").to_csv()))
    assert series.to_dict("list") == JOBS


def test_paths_serve_for_series_and_memory(tmp_path):
    (tmp_path / "load.csv").write_text("a;b\n10,5;20\n")
    (tmp_path / "memory.csv").write_text("a;b\n1.200,5;10.240\n")
    packing = ts.pack(tmp_path / "load.csv", memory=tmp_path / "memory.csv", device_memory_mib=81920)
    assert packing.to_frame().peak_memory_mib.tolist() == [1200.5, 10240]
    FORMS["US dates in a column"].to_csv(tmp_path / "load.csv")
    with pytest.raises(ts.InputError, match=r"dayfirst=.* Give that to ts.read_gpu_log"):
        ts.pack(tmp_path / "load.csv")


@pytest.mark.parametrize("text", ["time,gpu,busy\n0,0,50\n0,1,60\n", "timestamp, power.draw [W]\n0, 70\n"])
def test_another_table_is_not_taken_for_a_wide_one(text):
    with pytest.raises(ts.InputError, match=r"no header with utilization\.gpu"):
        ts.read_gpu_log(io.StringIO(text))
