import csv
import io

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensorshare as ts
from tensorshare.datasets.tables.measurements import Measurements, Solo

SOLO = """device,job,family,steps_per_s,gpu_util_pct,memory_mib
gpu,Net small,Net,12.5,40,2458
gpu,Net large,Net,1.125,,10474.5
gpu,Réseau,Other,3,99.5,
"""
PAIRS = """device,job,partner,fits,slowdown
gpu,Net small,Net large,True,1.25
gpu,Net large,Net small,True,0.985
gpu,Net small,Réseau,True,
gpu,Net large,Net large,False,
"""


@pytest.fixture
def read(tmp_path):
    def read(solo=SOLO, pairs=PAIRS, encoding="utf-8", **options):
        for name, text in (("solo.csv", solo), ("pairs.csv", pairs)):
            (tmp_path / name).write_bytes(text.encode(encoding))
        return ts.read_measurements(tmp_path / "solo.csv", str(tmp_path / "pairs.csv"), **options)

    return read


def contents(table):
    return table.device, table.solo, table.slowdowns, table.fits


CLEAN = (
    "gpu",
    [
        Solo("Net small", "Net", {"steps_per_s": 12.5, "gpu_util_pct": 40, "memory_mib": 2458}),
        Solo("Net large", "Net", {"steps_per_s": 1.125, "memory_mib": 10474.5}),
        Solo("Réseau", "Other", {"steps_per_s": 3, "gpu_util_pct": 99.5}),
    ],
    {("Net small", "Net large"): 1.25, ("Net large", "Net small"): 0.985},
    {
        ("Net small", "Net large"): True,
        ("Net large", "Net small"): True,
        ("Net small", "Réseau"): True,
        ("Net large", "Net large"): False,
    },
)


def header(change):
    return lambda text: change(text.partition("\n")[0]) + "\n" + text.partition("\n")[2]


SAME = {
    "clean": lambda text: text,
    "semicolons": lambda text: text.replace(",", ";"),
    "tabs": lambda text: text.replace(",", "\t"),
    "bars": lambda text: text.replace(",", "|"),
    "decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "byte-order mark": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "blank rows": lambda text: "\n" + text.replace("\n", "\n\n,,,,\n"),
    "title": lambda text: "Our job table, by device\n" + text,
    "upper-case header": header(str.upper),
    "spaced header": header(lambda line: line.replace("_", " ").title()),
    "padded": lambda text: text.replace(",", " , "),
    "index column": lambda text: pd.read_csv(io.StringIO(text)).to_csv(),
    "other order": lambda text: pd.read_csv(io.StringIO(text)).iloc[:, ::-1].to_csv(index=False),
    "joined twice": lambda text: text + text,
    "spelled otherwise": lambda text: (
        text.replace("True", "TRUE").replace("False", "no").replace(",\n", ",N/A\n")
    ),
    "other Unicode forms": lambda text: (
        text.replace("é", "e\u0301").replace("Net ", "Net\xa0") if "partner" in text else text
    ),
    "a total": lambda text: text + "Total,,,,3\n",
    "thousands and percent": lambda text: text.replace("2458", '"2,458"').replace("99.5", "99.5%"),
    "names in another case": lambda text: (
        text.upper() if "partner" in text else text.replace("e,Net", "e,NET")
    ),
}


@pytest.mark.parametrize("change", SAME)
def test_a_file_as_people_save_it_reads_the_same(read, change):
    assert contents(read(SAME[change](SOLO), SAME[change](PAIRS))) == CLEAN


def test_data_frames_read_the_same():
    assert (
        contents(ts.read_measurements(*(pd.read_csv(io.StringIO(text)) for text in (SOLO, PAIRS)))) == CLEAN
    )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("fits,slowdown", "fits,speed", r"pairs.csv, row 1: missing column 'slowdown'"),
        ("job,family", "job,kind", r"solo.csv, row 1: missing column 'family'"),
        ("fits,slowdown", "fits,slowdown,Slowdown", "row 1: the column 'slowdown' is there twice"),
        ("0.985", "0", "pairs.csv, row 3: slowdown must be a number above 0, not '0'. Leave it empty"),
        ("0.985", "-1.2", "row 3: .* above 0, not '-1.2'"),
        ("0.985", "inf", "row 3: slowdown must be a number above 0, not 'inf'"),
        ("0.985", "fast", "row 3: slowdown must be a number above 0, not 'fast'"),
        ("0.985", "0,985", "row 3: 6 cells under 5 columns"),
        ("0.985", '"1,985"', "row 3: slowdown '1,985' is ambiguous"),
        ("small,Réseau", "small,Reseau", r"pairs.csv, row 4: unknown job 'Reseau'.* Did you mean 'Réseau'"),
        ("gpu,Net small,Réseau", "\n\ngpu,,Réseau", "row 6: job is empty"),
        ("False,", "False,1.5", "row 5: fits is False, yet there is a slowdown"),
        ("False,", "maybe,", "row 5: fits must be True, False or empty"),
        ("Réseau,True,", "Net large,True,1.3", "row 4: .* is in row 2 too"),
        ("gpu,Réseau,Other", "gpu,Net small,Other", "row 4: 'Net small' is in row 2 too"),
        ("gpu,Réseau,Other", "tpu,Réseau,Other", "row 4: the device is 'tpu'.* never mixed"),
        ("gpu,Net small,Réseau", "tpu,Net small,Réseau", "pairs.csv, row 4: the device is 'tpu'"),
        ("12.5", "0", "row 2: steps_per_s must be a number above 0"),
        ("99.5", "250", "row 4: gpu_util_pct must be a percentage from 0 to 100"),
    ],
)
def test_an_error_names_the_row(read, old, new, message):
    with pytest.raises(ts.InputError, match=message):
        read(SOLO.replace(old, new), PAIRS.replace(old, new))


