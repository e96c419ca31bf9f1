"""Leaves a lab in mid-run. The upgrade test runs this under a release, so it uses the public API alone."""

import os
import sys
import threading
import time
from pathlib import Path

import tensorshare as ts
from tensorshare import Placement, match

STEPPER = [sys.executable, Path(__file__).with_name("stepper.py")]


class OneEach:
    """A user's policy, which refers to our names and reads what the manual promises of a running job."""

    def decide(self, view):
        assert match([[0, 1], [1, 0]]) == [(0, 1)]
        for job in (job for device in view.devices for job in device.jobs):
            assert job.budget.slack_s() > 0
            assert not job.paused
        idle = [device for device in view.devices if not device.jobs]
        return {job.id: Placement(device.address) for job, device in zip(view.waiting, idle, strict=False)}


def stepper(name, *flags):
    return ts.Job([*STEPPER, "--steps", 9, "--until", f"end-{name}", *flags], name, float("inf"))


def wait_for(condition):
    while not condition():
        time.sleep(0.05)


lab, timed = ts.Lab("lab", "cpu:0"), stepper("timed")
lab.profile(timed, seconds=0.1)
jobs = [
    stepper("suspended", "--checkpoint", 0.1),
    stepper("running"),
    ts.Job([*STEPPER, "--steps", 5], "waiting"),
]
run = lab.run(jobs, OneEach())
wait_for(lambda: run.to_frame().steps_done[0] > 20)
run.suspend("suspended")
wait_for(lambda: run.to_frame().steps_done[1] > 0)
threading.Thread(target=lab.measure_pairs, args=([(timed, timed)],), kwargs={"seconds": 1}).start()
wait_for(Path("lab/jobs/5/launch.json").exists)
lab.run(ts.Job(lambda: 6 * 7, "last") if hasattr(run, "result") else ts.Job("true", "last"))
os._exit(0)  # Like a notebook that is killed, this leaves the measurement queued.
