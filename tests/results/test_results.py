"""Metrics that jobs log or print, and the tables of them."""

import csv
import io
import math
import re
import sqlite3
import subprocess
import sys
from contextlib import closing

import numpy
import pytest
from helpers import AWKWARD, TESTS, python, until

import tensorshare as ts
from tensorshare.api.metrics.reading import JobMetrics
from tensorshare.hook._tensorshare_files import JobFiles
from tensorshare.runtime.cluster import portable
from tensorshare.runtime.keeper.folder import JobFolder


@pytest.fixture
def reader(tmp_path, monkeypatch):
    """Makes a reader of the metrics that this process logs, as if it were a job."""
    monkeypatch.setenv("TENSORSHARE_JOB_DIR", str(tmp_path))
    return lambda **patterns: JobMetrics(JobFiles(str(tmp_path)), patterns)


def points(metrics, has_ended=False):
    metrics.update(has_ended)
    return [(key.name, *point) for key, each in metrics.points().items() for point in zip(*each, strict=True)]


def test_what_is_logged_becomes_plain_values(reader, monkeypatch):
    ts.log({"val/f1": numpy.float32(0.5)}, loss=numpy.array([2.0]), val={"n": numpy.int64(3)}, none=None)
    ts.log(loss=math.inf, phase="warm", step=numpy.int32(10))
    with pytest.warns(UserWarning, match="leaves out 'weights'"):
        ts.log(weights=numpy.zeros(3), loss=1)
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    ts.log(loss=0)
    assert points(reader()) == [
        *[("val/f1", 0, 0.5), ("loss", 0, 2.0), ("loss", 10, math.inf), ("loss", 2, 1)],
        *[("val.n", 0, 3), ("phase", 10, "warm")],
    ]
    with pytest.raises(TypeError, match="with its name"):
        ts.log(0.3)


def test_outside_a_job_logging_does_nothing_and_loads_no_library(tmp_path):
    code = "import sys; old = set(sys.modules); import tensorshare as ts; ts.log(a=1)"
    code += "; print(*set(sys.modules) - old)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True, cwd=tmp_path).split()
    assert {name.partition(".")[0] for name in loaded} - sys.stdlib_module_names == {"tensorshare"}
    assert not list(tmp_path.iterdir())


def test_a_line_is_read_once_it_is_whole_and_a_torn_one_is_skipped(reader, tmp_path):
    metrics = reader(acc=r"acc=([\d.]+)")
    (tmp_path / "output.log").write_text("acc=0.25\nacc=0.7")
    (tmp_path / "metrics.jsonl").write_text('[null, {"lo\n[null, {"loss": 1}]\n[null, {"lo')
    assert points(metrics) == [("acc", 0, 0.25), ("loss", 0, 1)]
    with (tmp_path / "output.log").open("a") as log:
        log.write("5.")
    assert points(metrics, has_ended=True)[1] == ("acc", 1, 0.75)


def test_a_redrawn_bar_adds_only_new_values(reader, tmp_path):
    bar = "\r1/3 loss=\x1b[1m0.5\x1b[0m\r2/3 loss=0.5\r3/3 loss=2e-1\r\n"
    (tmp_path / "output.log").write_bytes(f"{bar}loss=2e-1\nloss=nan\nepoch 7: f1 0.9\n".encode())
    found = points(reader(loss=r"loss=(\S+)$", f1=r"epoch (?P<step>\d+): f1 (\S+)"))
    assert repr(found) == repr(
        [*(("loss", n, v) for n, v in enumerate([0.5, 0.2, 0.2, math.nan])), ("f1", 7, 0.9)]
    )


@pytest.mark.parametrize(
    ("metrics", "message"),
    [
        ({"a": "("}, "the pattern for 'a' is not a regular expression"),
        ({"a": r"acc=\d"}, "needs one group"),
        ({"a": r"(\d+(\.\d+)?)"}, "needs one group"),
        ({"a": 3}, "must be text"),
        (r"(\d)", "must map names"),
    ],
)
def test_a_bad_pattern_is_refused(metrics, message):
    with pytest.raises(ts.InputError, match=message):
        ts.Job("true", metrics=metrics)


