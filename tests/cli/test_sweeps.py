"""Sweeps and their results on the command line."""

import csv
import json
import subprocess
import sys

import pytest

from tensorshare.cli import main, queueing
from tensorshare.cli.parser import parser

SCRIPT = """
import argparse, json
parser = argparse.ArgumentParser()
parser.add_argument("--amp", action="store_true")
parser.add_argument("--layers", type=int, nargs="+")
print(json.dumps(vars(parser.parse_args())))
"""


@pytest.fixture
def cli(lab, capsys):
    def call(command, *words):
        code, printed = (
            main([command, "--lab", str(lab.path), "--devices", "cpu:0", *words]),
            capsys.readouterr(),
        )
        return code, printed.out + printed.err

    return call


def printed_by(*words):
    """Return what each job of this `submit` prints, without queueing any."""
    jobs = queueing._jobs(parser().parse_args(["submit", *words]))
    return [subprocess.check_output(j.cmd, shell=isinstance(j.cmd, str), text=True).strip() for j in jobs]


def test_flags_and_lists_reach_a_script_as_it_declares_them(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    grid = ["--grid", "amp=true,False", "--grid", "layers=[64,64],[128]"]
    printed = printed_by(*grid, "--", sys.executable, str(tmp_path / "train.py"))
    assert list(map(json.loads, printed)) == [
        {"amp": amp, "layers": layers} for amp in (True, False) for layers in ([64, 64], [128])
    ]


@pytest.mark.parametrize(
    ("words", "printed"),
    [
        (["--lists", "", "--grid", "x=1e-3,007,1.50,[a]"], ["--x 1e-3", "--x 007", "--x 1.50", "--x [a]"]),
        (["--style", "equals", "--grid", "x=-1"], ["--x=-1"]),
        (["--style", "hydra", "--grid", "a.b=[1,2],a b"], ["a.b=[1,2]", "a.b='a b'"]),
        (
            ["--flags", "amp", "--lists", "n", "--grid", "amp=1,0", "--grid", "n=[8,8]"],
            ["--amp --n 8 8", "--n 8 8"],
        ),
        (
            ["--configuration", "a=1 b='x y'", "--configuration", "a=2", "--grid", "s=0"],
            ["--a 1 --b x y --s 0", "--a 2 --s 0"],
        ),
    ],
)
def test_values_are_passed_as_they_were_typed(words, printed):
    assert printed_by(*words, "--", "/bin/echo") == printed


def test_a_doubtful_flag_is_told_of_in_one_line(cli):
    code, text = cli("submit", "--grid", "amp=True", "--", "echo")
    assert code == 0
    assert "tensorshare: The sweep passes --amp True or False." in text


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--style", "hydra"], "needs --grid"),
        (["--configuration", "a=1 b"], "looks like"),
        (["--configuration", "a='1"], "looks like"),
        (["--configuration", "a=1", "--grid", "a=2"], "a is both"),
        (["--metrics", "loss"], "with its pattern"),
        (["--metric", "loss=(.*)"], "write --metrics"),
    ],
)
def test_a_bad_sweep_is_refused_and_queues_nothing(cli, lab, words, cause):
    code, text = cli("submit", *words, "--", "true")
    assert (code, lab.runs()) == (2, [])
    assert cause in text


def test_results_tell_close_runs_apart_and_keep_text_as_text(cli, tmp_path):
    metrics = ["--metrics", r"accuracy=acc=(\S+)", "--metrics", r"@tag=tag=(\S+)"]
    assert cli("submit", *metrics, "--grid", "x=0.9731,0.9738,-inf", "echo acc={x} tag==1+1")[0] == 0
    code, text = cli("results", "--wait", "--csv", str(tmp_path / "results.csv"))
    assert (code, "0.9731" in text.splitlines()[2].split()[3]) == (0, True)
    with (tmp_path / "results.csv").open(encoding="utf-8-sig") as file:
        assert [row["'@tag"] for row in csv.DictReader(file)] == ["'=1+1"] * 3
    [best] = json.loads(cli("results", "--json", "--best", "accuracy")[1])["jobs"]
    assert (best["name"], best["x"], best["accuracy"]) == ("x=0.9738", 0.9738, 0.9738)
    assert "Infinity" not in cli("results", "--json", "--best", "accuracy", "--mode", "min")[1]
    assert cli("results", "--best", "loss")[0] == 2
