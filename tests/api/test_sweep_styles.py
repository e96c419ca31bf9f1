"""A sweep's values reach the script as they were meant."""

import json
import subprocess
import sys
import warnings
from pathlib import Path

import numpy
import pytest

import tensorshare as ts

SCRIPT = """
import argparse, json
parser = argparse.ArgumentParser()
parser.add_argument("--amp", action="store_true")
parser.add_argument("--bias", action=argparse.BooleanOptionalAction, default=True)
parser.add_argument("--layers", type=int, nargs="+")
parser.add_argument("--shape", type=json.loads)
parser.add_argument("--ema", type=lambda word: word == "True")
print(json.dumps({name: value for name, value in vars(parser.parse_args()).items() if value is not None}))
"""
pytestmark = pytest.mark.filterwarnings("error")


def commands(*args, **options):
    return [job.cmd for job in ts.sweep(*args, **options)]


@pytest.mark.parametrize("style", ["--name value", "--name=value"])
def test_flags_and_lists_are_passed_as_the_script_declares_them(tmp_path, style):
    (tmp_path / "train.py").write_text(SCRIPT)
    configurations = [
        {"amp": True, "bias": False, "layers": [64, 64], "shape": [1, 2], "ema": False},
        {"amp": False, "bias": True, "layers": [128], "shape": [3], "ema": True},
    ]
    lines = commands(f"{sys.executable} train.py", configurations, cwd=tmp_path, style=style)
    assert [json.loads(subprocess.check_output(c, shell=True, cwd=tmp_path)) for c in lines] == configurations


def test_where_the_script_does_not_say_the_command_stays_and_the_user_is_told():
    grid = {"amp": [True, False], "layers": [[64, 64]]}
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        assert commands("train", grid)[1] == "train --amp False --layers '[64, 64]'"
    assert [each.filename for each in told] == [__file__] * 2
    assert "flags='amp'" in str(told[0].message)
    assert "lists='layers'" in str(told[1].message)
    assert commands("train", grid, flags=(), lists=())[1] == "train --amp False --layers '[64, 64]'"
    assert commands("train", grid, flags="amp", lists="layers") == [
        "train --amp --layers 64 64",
        "train --layers 64 64",
    ]
    assert commands(["train", "{amp}", "{layers}", "x"], grid, flags="amp", lists="layers") == [
        ("train", "--amp", "64", "64", "x"),
        ("train", "64", "64", "x"),
    ]
    assert commands("train", {"amp": numpy.array([True, False])}, flags="amp") == ["train --amp", "train"]


def test_styles():
    assert commands("train", {"shift": [-1]}, style="--name=value") == ["train --shift=-1"]
    values = {
        "a.b": 1e-05,
        "+c": True,
        "d": None,
        "e": [1, "x y"],
        "f": "a,b='c'",
        "g": "${a.b}",
        "h": {"i": 1},
    }
    assert commands(["train"], [values], style="name=value")[0][1:] == (
        *("a.b=1e-05", "+c=true", "d=null", "e=[1,'x y']"),
        *(r"f='a,b=\'c\''", "g=${a.b}", "h={i:1}"),
    )


def test_a_list_of_configurations_may_differ_in_its_keys():
    jobs = ts.sweep("train", ({"lr": 0.1}, {"lr": 0.1, "model": "vit"}, {}))
    assert [(job.name, job.cmd) for job in jobs] == [
        ("lr=0.1", "train --lr 0.1"),
        ("lr=0.1 model=vit", "train --lr 0.1 --model vit"),
        ("defaults", "train"),
    ]
    assert jobs[0].profile_key == jobs[2].profile_key != jobs[1].profile_key


@pytest.mark.parametrize(
    ("cmd", "grid", "options", "message"),
    [
        ("train", [], {}, "grid must"),
        ("train", [1, 2], {}, "grid must"),
        ("train {a}", [{"a": 1}, {"b": 1}], {}, "has no a"),
        ("train", {"a": 1}, {"style": "-a"}, "style must be one of"),
        ("train", {"a": 1}, {"flags": "b"}, "flags names 'b'"),
        ("train", {"a": "maybe"}, {"flags": "a"}, "True or False"),
        ("train", {"a": True}, {"flags": "a", "style": "name=value"}, "Hydra"),
        (lambda a: a, {"a": 1}, {"style": "name=value"}, "for commands"),
    ],
)
def test_a_bad_sweep_is_refused(cmd, grid, options, message):
    with pytest.raises(ts.InputError, match=message):
        ts.sweep(cmd, grid, **options)


def test_each_job_has_its_own_output_folder(open_lab):
    jobs = [
        *ts.sweep("touch {out}/{n}", {"n": "a"}),
        *ts.sweep("touch '{out}/{n}'", {"n": "b"}),
        *ts.sweep(["touch", "{out}/{n}"], {"n": "c"}),
        *ts.sweep("touch {file}", {"file": "{out}/d"}),
        ts.Job(["sh", "-c", 'touch "${TENSORSHARE_OUT}/e"']),
        *ts.sweep('touch "$FILE"', {"n": "f"}, env={"FILE": "{out}/{n}"}),
    ]
    run = open_lab(folder="it's a $lab \\1").run(jobs, "blind")
    run.wait()
    assert [[file.name for file in Path(out).iterdir()] for out in run.results().out] == [
        *map(list, "abcdef")
    ]


def test_a_retry_gets_the_same_words_and_folder(lab):
    run = lab.run(ts.sweep(["sh", "-c", 'echo "$0 $TENSORSHARE_OUT"; exit 1', "{out}", "{n}"], {"n": 1}))
    run.wait()
    [out] = run.results().out
    run.retry("n=1")
    run.wait()
    assert (run.logs("n=1"), run.results().out[0]) == (f"{out} {out}", out)


def test_an_out_that_already_meant_something_keeps_its_meaning():
    assert commands("train {out} ${out}", {"out": ["a"]}) == ["train a ${out}"]
    code = "out = {n}; print(f'{out}')"
    assert commands(["python", "-c", code], {"n": 1})[0][2] == "out = 1; print(f'{out}')"