def test_an_unedited_scripts_results_are_live_and_the_best_is_among_those_done(lab):
    metrics = {"score": re.compile(r"ACC=([\d.]+)", re.IGNORECASE)}
    run = lab.run(ts.sweep("echo acc={x}; sleep {s}", [{"x": 0.9, "s": 100}], metrics=metrics), "blind")
    until(lambda: "score" in run.results())
    with pytest.warns(UserWarning, match=r"so far.*this one \(not ended\)"):
        assert run.best("score", "max")[["state", "x", "score"]].tolist() == ["running", 0.9, 0.9]
    run.add([ts.Job("echo acc=0.5", "short", metrics=metrics), ts.Job("true", "silent")])
    until(lambda: list(run.results().state) == ["running", "done", "done"])
    assert ts.Lab(lab.path, ["cpu:0"]).runs()[0].best("score", "max")["name"] == "short"
    assert run.results().score.isna().tolist() == [False, False, True]
    for arguments, message in [
        (("score",), "mode="),
        (("score", "high"), "mode="),
        (("f1",), "It has score"),
    ]:
        with pytest.raises(ts.InputError, match=message):
            run.best(*arguments)


def test_names_that_clash_get_their_own_columns_and_text_stays_text(lab):
    code = f"import tensorshare as ts; ts.log({{{AWKWARD!r}: '=1+1\\r@x'}}, lr=-2, out=3, loss=float('nan'))"
    run = lab.run(python(code, parameters={"name": "a", "lr": 1}))
    run.wait()
    results = run.results()
    columns = ["name", "state", "parameter.name", "lr", AWKWARD, "metric.lr", "metric.out", "loss", "out"]
    assert list(results) == columns
    with pytest.warns(UserWarning, match="diverged"):
        assert run.best("lr", "max")["metric.lr"] == -2
    with pytest.raises(ts.InputError, match="1 diverged"):
        run.best("loss")
    for table in (results, results.sort_values("lr"), run.metrics(), run._metrics.table()):
        assert "<img" not in table._repr_html_()
        assert "mathjax_ignore" in table._repr_html_()
    for table in (results, results.sort_values("lr"), run.metrics()):
        cells = [cell for row in csv.reader(io.StringIO(table.to_csv(), newline="")) for cell in row]
        assert {f"'{AWKWARD}", "'=1+1\r@x", "-2"} <= set(cells)


def test_an_empty_run_and_those_of_the_first_release_have_results(lab, tmp_path):
    assert list(lab.run([]).results()) == ["name", "state", "out"]
    assert lab.run([]).metrics().value.dtype == "float64"
    with closing(sqlite3.connect(tmp_path / "lab.sqlite")) as db:
        db.executescript((TESTS / "data" / "store-v1.sql").read_text())
    run = ts.Lab(tmp_path, ["cpu:0"]).runs()[0]
    assert list(run.results().name) == list(run.to_frame().name) != []
    assert run.metrics().empty


def test_on_a_cluster_a_function_goes_through_the_shared_folder(tmp_path):
    job = ts.Job(lambda: 7, "seven", cwd=tmp_path)
    with pytest.raises(ts.InputError, match=r"'seven' is a function.*shared="):
        portable.packed([job], "", False)
    [launch] = portable.packed([job], str(tmp_path), False)
    head, node = JobFolder.of(tmp_path, 1), JobFolder(tmp_path / "1")
    head.prepare(launch)
    node.path.mkdir()
    node.keep_products_in(head.products.resolve().parent)
    node.write_launch(portable.unpacked(head.read_launch(), tmp_path, {}))
    made = node.read_launch()
    subprocess.run(
        made.argv, cwd=made.cwd, env=made.env | {"TENSORSHARE_JOB_DIR": str(node.path)}, check=True
    )
    metrics = JobMetrics(JobFiles(str(head.path)), {})
    metrics.update(True)
    assert (metrics.summaries["", "result"].last, made.env["TENSORSHARE_OUT"]) == (7, str(head.out))
