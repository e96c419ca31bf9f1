"""A job on a Ray cluster whose parts fail in turn. test_cluster.py runs this with no network."""

import os
import signal
import sys
import time
from pathlib import Path

import loopback_ray
from helpers import STEPPER, alive, process_of, rows, supervisor_of, until

import tensorshare as ts

root, LEASE_S = Path(sys.argv[1]), float(os.environ["TENSORSHARE_NODE_LEASE_S"])
# Ray then gives up a silent machine within seconds, and well before its lease is over.
os.environ |= {"RAY_health_check_period_ms": "500", "RAY_health_check_timeout_ms": "1000"}


def attempt(run, number):
    """Wait for this attempt to take steps, and return its process."""
    until(lambda: (job := rows(run).loc["job"]).attempt >= number and job.steps_done, 90)
    assert not (root / "twice").exists()
    assert rows(run).attempt.job == number
    return process_of(run, "job")


def a_silent_supervisor_costs_no_job(lab, job):
    (supervisor := supervisor_of(lab)).suspend()
    time.sleep(1.25 * LEASE_S)
    supervisor.resume()
    assert alive(job)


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
    run = lab.run(ts.Job(line, "job", cwd=root), "dedicated")
    try:
        a_silent_supervisor_costs_no_job(lab, attempt(run, 1))
        attempt(run, 1).parent().kill()  # With no keeper, nothing would enforce its lease.
        attempt(run, 2)

        second = loopback_ray.add_node(nodes, 1)
        raylet_of(first).send_signal(signal.SIGSTOP)  # To Ray's head, the machine is now cut off.
        job = attempt(run, 3)
        kill(raylet_of(first))

        kill(raylet_of(second))
        until(lambda: not alive(job))
        loopback_ray.add_node(nodes, 0)
        attempt(run, 4)
        (root / "end").touch()
        assert rows(run.wait(60)).state.job == "done"
    except BaseException:
        print(run, (lab.path / "supervisor.log").read_text(), sep="\n")
        raise
print("all is well")