def test_one_device_can_be_picked_from_several(read):
    solo, pairs = (text + text.replace("gpu,", "tpu,").replace("1.25", "2") for text in (SOLO, PAIRS))
    assert contents(read(solo, pairs, device="GPU")) == CLEAN
    assert read(solo, pairs, device="tpu").slowdowns["Net small", "Net large"] == 2
    with pytest.raises(ts.InputError, match="no jobs on 'k80', only on gpu, tpu"):
        read(solo, pairs, device="k80")


def test_files_that_cannot_be_tables_say_why(read, tmp_path):
    many = SOLO + "".join(f"gpu,job {n},f,1,,\n" for n in range(1000))
    cases = [
        ({"encoding": "utf-16"}, "not UTF-8"),
        ({"solo": ""}, "is empty"),
        ({"solo": SOLO.partition("\n")[0]}, "no jobs"),
        ({"solo": PAIRS, "pairs": SOLO}, "missing column 'family'"),
        ({"solo": many}, "at most 1,000 jobs"),
    ]
    for options, message in cases:
        with pytest.raises(ts.InputError, match=message):
            read(**options)
    with pytest.raises(ts.InputError, match=r"Cannot read .*nowhere"):
        ts.read_measurements(tmp_path / "nowhere.csv", tmp_path / "pairs.csv")
    with (huge := tmp_path / "huge.csv").open("wb") as file:
        file.truncate(2**30)
    with pytest.raises(ts.InputError, match="over the limit"):
        ts.read_measurements(huge, tmp_path / "pairs.csv")


names = st.text("'=+-@,;\"\n aAé1", min_size=1, max_size=5).filter(lambda name: name == name.strip())


@given(st.lists(names, min_size=1, max_size=4, unique=True), st.floats(0.5, 5000))
def test_any_names_survive_export_and_no_cell_is_a_formula(jobs, value):
    solo = [Solo(job, "=f", {"steps_per_s": value}, f"@{job}") for job in jobs]
    table = Measurements("+gpu", solo, {(a, b): value for a in jobs for b in jobs})
    texts = table.csv_texts()
    assert contents(ts.read_measurements(*map(io.StringIO, texts))) == contents(table)
    cells = [cell for text in texts for row in csv.reader(io.StringIO(text)) for cell in row]
    assert not [cell for cell in cells if cell.startswith(("=", "+", "-", "@"))]


def test_a_failed_export_leaves_the_old_files_whole(read, tmp_path):
    table = read()
    with pytest.raises(ts.InputError, match="Cannot write"):
        table.only(["Réseau"]).to_csv(tmp_path / "solo.csv", tmp_path / "nowhere" / "pairs.csv")
    with pytest.raises(ts.InputError, match="Two files"):
        table.to_csv(tmp_path / "solo.csv", tmp_path / "solo.csv")
    assert (tmp_path / "solo.csv").read_text() == SOLO
    assert {path.name for path in tmp_path.iterdir()} == {"solo.csv", "pairs.csv"}
    table.to_csv(tmp_path / "a.csv", tmp_path / "b.csv")
    assert contents(ts.read_measurements(tmp_path / "a.csv", tmp_path / "b.csv")) == CLEAN


def test_a_held_out_family_keeps_only_its_probe_runs(read):
    table = read(pairs=PAIRS.replace("Réseau,True,", "Réseau,True,1.1"))
    assert table.hold_out("Net", ["Réseau"]).fits == {("Net small", "Réseau"): True}
    assert table.hold_out("Net").slowdowns == {}
    assert table.hold_out("Other").slowdowns == CLEAN[2]
    with pytest.raises(ts.InputError, match="Unknown family 'x'"):
        table.hold_out("x")
