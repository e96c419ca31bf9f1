"""Fills the small disk of a lab under its jobs, and prints as JSON what a user then sees. It runs there."""

import contextlib
import json
import subprocess
import sys
import time
import warnings
from pathlib import Path

import tensorshare as ts
from tensorshare.api import handle

GATE = (
    "import os, time, tensorshare as ts\nprint('ready')\nwhile not os.path.exists('go'): time.sleep(0.05)\n"
)
LOGS = "for step in range(400): ts.log(loss=step)\n"


def until(condition):
    give_up_at = time.monotonic() + 60
    while not (value := condition()):
        assert time.monotonic() < give_up_at, run.status()
        time.sleep(0.1)
    return value


def all_at_once(view):
    return {job.id: ts.Placement(view.devices[0].address) for job in view.waiting}


def returns():
    exec(GATE)
    ts.log(loss=1)
    print("trained")
    return {"accuracy": 0.5, "weights": bytes(50_000)}


def states():
    return {name: state for name, state, *_ in run.status().cells()[1]}


lab = ts.Lab("lab", "cpu:0", max_jobs_per_device=6)
scripts = {
    "logs": LOGS,
    "prints": "for step in range(2000): print(f'step {step} loss {step}')",
    "floods": "while True: print('x' * 99)",
    "leaves": LOGS + "os._exit(0)",
    "sleeps": "time.sleep(600)",
}
jobs = [ts.Job([sys.executable, "-c", GATE + code], name) for name, code in scripts.items()]
run = lab.run([*jobs, ts.Job(returns, "returns")], all_at_once, on_finish="touch finished")
until(lambda: all(run.logs(name) for name in states()))
Path("lab/lab.reserve").unlink()  # A runaway writer would take this room as soon as it was freed.
with contextlib.suppress(OSError), Path("ballast").open("ab", buffering=0) as ballast:
    while True:
        ballast.write(bytes(4096))
Path("go").touch()
until(lambda: list(states().values()).count("running") == 3 and "wait for room" in str(run.status()))
seen = {"full": states()}
status = [sys.executable, "-m", "tensorshare", "status", "--lab", "lab", "--devices", "cpu:0"]
seen["status"] = subprocess.check_output(status, text=True)
handle._WARN_AFTER_S = 0.0
with warnings.catch_warnings(record=True) as warned:
    warnings.simplefilter("always")
    seen["cancelled"] = run.cancel("sleeps"), states()["sleeps"]
    with contextlib.suppress(TimeoutError):
        run.wait(0.1)
seen["warned"] = [str(each.message) for each in warned]
Path("ballast").unlink()
with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    report = run.wait(60)
until(Path("finished").exists)
seen |= {"after": states(), "notes": list(report.notes), "returned": len(run.result("returns")["weights"])}
points = run._metrics.points()
seen["losses"] = {
    name: [v for n, v in zip(points["name"], points["value"], strict=True) if n == name] for name in states()
}
print(json.dumps(seen))
