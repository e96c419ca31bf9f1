"""Groups, put back and searches on a real Ray cluster. test_cluster.py runs this with no network."""

import math
import sys
from pathlib import Path

import loopback_ray
from helpers import STEPPER, alive, process_of, rows, supervisor_of, until
from ray_checks import PATIENCE_S, jobs_of, outcomes, replace_supervisor, reported, wait_for

import tensorshare as ts

root = Path(sys.argv[1])
project, shared = root / "project", root / "shared"
for folder in (project, shared):
    folder.mkdir()
(project / "train.py").write_text("""import sys, time, tensorshare as ts
x = float(sys.argv[-1])
for step in range(int(sys.argv[1])):
    time.sleep(0.05)
    ts.step()
    print(f"loss={abs(x - 0.3)}")
""")


def a_sweep_fills_both_machines_and_a_new_supervisor_keeps_the_groups(lab):
    command = [
        sys.executable,
        STEPPER,
        "--steps",
        1,
        "--wait",
        0.05,
        "--until",
        shared / "end",
        "--mib",
        "{seed}",
    ]
    run = lab.run(ts.sweep(command, {"seed": range(6)}, max_slowdown=3, cwd=shared))
    wait_for(run, lambda job: job.status.state == "running" and len(job.status.partners) >= 2)
    assert {job.attempt for job in replace_supervisor(lab, run).values()} == {1}
    (shared / "end").touch()
    assert outcomes(run) == [("done", 1)] * 6
    assert run.status().groups().most_jobs.tolist() == [3, 3]


def a_newcomer_that_does_not_fit_is_put_back_with_its_process(lab, is_cancelled):
    """Which of the jobs does not fit depends on the machine's load."""
    lab.drain(lab.devices[1])
    go = shared / f"go-{is_cancelled}"
    line = f"exec {sys.executable} {STEPPER} --busy 0.02 --wait 0 --steps 50 --until {go}"
    run = lab.run([ts.Job(line, name, 1.2, workload=f"{name} {go}", cwd=shared) for name in "abc"])

    def put_back():
        return [
            n for n, job in jobs_of(run).items() if job.status.put_back_s > 5 and job.status.state == "queued"
        ]

    name = until(put_back, PATIENCE_S)[0]
    process = process_of(run, name)
    (supervisor := supervisor_of(lab)).kill()
    until(lambda: not alive(supervisor))
    before_s = jobs_of(run)[name].status.put_back_s
    wait_for(run, lambda job: job.status.put_back_s > before_s + 1, [name])
    assert alive(process)
    if is_cancelled:
        run.cancel(name)
        until(lambda: not alive(process))
    else:  # A job that ended as soon as it was let go would be taken for one that stops by its own clock.
        for other in set("abc") - {name}:
            run.cancel(other)
        steps = jobs_of(run)[name].status.steps_done
        wait_for(run, lambda job: job.status.steps_done > steps + 20, [name])
        assert alive(process)
    go.touch()
    assert dict(zip("abc", outcomes(run), strict=True))[name] == ("cancelled" if is_cancelled else "done", 1)
    lab.undrain()


def a_search_of_a_command_samples_and_prunes(lab):
    """The folder is sent to each machine, so a trial's metric comes back only in its log."""
    command, space = [sys.executable, "train.py", 80], {"x": "uniform(0, 1)"}
    run = lab.search(
        command, space, "loss", trials=14, prune=True, seed=0, cwd=project, max_slowdown=math.inf
    )
    assert outcomes(run) == [("done", 1)] * 14
    found = run.results()
    assert ((found.x - 0.3).abs() - found.loss).abs().max() < 1e-6
    assert found.x.nunique() == 14
    assert "pruned" in repr(run)
    assert rows(run).device.nunique() == 2


def a_search_of_a_function_is_followed_by_its_best(lab):
    def objective(x):
        return (x - 0.3) ** 2

    run = lab.search(objective, {"x": "uniform(0, 1)"}, mode="min", trials=3, name="f", cwd=project)
    after = lab.run(ts.Job("echo {best}", "evaluate", after="f", cwd=project))
    assert outcomes(run) + outcomes(after) == [("done", 1)] * 4
    assert (best := run.best())["result"] == objective(best["x"])
    assert after.logs("evaluate") == best["out"]


with loopback_ray.cluster() as nodes:
    loopback_ray.add_node(nodes, 1)
    lab = ts.Lab(root / "lab", cluster=nodes.address, shared=shared, max_jobs_per_device=3)
    with reported(lab):
        for is_cancelled in (False, True):
            a_newcomer_that_does_not_fit_is_put_back_with_its_process(lab, is_cancelled)
        a_sweep_fills_both_machines_and_a_new_supervisor_keeps_the_groups(lab)
        a_search_of_a_function_is_followed_by_its_best(lab)
        a_search_of_a_command_samples_and_prunes(lab)
        a_search_of_a_command_samples_and_prunes(ts.Lab(root / "unshared", cluster=nodes.address))
