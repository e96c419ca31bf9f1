"""A group on a Ray cluster whose head is lost and started anew. test_cluster.py runs this with no network."""

import sys
from pathlib import Path

import loopback_ray
from helpers import STEPPER, alive, process_of, rows, until
from ray_checks import PATIENCE_S, outcomes, reported, wait_for

import tensorshare as ts

root = Path(sys.argv[1])


def job(name, **options):
    stepper = f"{sys.executable} {STEPPER} --steps 1 --wait 0.05 --until end --tally {name}.tally"
    line = f"exec 9>{name}.lock; flock -n 9 || touch twice; exec {stepper}"
    return ts.Job(line, name, cwd=root, **options)


def launches():
    return {file.stem: len(file.read_text().split()) for file in root.glob("*.tally")}


with loopback_ray.cluster(cpus=0) as nodes:
    loopback_ray.add_node(nodes, 0)
    lab = ts.Lab(root / "lab", cluster=(address := nodes.address), shared=root, max_jobs_per_device=3)
    run = lab.run([job("again", restartable=True), job("once"), job("also"), job("waiting")], "blind")
    with reported(lab):
        started = ["again", "once", "also"]
        wait_for(run, lambda row: row.status.steps_done, started)
        processes = [process_of(run, name) for name in started]
        nodes.head_node.kill_gcs_server()
        until(lambda: not any(map(alive, processes)), PATIENCE_S)
        wait_for(run, lambda row: row.status.state != "running")
        assert rows(run).state.to_dict() == {
            "again": "queued",
            "once": "interrupted",
            "also": "interrupted",
            "waiting": "queued",
        }
        until(lambda: "its head is down" in " ".join(run.status().holds), PATIENCE_S)

        loopback_ray.start_anew(nodes, address, 1)
        wait_for(run, lambda row: row.status.steps_done, ["again", "waiting"])

        nodes.head_node.kill_gcs_server()  # This time, it is back before the supervisor has given it up.
        loopback_ray.start_anew(nodes, address, 1)
        wait_for(run, lambda row: row.attempt == 3 and row.status.steps_done, ["again"])
        run.retry("once")
        (root / "end").touch()
        assert sorted(outcomes(run)) == [("done", 2), ("done", 3), ("interrupted", 1), ("interrupted", 1)]
        assert launches() == {"again": 3, "once": 2, "also": 1, "waiting": 1}
        assert not (root / "twice").exists()
