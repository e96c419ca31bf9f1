"""Leaves a lab in mid-run. The upgrade test runs this under a release, so it uses the public API alone."""

import sys
import time
from pathlib import Path

import tensorshare as ts
from tensorshare import Placement, match

HERE, folder = Path(__file__).parent, Path(sys.argv[1])


class OneEach:
    """A user's policy. It holds a model, and reads all that the manual promises of a running job."""

    def __init__(self):
        self.model = ts.fit(ts.datasets.bundled(), "completion")

    def decide(self, view):
        assert match([[0, 1], [1, 0]]) == [(0, 1)]
        assert self.model.table.jobs
        for job in (job for device in view.devices for job in device.jobs):
            assert len(job.room) == (job.task.workers if job.task.workers > 1 else 0)
            assert job.budget.slack_s() > 0 and job.move_s != 0 and not job.paused  # noqa: PT018
            assert job.leaving in (True, False)
        idle, plan = [device for device in view.devices if not device.jobs], {}
        for job in view.waiting:
            taken, idle = [device.address for device in idle[: job.workers]], idle[job.workers :]
            if len(taken) == job.workers:
                plan[job.id] = Placement(taken[0], others=tuple(taken[1:]))
        return plan


def stepper(name, *flags, **options):
    command = [sys.executable, HERE / "stepper.py", "--steps", 9, "--until", folder / f"end-{name}", *flags]
    return ts.Job(command, name, float("inf"), **options)


lab = ts.Lab(folder / "lab")
server = [sys.executable, HERE / "server.py", folder / "orders"]
served = lab.run(ts.Job(server, "service", objective=ts.Objective(100.0, window_s=0.5)))
jobs = [stepper("suspended", "--checkpoint", 0.1), stepper("ranks", workers=2), stepper("first")]
run = lab.run([*jobs, ts.Job("true", "later", after="ranks")], OneEach())
while run.to_frame().steps_done[:3].min() < 20 or not served.status().services().windows_met[0]:
    time.sleep(0.2)
run.suspend("suspended")
