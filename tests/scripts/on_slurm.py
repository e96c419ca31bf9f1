"""Batch scripts with no flags on a real Slurm, whose GPUs are pretend ones. test_slurm.py runs this."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import loopback_slurm
import psutil
from helpers import alive, rows, until

import tensorshare as ts

PATIENCE_S = 180
root = Path(sys.argv[1])
(root / "nvml.json").write_text(json.dumps([{"uuid": f"GPU-{n}", "bus": n} for n in range(2)]))
os.environ |= {"FAKE_NVML": str(root / "nvml.json"), "XDG_DATA_HOME": str(root / "home")}
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
os.environ.pop("CUDA_VISIBLE_DEVICES", None)

TRAIN = """import os, sys, time
n = int(sys.argv[-1])
with open(f"{os.environ['TALLY']}/{os.environ['SLURM_JOB_ID']}-{n}", "a") as tally:
    tally.write(os.environ["CUDA_VISIBLE_DEVICES"])
while n >= 2 and not os.path.exists("go"):
    time.sleep(0.2)
print(f"acc={n / 10}")
with open(os.environ["TENSORSHARE_OUT"] + "/model.txt", "w") as model:
    model.write(str(n))
"""
SWEEP = """#!/bin/bash
#SBATCH --gpus=1
tensorshare run --grid n=0..3 -- python train.py
tensorshare results --csv results.csv
"""
STUDY = """import os, time, tensorshare as ts
def train(x):
    for step in ts.Checkpoint(every_s=0.1).loop(range(10**9)):
        if x != 1 or "SLURM_RESTART_COUNT" in os.environ:
            return step
        if step == 20:
            open(f"{os.environ['TALLY']}/stepped", "w").close()
        time.sleep(0.05)
lab = ts.Lab()
if os.path.exists("search"):
    line = "until [ $X = 7 -a -e go ]; do touch $TALLY/trying; sleep 0.2; done; echo loss={x}"
    run = lab.search(line, {"x": [7]}, "loss", trials=3, env={"X": "{x}"})
else:
    run = lab.run(ts.sweep(train, {"x": range(2)}))
    run.add(ts.Job("true", "evaluate", after="x=1"))
