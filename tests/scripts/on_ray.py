"""A lab on a real Ray cluster of two machines. test_cluster.py runs this, cut off from the network."""

import json
import math
import re
import shutil
import subprocess
import sys
from pathlib import Path

import loopback_ray
from helpers import STEPPER, rows, supervisor_of, until
from ray_checks import PATIENCE_S, outcomes, replace_supervisor, reported, wait_for

import tensorshare as ts
from tensorshare.core.scheduling import PutBack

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


def end(names):
    for name in names:
        (shared / f"end-{name}").touch()


def loses_a_machine_and_gains_one(nodes, second, lab):
    flags = f"--steps 9 --checkpoint 0.1 --wait 0.05 --until {shared}/end"
    run = lab.run([stepper(name, f"{flags}-{name}", restartable=True) for name in "abcd"], "blind")
    before = wait_for(run, lambda job: job.status.steps_done > 20)
    assert [len(job.status.partners) for job in before.values()] == [1] * 4
    lost = [name for name, job in before.items() if job.status.device.endswith(second.node_id)]
    assert len(lost) == 2
    assert run.logs("a").splitlines()[1] == "*" * len(SECRET)
    assert Path(run.logs("a").splitlines()[0]) != project
    assert {job.attempt for job in replace_supervisor(lab, run).values()} == {1}

    nodes.remove_node(second)
    wait_for(run, lambda job: job.attempt == 2, lost)
    end(lost)
    third = loopback_ray.add_node(nodes, 1)
    after = wait_for(run, lambda job: job.status.state == "done", lost)
    for name in lost:
        assert after[name].status.device.endswith(third.node_id)
        assert after[name].status.steps_done > 20  # With no checkpoint, it would have taken only 9 steps.
    end("abcd")
    assert sorted(outcomes(run)) == [("done", 1)] * 2 + [("done", 2)] * 2
    assert sorted((shared / "finished").read_text().split()) == list("abcd")
    assert len(run.devices) == 3
    assert not list(shared.glob("tensorshare-[0-9a-f]*/*"))  # The checkpoints are gone.


def ranks_meet_across_machines(lab):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", project / "ranked.py"]
    run = lab.run(
        [ts.Job(command, "ddp", cwd=project, workers=2), ts.Job("no-such-program", "bad", cwd=shared)],
        "dedicated",
    )
    ended = rows(run.wait(PATIENCE_S))
    assert ended.state.tolist() == ["done", "failed"], run
    assert "no-such-program" in ended.error.bad
    assert run.logs("ddp").count('"taken": 60') == 2


def start_all(view):
    """Return a plan that starts every job. The view has no device until a machine has answered."""
    return {job.id: ts.Placement(device.address) for device in view.devices[:1] for job in view.waiting}


def a_job_is_put_back_on_its_machine_and_goes_on(lab):
    """The policy is the test's own, since how much jobs slow each other depends on the machine's load."""
    room = shared / "room"

    def put_back_once(view):
        plan = start_all(view)
        for device in view.devices:
            new = [job for job in device.jobs if job.first_step_at is not None and not job.put_backs]
            plan |= {job.task.id: PutBack(device.address, reason="no room") for job in new}
            plan |= {job.task.id: ts.Placement(device.address) for job in device.put_back if room.exists()}
        return plan

    line = f"{sys.executable} {STEPPER} --steps 1 --until stop"
    run = lab.run(ts.Job(line, "job", cwd=shared), put_back_once)
    seen = wait_for(run, lambda job: job.status.put_back_s)["job"].status
    assert seen.state == "queued"
    until(lambda: re.fullmatch(r"put back on cpu:\S+: no room", rows(run).reason.job or ""))
    room.touch()
    # A job that ended as soon as it was let go would be taken for one that stops by its own wall clock.
    wait_for(run, lambda job: job.status.state == "running" and job.status.steps_done > seen.steps_done + 5)
    (shared / "stop").touch()
    assert outcomes(run) == [("done", 1)]
    assert rows(run).put_back_s.job >= seen.put_back_s


def a_silent_coordinator_leaves_nothing_paused(lab):
    def hold(view):
        plan = start_all(view)
        stepping = [(job, d.address) for d in view.devices for job in d.jobs if job.first_step_at is not None]
        return plan | {job.task.id: ts.Placement(address, paused=True) for job, address in stepping}

    line = f"{sys.executable} {STEPPER} --steps 1 --until go && touch free"
    run = lab.run(ts.Job(line, cwd=shared), hold)
    wait_for(run, lambda job: job.status.paused_s)
    (supervisor := supervisor_of(lab)).suspend()
    (shared / "go").touch()
    until((shared / "free").exists, PATIENCE_S)
    supervisor.resume()
    assert outcomes(run) == [("done", 1)]


def jobs_run_the_code_as_submitted(lab):
    """The gate's folder is used in place. The other folder is first sent once the gate has opened."""
    gate = ts.Job("until [ -e edited ]; do sleep 0.1; done", "gate", cwd=shared)
    folders = {"sent": root / "sent", "in place": shared / "in place"}
    for folder in folders.values():
        folder.mkdir()
        (folder / "train.sh").write_text("echo old")
    run = lab.run(
        [gate, *(ts.Job("sh train.sh", name, cwd=cwd, after=gate) for name, cwd in folders.items())]
    )
    for folder in folders.values():
        (folder / "train.sh").write_text("echo new")
    (shared / "edited").touch()
    run.wait()
    assert [run.logs(name) for name in folders] == ["old", "old"], run


def doctor_tries_each_machine(address, lab):
    options = ["--json", "--lab", lab.path, "--cluster", address]
    command = [sys.executable, "-m", "tensorshare", "doctor", *options]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    found = {each["check"]: each["state"] for each in json.loads(done.stdout)["findings"]}
    assert [found[f"steps on {name.partition('@')[2]}"] for name in lab.devices] == ["ok", "ok"]


with loopback_ray.cluster() as nodes:
    second = loopback_ray.add_node(nodes, 1)
    lab = ts.Lab(root / "lab", cluster=nodes.address, shared=shared, max_jobs_per_device=2)
    assert sorted(name.partition("@")[0] for name in lab.devices) == ["cpu:0", "cpu:1"]
    with reported(lab):
        doctor_tries_each_machine(nodes.address, lab)
        loses_a_machine_and_gains_one(nodes, second, lab)
        ranks_meet_across_machines(lab)
        jobs_run_the_code_as_submitted(lab)
        a_silent_coordinator_leaves_nothing_paused(lab)
        a_job_is_put_back_on_its_machine_and_goes_on(lab)
        assert lab.usage(0.05).to_frame().total_memory_mib.notna().sum() == 1  # The other has left.
        sweep = (ts.synthetic_trace(10), ts.datasets.bundled("cpu"), None, [1, 2], "dedicated")
        assert ts.compare(*sweep, cluster=nodes.address).to_frame().equals(ts.compare(*sweep).to_frame())
