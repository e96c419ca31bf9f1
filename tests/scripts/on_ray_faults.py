"""A job on a Ray cluster whose parts fail in turn. test_cluster.py runs this with no network."""

import os
import signal
import sys
from pathlib import Path

import loopback_ray
from helpers import STEPPER, alive, process_of, supervisor_of, until
from ray_checks import PATIENCE_S, reported, wait_for

import tensorshare as ts

root = Path(sys.argv[1])
# Ray then gives up a silent machine within seconds, and well before its lease is over.
os.environ |= {"RAY_health_check_period_ms": "500", "RAY_health_check_timeout_ms": "1000"}


def attempt(run, number):
    """Wait for this attempt to take steps, and return its process."""
    jobs = wait_for(run, lambda job: job.attempt >= number and job.status.steps_done, ["job"])
    assert jobs["job"].attempt == number
    assert not (root / "twice").exists()
    return process_of(run, "job")


def the_lease_is_renewed_with_no_supervisor(lab, job):
    lease = Path(job.environ()["TENSORSHARE_JOB_DIR"], "lease")
    (supervisor := supervisor_of(lab)).suspend()
    seen = set()
    until(lambda: seen.add(lease.read_bytes()) or len(seen) > 2)
    supervisor.resume()


def raylet_of(node):
    return node.all_processes["raylet"][0].process


def kill(raylet):
    raylet.kill()
    raylet.wait()  # Its workers would take a zombie for alive.


with loopback_ray.cluster(cpus=0) as nodes:
    first = loopback_ray.add_node(nodes, 0)
    lab = ts.Lab(root / "lab", cluster=nodes.address, shared=root)
    stepper = f"{sys.executable} {STEPPER} --steps 1 --wait 0.05 --until end"
    line = f"exec 9>lock; flock -n 9 || touch twice; exec {stepper}"
    once = ts.Job(f"exec {stepper} --tally tally", "once", cwd=root)
    run = lab.run([ts.Job(line, "job", cwd=root, restartable=True), once], "blind")
    with reported(lab):
        the_lease_is_renewed_with_no_supervisor(lab, attempt(run, 1))
        attempt(run, 1).parent().kill()  # With no keeper, nothing would enforce its lease.
        attempt(run, 2)

        second = loopback_ray.add_node(nodes, 1)
        raylet_of(first).send_signal(signal.SIGSTOP)  # To Ray's head, the machine is now cut off.
        job = attempt(run, 3)
        lost = wait_for(run, lambda job: job.status.state != "running", ["once"])["once"]
        assert (lost.status.state, lost.attempt, (root / "tally").read_text()) == (
            "interrupted",
            1,
            "launched\n",
        )
        kill(raylet_of(first))

        kill(raylet_of(second))
        until(lambda: not alive(job), PATIENCE_S)
