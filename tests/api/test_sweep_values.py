"""Values of every type reach real parsers as they were meant, and stay text in nested shells."""

import contextlib
import enum
import random
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import numpy
import pytest

import tensorshare as ts
from tensorshare.cli import queueing
from tensorshare.cli.parser import parser

pytestmark = pytest.mark.filterwarnings("error")

ARGPARSE = """
import argparse, ast, json
parser = argparse.ArgumentParser()
parser.add_argument("-t", "--text")
parser.add_argument("--rate", type=float)
parser.add_argument("--batch-size", type=int)
parser.add_argument("--rates", type=float, nargs="+")
parser.add_argument("--tag", action="append")
parser.add_argument("--json", type=json.loads)
parser.add_argument("--literal", type=ast.literal_eval, default=1)
parser.add_argument("--truth", type=bool, default=True)
parser.add_argument("--bias", action="store_false")
parser.add_argument("--no-amp", dest="amp", action="store_false")
parser.add_argument("--always", action="store_true", default=True)
parser.add_argument("--decay", default="linear")
got = vars(parser.parse_args())
"""
CLICK = """
import click
@click.command()
@click.option("-t", "--text")
@click.option("--rate", type=float)
@click.option("--batch-size", type=int)
@click.option("--truth", type=bool, default=True)
@click.option("--amp/--no-amp", default=True)
def main(**got):
    return got
got = main(standalone_mode=False)
"""
TEXTS = [
    "",
    "007",
    "1e3",
    "1.10",
    "-x",
    "--text",
    "-1e-3",
    "a b",
    "a,b",
    "[a]",
    "{a:1}",
    "a=b",
    "it's",
    '"q"',
]
TEXTS += ["$HOME", "$(no)", "a\\", "\\'", "true", "null", "None", "inf", "1_000", "é", " a ", "a\nb", "f(x)"]


class Colour(enum.Enum):
    RED = "red"


COMMON = [
    *(("text", text, text) for text in TEXTS),
    ("text", None, None),
    ("text", Path("my data/a"), "my data/a"),
    ("text", Colour.RED, "red"),
    ("rate", -1e-5, -1e-5),
    ("rate", -numpy.inf, -numpy.inf),
    ("rate", numpy.float32(0.1), 0.1),
    ("batch_size", numpy.int64(8), 8),
    ("truth", False, False),
    ("truth", numpy.True_, True),
]
ONLY_ARGPARSE = [
    ("rates", numpy.array([-1e-5, 2]), [-1e-5, 2]),
    ("rates", None, None),
    ("tag", ["a", "-b"], ["a", "-b"]),
    ("json", {"a": [True, None, numpy.float64(1)]}, {"a": [True, None, 1]}),
    ("literal", (numpy.int64(1), Path("a"), range(2)), (1, "a", [0, 1])),
    ("literal", None, None),
]


@pytest.fixture
def parse(tmp_path, monkeypatch):
    """Returns what train.py, run in this process, reads from a job's command."""
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text(ARGPARSE)

    def got(job):
        words = shlex.split(job.cmd) if isinstance(job.cmd, str) else job.cmd
        monkeypatch.setattr(sys, "argv", list(words[1:]))
        return runpy.run_path("train.py")["got"]

    return got


@pytest.mark.parametrize(("script", "cases"), [(ARGPARSE, COMMON + ONLY_ARGPARSE), (CLICK, COMMON)], ids="ac")
@pytest.mark.parametrize("form", ["--name value", "--name=value", "{option} {slot}", "{option}={slot}"])
@pytest.mark.parametrize("split", [str, str.split])
def test_a_value_arrives_as_it_was_meant(parse, script, cases, form, split):
    if script is CLICK:
        pytest.importorskip("click")
    Path("train.py").write_text(script)
    for key, value, meant in cases:
        placed = form.format(option=f"--{key.replace('_', '-')}", slot=f"{{{key}}}") if "{" in form else ""
        [job] = ts.sweep(split(f"python train.py {placed}"), [{key: value}], style=None if placed else form)
        assert parse(job)[key] == meant, job.cmd


