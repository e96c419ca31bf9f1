"""A lab on a real Ray cluster of two machines. test_cluster.py runs this, cut off from the network."""

import json
import math
import re
import shutil
import subprocess
import sys
from pathlib import Path

import loopback_ray
from helpers import STEPPER, alive, profile, rows, supervisor_of, until

import tensorshare as ts
from tensorshare.core.scheduling import PutBack
from tensorshare.runtime.store import Store

SECRET = "hunter2-and-more"
root = Path(sys.argv[1])
project, shared = root / "project", root / "shared"
for folder in (project, shared):
    folder.mkdir()
shutil.copy(STEPPER, project)
shutil.copy(STEPPER.with_name("ranked.py"), project)


def stepper(name, flags, **options):
    line = f"pwd; echo $API_KEY; {sys.executable} stepper.py {flags} && echo {name} >>{shared}/finished"
    return ts.Job(line, name, math.inf, workload="w", cwd=project, env={"API_KEY": SECRET}, **options)


def loses_a_machine_and_gains_one(nodes, second, lab):
    Store(lab.path).add_profile(profile("w", 0.05, kind=lab.measurements().device, peak_memory_mib=10.0))
    run = lab.run([stepper(name, f"--steps 9 --checkpoint 0.1 --until {shared}/end") for name in "abcd"])
    until(lambda: (rows(run).steps_done > 50).all(), 90)
    before = rows(run)
    assert before.partners.map(len).tolist() == [1] * 4
    lost = before.index[before.device.str.startswith("cpu:1")]
    assert len(lost) == 2
    assert run.logs("a").splitlines()[1] == "*" * len(SECRET)
    assert Path(run.logs("a").splitlines()[0]) != project

    (supervisor := supervisor_of(lab)).kill()
    until(lambda: not alive(supervisor))
    until(lambda: (rows(run).steps_done > before.steps_done + 150).all(), 90)
    assert rows(run).attempt.tolist() == [1] * 4

    nodes.remove_node(second)
    loopback_ray.add_node(nodes, 1)
    until(lambda: ((now := rows(run).loc[lost]).attempt == 2).all() and now.steps_done.all(), 90)
    assert (rows(run).steps_done[lost] > before.steps_done[lost] + 100).all()  # from their checkpoints
    (shared / "end").touch()
    after = rows(run.wait(60))
    assert after.state.tolist() == ["done"] * 4
    assert sorted((shared / "finished").read_text().split()) == list("abcd")
    assert after.attempt.drop(lost).tolist() == [1, 1]
    assert set(after.device[lost]).isdisjoint(before.device)
    assert len(run.devices) == 3
    assert not list(shared.glob("tensorshare-[0-9a-f]*/*"))  # The checkpoints are gone.


def ranks_meet_across_machines(lab):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", project / "ranked.py"]
    run = lab.run(
        [ts.Job(command, "ddp", cwd=project, workers=2), ts.Job("no-such-program", "bad", cwd=shared)],
        "dedicated",
    )
    ended = rows(run.wait(120))
    assert ended.state.tolist() == ["done", "failed"], run
    assert "no-such-program" in ended.error.bad
    assert run.logs("ddp").count('"taken": 60') == 2


def a_job_is_put_back_on_its_machine_and_goes_on(lab):
    """The policy is the test's own, since how much jobs slow each other depends on the machine's load."""
    room = shared / "room"

    def put_back_once(view):
        plan = {job.id: ts.Placement(view.devices[0].address) for job in view.waiting}
        for device in view.devices:
            new = [job for job in device.jobs if job.first_step_at is not None and not job.put_backs]
            plan |= {job.task.id: PutBack(device.address, reason="no room") for job in new}
            plan |= {job.task.id: ts.Placement(device.address) for job in device.put_back if room.exists()}
        return plan

    run = lab.run(ts.Job(f"{sys.executable} {STEPPER} --steps 20 --until stop", cwd=shared), put_back_once)
    until(lambda: rows(run).put_back_s.iloc[0] > 2, 60)
    [job] = rows(run).itertuples()
    assert job.state == "queued"
    assert re.fullmatch(r"put back on cpu:\S+: no room", job.reason), job.reason
    until(lambda: rows(run).put_back_s.iloc[0] > job.put_back_s + 1, 60)
    assert rows(run).steps_done.iloc[0] < job.steps_done + 25  # A second of running would take 48.
    room.touch()
    # A job that ended as soon as it was let go would be taken for one that stops by its own wall clock.
    until(lambda: rows(run).steps_done.iloc[0] > job.steps_done + 30, 60)
    (shared / "stop").touch()
    assert rows(run.wait(60))[["state", "attempt"]].to_numpy().tolist() == [["done", 1]]


def a_silent_coordinator_leaves_nothing_paused(lab):
    def hold(view):
        plan = {job.id: ts.Placement(view.devices[0].address) for job in view.waiting}
        return plan | {j.task.id: ts.Placement(d.address, True) for d in view.devices for j in d.jobs}

    run = lab.run(ts.Job(f"{sys.executable} {STEPPER} --steps 20 && touch free", cwd=shared), hold)
    until(lambda: (rows(run).wait_s + rows(run).paused_s).iloc[0] > 3, 60)
    assert not (shared / "free").exists()
    (supervisor := supervisor_of(lab)).suspend()
    until((shared / "free").exists)
    supervisor.resume()
    assert rows(run.wait(60)).state.tolist() == ["done"]


def doctor_tries_each_machine(address, lab):
    command = [
        sys.executable,
        "-m",
        "tensorshare",
        "doctor",
        "--json",
        "--lab",
        lab.path,
        "--cluster",
        address,
    ]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    found = {each["check"]: each["state"] for each in json.loads(done.stdout)["findings"]}
    assert [found[f"steps on {name.partition('@')[2]}"] for name in lab.devices] == ["ok", "ok"]


with loopback_ray.cluster() as nodes:
    second = loopback_ray.add_node(nodes, 1)
    lab = ts.Lab(root / "lab", cluster=nodes.address, shared=shared, max_jobs_per_device=2)
    assert sorted(name.partition("@")[0] for name in lab.devices) == ["cpu:0", "cpu:1"]
    doctor_tries_each_machine(nodes.address, lab)
    try:
        loses_a_machine_and_gains_one(nodes, second, lab)
        ranks_meet_across_machines(lab)
        a_silent_coordinator_leaves_nothing_paused(lab)
        a_job_is_put_back_on_its_machine_and_goes_on(lab)
    except BaseException:
        print(lab.runs()[-1], (lab.path / "supervisor.log").read_text(), sep="\n")
        raise
    assert lab.usage(0.05).to_frame().total_memory_mib.notna().sum() == 1  # the other has left
    sweep = (ts.synthetic_trace(10), ts.datasets.bundled("cpu"), None, [1, 2], "dedicated")
    assert ts.compare(*sweep, cluster=nodes.address).to_frame().equals(ts.compare(*sweep).to_frame())
print("all is well")
