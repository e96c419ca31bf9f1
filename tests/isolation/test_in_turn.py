"""Real sweeps give the files and the results that they would give in turn."""

import os
import random
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from driven import files_in
from helpers import all_at_once, process_of, python, rows, until

import tensorshare as ts

CARDS = [{"uuid": f"GPU-{letter}"} for letter in "abc"]
# Each job waits here until all have come as far, so that they surely overlap.
MEET = """import glob, os, sys, time
def meet(stage, jobs=3):
    open(f"{stage}-{sys.argv[-1]}.lock", "w").close()
    while len(glob.glob(f"{stage}-*.lock")) < jobs: time.sleep(0.01)
"""
HEAD = """import json, os, random, shutil, sys, time
import tensorshare as ts
seed, seen = sys.argv[1], []
def rest(): time.sleep(float(sys.argv[2]) * random.random())
def write(path, text, mode="w"):
    with open(path, mode) as file:
        for letter in text: file.write(letter), file.flush(), rest()
def read(path):
    with open(path) as file: return file.read()
"""
# A habit is what a script does before its first step, in each epoch, and at its end.
HABITS = {
    "checkpoint": ("", "write('best.pt', seed + epoch)", "seen.append(read('best.pt'))"),
    "renamed": (
        "",
        "write('tmp', seed + epoch); os.replace('tmp', 'last.pt')",
        "seen.append(read('last.pt'))",
    ),
    "shell": ("", "os.system(f'echo {seed}{epoch} > a && cp a b')", "seen.append(os.popen('cat b').read())"),
    "rotated": (
        "os.makedirs('saved', exist_ok=True)",
        "write(f'saved/{epoch}', seed); epoch == '0' or os.remove(f'saved/{int(epoch) - 1}')",
        "seen.append(read('saved/1'))",
    ),
    "download": ("os.path.exists('data') or write('data', 'rows'); seen.append(read('data'))", "", ""),
    "settings": ("write('args.json', seed)", "", "seen.append(read('args.json'))"),
    "own log": ("write('own.log', '')", "write('own.log', seed, 'a')", "seen.append(read('own.log'))"),
    "shared log": ("", "write('all.log', seed, 'a')", ""),
    "own name": ("", "write(f'{seed}.pt', epoch)", "seen.append(read(f'{seed}.pt'))"),
    "scratch": ("", "write('scratch', seed); seen.append(read('scratch')); os.remove('scratch')", ""),
}


