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


def first(name, cells):
    return pd.DataFrame({name: cells, **JOBS})


def both(frame):
    """Return a frame, and what is read from a file of it."""
    return frame, ts.read_gpu_log(io.StringIO(frame.to_csv(index=False)))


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
    "Hr": first("Hr", range(6)),
    "an hour with a remark": first("Hour (local)", HOURS.hour),
    "hours, and the number of each sample": first("Sample", range(1, 7)).assign(Hour=range(6)),
    "minutes with their unit": first("Elapsed (min)", range(0, 360, 60)),
    "seconds that are not quite even": first("t [s]", [0, 3600, 7199, 10801, 14400, 18000]),
    "an hour beside seconds": CLEAN.assign(Hour=range(6), time_s=range(0, 6 * 3600, 3600)),
    "a day that never changes": CLEAN.assign(Year=2026, Day=5, Hour=range(6)),
    "a weekday": TIMED.assign(Weekday=HOURS.day_name()),
    "a count before the times": first("No.", range(101, 107)).assign(time=TIMED.time),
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


@pytest.mark.parametrize("name", ["Sample", "Messung", "Index", "ID", "#"])
@pytest.mark.parametrize("rows", [3, 24])
def test_a_first_column_that_counts_up_is_no_job_whatever_its_name(name, rows):
    for series in both(pd.DataFrame({name: range(1, rows + 1), "a": 50, "b": 49})):
        packing = ts.pack(series)
        assert (list(packing.series), packing.summary()["gpus"]) == (["a", "b"], 1)
        assert f"Columns read as jobs, in {rows} samples with no times: 'a', 'b'." in packing.notes
        assert f"and not as jobs: {name!r}." in repr(packing)


@pytest.mark.parametrize("order", [range(48), range(23, -1, -1), [7 * n % 24 for n in range(24)]])
def test_hours_may_start_again_or_be_in_any_order(order):
    for series in both(pd.DataFrame({"Hr": [n % 24 for n in order], "a": order, "b": 1}).eval("a = a * 2")):
        assert ts.pack(series).series.a.to_dict() == {3600 * n: 2 * n for n in order}


@pytest.mark.parametrize("name", ["day", "Week", "hour", "time"])
@pytest.mark.parametrize(
    "readings", [[5, 40, 90, 85, 30, 5], [10, 10, 80, 80, 10, 10], [5, 9, 30, 60, 80, 99]]
)
def test_a_job_may_have_the_name_of_a_time(name, readings):
    for series in both(pd.DataFrame({"Time": HOURS.strftime("%H:%M"), name: readings, "night": 20})):
        with pytest.warns(UserWarning, match="cover 6 hours"):
            assert ts.pack(series).series.to_dict("list") == {name: readings, "night": [20] * 6}


def test_a_column_that_could_be_a_job_or_a_count_is_warned_of():
    ramps = pd.DataFrame({"up": range(0, 60, 10), "too": range(0, 30, 5), "flat": 1})
    with pytest.warns(UserWarning, match="'up' only counts up.* put a column of times before it"):
        packing = ts.pack(ramps)
    assert list(packing.series) == list(ts.pack(packing.series).series) == ["too", "flat"]
    assert list(ts.pack(ramps.reset_index()).series) == list(ramps)
    with pytest.warns(UserWarning, match="'day' counts as a job"):
        assert list(ts.pack(CLEAN.assign(day=30)).series) == [*JOBS, "day"]


def test_days_go_on_into_the_next_month_and_a_lone_column_is_a_job():
    for series in both(first("Day", [29, 30, 31, 1, 2, 3])):
        assert ts.pack(series).series.to_dict("list") == JOBS
    assert list(ts.pack(pd.DataFrame({"a": range(9)})).series) == ["a"]


def test_excels_minutes_and_seconds_are_a_clock():
    text = "Time;a;b\n40:00,5;1;50\n00:00,5;7;50\n20:00,5;3;50\n"
    with pytest.warns(UserWarning, match="no date or hour"):
        series = ts.read_gpu_log(io.StringIO(text))
    with pytest.warns(UserWarning, match="cover 60 minutes"):
        assert ts.pack(series).series.a.tolist() == [1, 7, 3]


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