def test_a_flag_gives_its_variable_the_value(parse):
    for key in ("bias", "amp"):
        assert [parse(job)[key] for job in ts.sweep("python train.py", {key: [True, False]})] == [True, False]
    assert not parse(ts.sweep("python train.py", {"no-amp": True})[0])["amp"]
    assert [parse(j)["text"] for j in ts.sweep("python train.py -t {x}", {"x": [None, "-a"]})] == [None, "-a"]


@pytest.mark.parametrize(
    ("grid", "cause"),
    [
        ({"decay": [None]}, "is 'linear' when"),
        ({"always": [False]}, "cannot be False"),
        ({"text": int}, "names"),
    ],
)
def test_a_value_that_cannot_arrive_is_refused(parse, grid, cause):
    with pytest.raises(ts.InputError, match=cause):
        ts.sweep("python train.py", grid)


def test_none_for_a_script_that_does_not_declare_the_option(parse):
    with pytest.warns(UserWarning, match="leaves --x out"):
        assert [job.cmd for job in ts.sweep("train", {"x": [None, 1]})] == ["train", "train --x 1"]
    Path("train.py").write_text("import fire\nfire.Fire(print)")
    assert ts.sweep("python train.py", {"x": [None]})[0].cmd == "python train.py --x None"


def test_values_go_into_the_environment():
    jobs = ts.sweep("train", {"x": ["a $b", None]}, env={"X": "{x}", "NAME": "run {x}"})
    assert [job.env for job in jobs] == [{"X": "a $b", "NAME": "run a $b"}, {"NAME": "run None"}]
    assert {job.cmd for job in jobs} == {"train"}
    assert jobs[0].profile_key == jobs[1].profile_key
    assert ts.sweep(lambda x: x, {"x": 1}, env={"X": "{x}"})[0].env == {"X": "1"}


def read_by_hydra(job):
    parsing = pytest.importorskip("hydra.core.override_parser.overrides_parser")
    words = shlex.split(job.cmd) if isinstance(job.cmd, str) else job.cmd
    [override] = parsing.OverridesParser.create().parse_overrides(list(words[2:]))
    return override.value()


@pytest.mark.parametrize("command", ["python train.py", "python train.py +x={x}", "python train.py 'x={x}'"])
def test_hydra_reads_the_value_that_was_meant(parse, command):
    Path("train.py").write_text("import hydra\n@hydra.main()\ndef main(config): ...")
    same = [*TEXTS, "${out}/a", None, True, -1e-5, [], [[1, "1"], [None, "a,b"]], {"a b": {"c": "007"}}]
    others = [(numpy.float32(0.1), 0.1), (Path("1"), "1"), (Colour.RED, "RED"), (numpy.eye(1), [[1.0]])]
    for value, meant in [*zip(same, same, strict=True), *others]:
        [job] = ts.sweep(command, [{"x": value}])
        assert repr(read_by_hydra(job)) == repr(meant), job.cmd


def typed(*words):
    return queueing._jobs(parser().parse_args(["submit", *words, "--", "python", "train.py"]))


def test_the_command_line_passes_values_as_they_were_meant(parse):
    jobs = typed("--grid", """text=None,"a",'a, b','',007,it's,-x,(1,2)""")
    assert [parse(job)["text"] for job in jobs] == [None, "a", "a, b", "", "007", "it's", "-x", "(1,2)"]
    [got] = map(parse, typed("--configuration", "rate=-1e-3 rates=[-1e-3,1] text=None json=[[1],[2]]"))
    assert (got["rate"], got["rates"], got["text"], got["json"]) == (-1e-3, [-1e-3, 1], None, [[1], [2]])
    jobs = typed("--style", "hydra", "--grid", "x=1e-3,'007',None,[[1,2],[3]],{a:1,b:2},true")
    assert list(map(read_by_hydra, jobs)) == [1e-3, "007", None, [[1, 2], [3]], {"a": 1, "b": 2}, True]