@pytest.fixture(autouse=True)
def work(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("PATH", sys.executable.rpartition("/")[0], prepend=":")
    return tmp_path / "work"


@pytest.fixture
def three_cards(fake_gpus, open_lab):
    fake_gpus(CARDS)
    return open_lab(None)


def sweep(code, seeds=(1, 2, 3), more=""):
    Path("train.py").write_text(code)
    return ts.sweep(f"python train.py {{seed}} {more}", {"seed": seeds})


def last_lines(run):
    assert set(rows(run.wait()).state) == {"done"}, run.status()
    return [run.logs(name, 1) for name in run.results().name]


@pytest.mark.parametrize("seed", range(6))
def test_scripts_with_random_habits_give_what_they_give_in_turn(open_lab, work, tmp_path, seed):
    habits = random.Random(seed).sample(list(HABITS.values()), 5)
    before, during, after = zip(*habits, strict=True)
    epoch = [f"    {line}" for line in ("ts.step()", *during)]
    code = "\n".join([HEAD, *before, "for epoch in '01':", *epoch, *after, "print(seen)"])
    (alone := tmp_path / "alone").mkdir()
    (alone / "train.py").write_text(code)
    commands = [[sys.executable, "train.py", each, "0"] for each in "1234"]
    in_turn = [subprocess.check_output(command, cwd=alone, text=True).strip() for command in commands]
    run = open_lab(max_jobs_per_device=4).run(sweep(code, [1, 2, 3, 4], "0.05"), all_at_once)
    assert last_lines(run) == in_turn
    found, expected = (files_in(folder) for folder in (work, alone))
    assert sorted(found.pop("all.log", "")) == sorted(expected.pop("all.log", ""))
    assert found == expected


def test_seeds_on_three_cards_each_test_their_own_checkpoint(three_cards, work):
    torch = pytest.importorskip("torch")
    code = f"""{MEET}import torch, safetensors.torch
for epoch in range(2):
    torch.save(weights := torch.tensor([int(sys.argv[1]), epoch]), "best.pt")
    safetensors.torch.save_file({{"w": weights}}, "model.safetensors")
    meet(epoch)
assert safetensors.torch.load_file("model.safetensors")["w"].equal(weights)
print(torch.load("best.pt").tolist())"""
    run = three_cards.run(sweep(code))
    assert last_lines(run) == ["[1, 1]", "[2, 1]", "[3, 1]"]
    assert [torch.load(f"{out}/best.pt")[0] for out in (*run.results().out, work)] == [1, 2, 3, 3]
    [note] = run.wait().notes
    assert note.count(") wrote best.pt, model.safetensors, as another job did. Each job's version is in its")


def test_jobs_read_all_of_a_data_set_that_the_first_is_still_writing(three_cards):
    code = f"""{MEET}
if sys.argv[1] != "1": meet("begun")
if not os.path.exists("data/train.bin"):
    os.makedirs("data", exist_ok=True)
    with open("data/train.bin", "w") as file:
        meet("begun")
        for row in range(8): print(row, file=file, flush=True), time.sleep(0.1)
rows = len(open("data/train.bin").readlines())
meet("training")
print(rows)"""
    run = three_cards.run(sweep(code))
    assert last_lines(run) == ["8"] * 3
    assert run.wait().notes == [
        "seed=2 (like seed=3) waited for data/train.bin, which another job was writing."
    ]


def test_jobs_that_name_their_folder_by_the_second_have_four_results_and_a_true_clock(open_lab, work):
    code = f"""{MEET}import datetime
meet("ready", 4)
before, name, after = time.time(), datetime.datetime.now().strftime("%Y-%m-%d/%H-%M-%S"), time.time()
assert int(before) <= time.mktime(time.strptime(name, "%Y-%m-%d/%H-%M-%S")) <= after
os.makedirs(out := f"outputs/{{name}}")
open(f"{{out}}/result", "w").write(sys.argv[1])"""
    last_lines(open_lab(max_jobs_per_device=4).run(sweep(code, [1, 2, 3, 4]), all_at_once))
    assert sorted(path.read_text() for path in work.glob("outputs/*/*/result")) == list("1234")


def test_a_job_is_not_paused_while_another_waits_for_its_file(open_lab, work):
    def pausing_the_writer(view):
        device = view.devices[0]
        plan = {job.id: ts.Placement(device.address) for job in view.waiting}
        writers = (job for job in device.jobs if job.task.name == "writer" and job.first_step_at)
        return plan | {job.task.id: ts.Placement(device.address, paused=True) for job in writers}

    writer = """import os, time, tensorshare as ts
ts.step(), open("best.pt", "w").write("half")
while not os.path.exists("go"): ts.step(), time.sleep(0.02)
ts.step(), open("best.pt", "w").write("whole")"""
    reader = "until [ -e go ]; do sleep 0.05; done; cat best.pt"
    run = open_lab().run([python(writer, "writer"), ts.Job(reader, "reader")], pausing_the_writer)
    until(lambda: rows(run).paused_s.writer > 0)
    (work / "go").touch()
    assert last_lines(run) == ["", "whole"]


def test_a_failed_job_quotes_its_own_errors_from_a_file_that_all_redirect_to(three_cards):
    code = f"{MEET}meet('all')\nsys.exit(f'fault {{sys.argv[1]}}')"
    errors = rows(three_cards.run(sweep(code, more="2> errors.txt #")).wait()).error
    assert [error.splitlines()[-1] for error in errors] == ["fault 1", "fault 2", "fault 3"]


def test_versions_are_settled_though_a_keeper_is_killed(three_cards, work):
    code = f"""{MEET}open("best.pt", "w").write(sys.argv[1])
print("pid", os.getpid())
meet("all", 4)"""
    run = three_cards.run(sweep(code))
    for name in ("seed=1", "seed=2", "seed=3"):
        keeper = next(p for p in process_of(run, name).parents() if "keeper" in " ".join(p.cmdline()[:4]))
        os.kill(keeper.pid, signal.SIGKILL), psutil.wait_procs([keeper], 0.1)
    (work / "all-test.lock").touch()
    run.wait()
    assert [Path(out, "best.pt").read_text() for out in (*run.results().out, work)] == list("1233")


def test_a_dependent_job_gets_its_parents_version(three_cards):
    jobs = sweep(f"{MEET}open('best.pt', 'w').write(sys.argv[1])\nmeet('all')")
    tests = [ts.Job("cat best.pt", f"test {job.name}", after=job) for job in jobs]
    assert last_lines(three_cards.run([*tests, *jobs]))[:3] == ["1", "2", "3"]
    until(lambda: not (three_cards.path / "tensorshare-claims").exists())
