"""Every reader, on files that LibreOffice exported. `scripts/export_with_libreoffice.py` makes them."""

from pathlib import Path

import pandas as pd
import pytest

import tensorshare as ts
from tensorshare.workloads.load import read_arrivals

pytestmark = pytest.mark.filterwarnings("error")
EXPORTED = Path(__file__).parents[1] / "data" / "libreoffice"
HOURS = pd.date_range("2026-01-05", periods=6, freq="h").tolist()
BUSY = [[70, 65, 20, 10, 0, 35], [5, 10, 80, 90, 100, 40]]


@pytest.fixture(params=["en-US", "de-DE"])
def folder(request):
    return EXPORTED / request.param


@pytest.fixture
def dates(folder):
    """The argument that US dates need. German ones, with their points, need none."""
    return {"dayfirst": False} if folder.name == "en-US" else {}


def test_a_trace_of_whole_numbers_needs_its_decimal_mark(folder):
    with pytest.raises(
        ts.InputError, match=r"row 4: duration_s '86.400' is ambiguous: 86.4 or 86400.*decimal="
    ):
        ts.read_trace(folder / "trace.csv")
    trace = ts.read_trace(folder / "trace.csv", decimal="." if folder.name == "en-US" else ",")
    assert trace.to_dict("list") == {
        "name": ["résumé, large", "b; small", "c"],
        "duration_s": [86400, 600, 3600],
        "arrival_s": [0, 1200, 7200],
        "workers": [1, 2, 1],
    }


def test_measurements(folder):
    table = ts.read_measurements(folder / "solo.csv", folder / "pairs.csv")
    assert [row.figures for row in table.solo] == [
        {"steps_per_s": 24.5, "gpu_util_pct": 62, "memory_mib": 10240},
        {"steps_per_s": 1250.5, "gpu_util_pct": 30, "memory_mib": 812},
    ]
    assert table.slowdowns == {("resnet", "lstm"): 1.125, ("lstm", "resnet"): 1.3}
    assert table.fits["resnet", "resnet"] is False


def test_sacct(folder):
    assert ts.read_trace(folder / "sacct.csv", "sacct").to_dict("list") == {
        "name": ["1001 train", "1003 evaluate"],
        "duration_s": [86400, 100],
        "arrival_s": [0, 1200],
        "workers": [2, 1],
    }


def test_a_gpu_log(folder, dates):
    series = ts.read_gpu_log(folder / "gpu_log.csv", **dates)
    assert series.to_dict("list") == {"GPU 0": BUSY[0], "GPU 1": BUSY[1]}
    assert series.index.tolist() == HOURS
    memory = ts.read_gpu_log(folder / "gpu_log.csv", field="memory.used", **dates)
    assert memory.to_dict("list") == {"GPU 0": [1312] * 6, "GPU 1": [20480] * 6}


def test_a_wide_sheet_however_it_is_given(folder, dates):
    path = folder / "wide.csv"
    assert ts.read_gpu_log(path, **dates).index.tolist() == HOURS
    separator = "," if folder.name == "en-US" else ";"
    for series in (path, pd.read_csv(path, sep=separator), pd.read_csv(path, sep=separator, index_col=0)):
        with pytest.warns(UserWarning, match="cover 6 hours, which is less than a day"):
            packing = ts.pack(series)
        assert packing.series.to_dict("list") == {"train": BUSY[0], "serve": BUSY[1]}
        assert packing.summary()["gpus"] == 1


def test_a_services_arrivals(folder):
    assert read_arrivals(folder / "arrivals.csv") == [0.25, 1.5, 1200.75]