# Each of these prints its value.
ARRIVES = [
    "printf %s {x}",
    "bash -c 'printf %s {x}'",
    """sh -ec "printf %s '{x}'" """,
    """env A=1 bash -o pipefail -c 'printf %s "{x}"' """,
    """bash -c "sh -c 'printf %s {x}'" """,
    """bash -c 'printf %s "$1"' _ {x}""",
    """X={x} bash -c 'printf %s "$X"'""",
    """a="$(printf %s. {x})"; printf %s "${a%.}" """,
    """a="$(printf %s. "{x}")"; printf %s "${a%.}" """,
    """eval "$(echo true)" && printf %s {x} # it's""",
    "cat <<E >/dev/null\nit's\nE\nprintf %s {x} | cat",
    ["bash", "-c", "printf %s {x}"],
]
MAY_BE_REFUSED = [
    "eval printf %s {x}",
    """eval "printf %s '{x}'" """,
    "./ssh host printf %s {x}",
    """./ssh host 'printf %s "{x}"'""",
    """./ssh host "bash -c 'printf %s {x}'" """,
    "./as_user -c 'printf %s {x}'",
    "echo printf %s {x} | sh",
    "bash <<< 'printf %s {x}'",
    "bash <<E\nprintf %s {x}\nE",
    """printf %s "`printf %s {x}`" """,
    """printf %s "${UNSET:-{x}}" """,
    """printf %s "$(case a in a) printf %s {x};; esac)" """,
    """bash -c "printf %s $(echo {x})" """,
    "printf %s $'{x}'",
    f"""{sys.executable} -ISc "print('{{x}}', end='')" """,
]


@pytest.mark.parametrize("command", [*ARRIVES, *MAY_BE_REFUSED], ids=range(len(ARRIVES + MAY_BE_REFUSED)))
def test_a_value_stays_text_in_a_nested_shell_or_is_refused(command, tmp_path):
    for name, text in {"ssh": 'shift; sh -c "$*"', "as_user": 'sh -c "$2"'}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}")
        (tmp_path / name).chmod(0o755)
    pieces, chance = [*"'\"\\ \n;&|#*!(){}<a", "$(touch ran)", "`touch ran`", "$A", "\nE\n"], random.Random(0)
    values = ["".join(chance.choices(pieces, k=chance.randint(1, 4))) for _ in range(20)]
    for value in ["0.1", "$(touch ran)", "a  b", "", *values]:
        with contextlib.suppress(*[ts.InputError] * (command in MAY_BE_REFUSED and value != "0.1")):
            [job] = ts.sweep(command, [{"x": value}])
            words = ["bash", "-c", job.cmd] if isinstance(job.cmd, str) else job.cmd
            assert subprocess.check_output(words, cwd=tmp_path, text=True) == value, job.cmd
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "command",
    [
        """python train.py --prompt "a photo of {x}" """,
        "python train.py eval -c 'my {x}'",
        "python train.py --mode parallel {x} | tee log",
        "srun -c 4 python train.py {x}",
        "bash -c {x}",
    ],
)
def test_text_is_not_taken_for_code(command):
    [job] = ts.sweep(command, {"x": "it's $5"})
    assert any(word.endswith("it's $5") for word in shlex.split(job.cmd))


def test_values_are_added_only_where_they_arrive():
    for command in ("bash -c 'python train.py'", ["sh", "-c", "python train.py"]):
        with pytest.raises(ts.InputError, match=r"Write \{x\}"):
            ts.sweep(command, {"x": 1})
    for command in ("ssh host python train.py", "tmux new 'python train.py {x}'"):
        with pytest.raises(ts.InputError, match="read as code"):
            ts.sweep(command, {"x": "a b"})
    assert ts.sweep("""sh -c 'train "$@"' _""", {"x": 1})[0].cmd.endswith("_ --x 1")
    assert ts.sweep(["python", "-c", "print({x})"], {"x": [[1, "a"]]})[0].cmd[2] == "print([1, 'a'])"