run.wait()
"""


def output(*command, check=True):
    return subprocess.run(command, capture_output=True, text=True, check=check).stdout.strip()


def project(name, **files):
    (folder := root / name).mkdir()
    os.chdir(folder)
    for file, text in files.items():
        Path(file.replace("_", ".")).write_text(text)
    (tally := root / f"{name}-tally").mkdir()
    os.environ["TALLY"] = str(tally)
    return tally


def sbatch(*words):
    return output("sbatch", "--parsable", *words)


def wait_for_ends(*jobs):
    until(lambda: not {*jobs} & {*output("squeue", "-h", "-o%F").split()}, PATIENCE_S)


def left_of(job):
    found = psutil.process_iter(["environ"])
    return [each for each in found if (each.info["environ"] or {}).get("SLURM_JOB_ID") == job and alive(each)]


def latest(lab):
    return ts.Lab(f"tensorshare-labs/{lab}").runs()[-1]


def a_sweep_goes_on_after_its_time_limit_on_another_gpu():
    tally = project("sweep", train_py=TRAIN, job_sh=SWEEP)
    first = sbatch("--time=1", "job.sh")
    until((tally / f"{first}-2").exists, PATIENCE_S)
    twin = sbatch("job.sh")
    until((tally / f"{twin}-2").exists, PATIENCE_S)
    assert sorted(lab.name for lab in Path("tensorshare-labs").glob("job*")) == ["job.sh", "job.sh+2"]
    watched = latest("job.sh")
    until(lambda: rows(watched).state.tolist()[:3] == ["done", "done", "running"])
    assert not watched.status().stalled
    assert "tensorshare-labs/job.sh" in output("tensorshare", "status")
    output("scancel", twin)
    wait_for_ends(first, twin)
    assert "DUE TO TIME LIMIT" in Path(f"slurm-{first}.out").read_text()
    until(lambda: not left_of(first) and not left_of(twin))
    until(lambda: rows(watched).state.tolist()[:2] == ["done"] * 2 and watched.finished)

    blocker = sbatch("--gpus=1", "--wrap", "sleep 999")
    Path("go").touch()
    wait_for_ends(second := sbatch("job.sh"))
    output("scancel", blocker)
    assert {file.read_text() for file in tally.glob(f"{first}-*")} == {"0"}
    ran = {file.name: file.read_text() for file in tally.glob(f"{second}-*")}
    assert ran == {f"{second}-2": "1", f"{second}-3": "1"}
    assert len(Path("results.csv").read_text().splitlines()) == 5
    shown = output("tensorshare", "results", "--lab", "tensorshare-labs/job.sh", "--best", "acc", "--json")
    assert Path(json.loads(shown)["jobs"][0]["out"], "model.txt").read_text() == "3"
    assert not list(Path("tensorshare-labs").glob("*/lab.sqlite-*"))  # SQLite has never opened the file.


def array_tasks_and_arguments_have_labs_of_their_own():
    project("array", job_sh='#!/bin/sh\nsrun tensorshare run -- "echo $1$SLURM_ARRAY_TASK_ID"\n')
    wait_for_ends(sbatch("--array=0-1", "job.sh"), sbatch("job.sh", "a"))
    runs = [latest(lab.name) for lab in Path("tensorshare-labs").glob("job*")]
    assert sorted(run.logs("*") for run in runs) == ["0", "1", "a"]


def requeued(job):
    """Requeue a job, and signal all of its processes, as Slurm does if it tracks them by control group."""
    processes = left_of(job)
    output("scontrol", "requeue", job)
    for process in processes:
        with suppress(psutil.Error):
            process.terminate()
    until(lambda: output("squeue", "-h", "-o%T", "-j", job) == "PENDING", PATIENCE_S)
    Path("go").touch()
    time.sleep(1)  # Slurm kills a job that starts again within the second in which it was requeued.
    output("scontrol", "update", f"JobId={job}", "StartTime=now")
    wait_for_ends(job)
    return latest("wrap")


def a_requeued_function_goes_on_from_its_checkpoint():
    tally = project("functions", study_py=STUDY)
    job = sbatch("--gpus=1", "--wrap", "python study.py")
    until((tally / "stepped").exists, PATIENCE_S)
    run = requeued(job)
    assert rows(run).state.tolist() == ["done"] * 3, run
    assert (run.id, rows(run).attempt["x=0"], run.result("x=1") > 10) == (1, 1, True)


def a_requeued_search_goes_on():
    tally = project("search", study_py=STUDY, search="")
    job = sbatch("--gpus=1", "--wrap", "python study.py")
    until((tally / "trying").exists, PATIENCE_S)
    run = requeued(job)
    assert (run.id, run.results().loss.tolist()) == (1, [7] * 3), run


def no_job_outlives_a_script_that_does_not_wait():
    tally = project("hasty")
    line = (
        f"tensorshare submit -- 'touch $TALLY/began; sleep 999'; until [ -e {tally}/began ]; do sleep 1; done"
    )
    wait_for_ends(job := sbatch("--gpus=1", "--wrap", line))
    until(lambda: not left_of(job))
    assert rows(latest("wrap")).state.tolist() == ["interrupted"]


with loopback_slurm.cluster():
    try:
        no_job_outlives_a_script_that_does_not_wait()
        array_tasks_and_arguments_have_labs_of_their_own()
        a_requeued_function_goes_on_from_its_checkpoint()
        a_requeued_search_goes_on()
        a_sweep_goes_on_after_its_time_limit_on_another_gpu()
    except BaseException:
        for log in (*Path().glob("slurm-*.out"), *Path().glob("tensorshare-labs/*/supervisor.log")):
            print(log, log.read_text(), sep="\n")
        raise
print("all is well")
