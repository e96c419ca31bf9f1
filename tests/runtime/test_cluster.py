import os
import socket
import subprocess
import sys
import time
from concurrent.futures import Future
from types import SimpleNamespace

import loopback_ray
import pytest
from helpers import TESTS

import tensorshare as ts
from tensorshare.core.device import DeviceSample, Exit, JobSample
from tensorshare.core.queue import Task
from tensorshare.core.records import DeviceInfo
from tensorshare.runtime import protocol
from tensorshare.runtime.cluster import connection, portable
from tensorshare.runtime.cluster.actor import DeviceActor, Reply
from tensorshare.runtime.cluster.fleet import Fleet
from tensorshare.runtime.cluster.lease import LEASE_S
from tensorshare.runtime.cluster.remote import RemoteDevice
from tensorshare.runtime.keeper.folder import JobFolder

LEASE = "TENSORSHARE_NODE_LEASE_S"
# These tests take minutes, or need a program that CI does not have.
ON_REQUEST = pytest.mark.skipif(
    "TENSORSHARE_TEST_CLUSTERS" not in os.environ, reason="set TENSORSHARE_TEST_CLUSTERS=1"
)


@pytest.mark.timeout(800)  # A script takes a minute, and six times that beside the other tests.
@pytest.mark.parametrize(
    "script",
    [
        *("on_ray", "on_ray_gpus", "on_ray_mps", "on_ray_faults"),
        *(pytest.param(name, marks=ON_REQUEST) for name in ("on_ray_groups", "on_ray_head", "on_ray_uv")),
    ],
)
def test_on_a_real_cluster_that_is_cut_off_from_the_network(script, tmp_path):
    """Each script tells in its functions' names what it checks."""
    if not loopback_ray.possible() or len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs a network namespace and two cores")
    paths = [TESTS, TESTS.parent / "scripts", *filter(None, [os.environ.get("PYTHONPATH")])]
    done = subprocess.run(
        [*loopback_ray.ISOLATED, sys.executable, TESTS / "scripts" / f"{script}.py", tmp_path],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths)), LEASE: "10"},
        capture_output=True,
        text=True,
        timeout=780,
        check=False,
    )
    assert "all is well" in done.stdout, done.stdout + done.stderr


def test_a_new_supervisor_that_cannot_reach_the_cluster_waits_but_lets_a_cancel_end(tmp_path, monkeypatch):
    monkeypatch.setattr(connection, "is_down", lambda address: False)  # The head may only be cut off from us.
    monkeypatch.setenv(LEASE, "0.1")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        info = DeviceInfo("a", "CPU-0@m", "test", machine="m", cluster=f"127.0.0.1:{closed.getsockname()[1]}")
        device = (fleet := Fleet(info, tmp_path, str)).open(info)
        assert device.condition_of(1) == "traceable"
        device.adopt(1)
        fleet.tick(later := time.monotonic() + 3600)
        assert "Cannot join" in device.poll(later).hold
        assert device.poll(later).jobs[1].exit is None
        device.stop(1, later)
        assert device.poll(later).jobs[1].exit

        (suspended := JobFolder.of(tmp_path, 2)).path.mkdir(parents=True)
        suspended.make_room_for_exit()
        suspended.write_exit(0.0, None, suspended="checkpoint")
        assert device.condition_of(2) == "suspended"
        fleet.close()


def remote_device(lab, start):
    """Return a device with no cluster behind it, on which every start has the outcome `start`."""
    starter = SimpleNamespace(start=lambda job, infos: start)
    return RemoteDevice(DeviceInfo("a", "a@m", "test", machine="m"), lab, starter)


def test_no_job_starts_on_a_cluster_once_the_supervisors_package_has_been_upgraded(tmp_path, monkeypatch):
    device = remote_device(tmp_path, Future())
    device.actor = object()
    device.receive(Reply(1.0, DeviceSample(None, {}), {}), now=1.0)
    assert device.poll(1.0).hold == ""
    monkeypatch.setattr(protocol, "installed", lambda: protocol.PROTOCOL + 1)
    assert device.poll(1.0).hold == protocol.UPGRADED


def test_an_actor_refuses_a_supervisor_of_another_protocol():
    with pytest.raises(ts.DeviceError, match="Install the same version on each machine"):
        DeviceActor(protocol.PROTOCOL + 1, [], "key", None)


@pytest.mark.parametrize("running", [True, False])
def test_after_a_start_that_failed_only_the_machine_says_that_the_job_is_not_running(tmp_path, running):
    (start := Future()).set_exception(ts.DeviceError("its actor died"))
    device = remote_device(tmp_path, start)
    device.actor = object()
    device.start(Task(1, "job", "w", 2.0, None, (), ""), 0.0)
    assert device.poll(1.0).jobs[1].exit is None
    assert device.desired_states()[1].started
    found = JobSample(exit=None if running else Exit(1.0, None, "has vanished", lost=True))
    device.receive(Reply(1.0, DeviceSample(None, {1: found}), {}), now=1.0)
    assert device.poll(2.0).jobs[1].exit == (
        None if running else Exit(1.0, None, "could not start: its actor died")
    )


def test_a_bad_lease_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv(LEASE, "0")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(ts.InputError, match="positive number"):
            ts.Lab(tmp_path, cluster=f"127.0.0.1:{closed.getsockname()[1]}")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"cluster": "ray://head:10001"}, "ray:// will not do"),
        ({"cluster": 6379}, "HOST:PORT"),
        ({"cluster": "auto", "devices": ["cpu:0"]}, "devices or cluster"),
        ({"shared": "/data"}, "Give cluster="),
    ],
)
def test_a_bad_cluster_is_refused_before_anything_is_made(tmp_path, options, words):
    with pytest.raises(ts.InputError, match=words):
        ts.Lab(tmp_path / "lab", **options)
    assert not (tmp_path / "lab").exists()


def test_a_cluster_that_is_down_is_reported_at_once(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(ts.DeviceError, match=r"Cannot join the Ray cluster .* refused"):
            ts.Lab(tmp_path, cluster=f"127.0.0.1:{closed.getsockname()[1]}")


def test_a_job_travels_with_only_its_own_env_and_finds_its_files_in_the_copy(tmp_path, monkeypatch):
    monkeypatch.setenv("ONLY_HERE", "1")
    job = ts.Job([sys.executable, tmp_path / "train.py", "/data/x"], cwd=tmp_path, env={"A": "b"})
    [launch] = portable.packed([job], "", dry_run=False)
    assert (launch.env, launch.suspend) == ({"A": "b"}, "never")
    (copy := portable.copy_in(tmp_path / "node", launch.portable["copy"])).mkdir(parents=True)
    there = portable.unpacked(launch, tmp_path / "node", {})
    assert (there.argv[1:], there.cwd, there.env["A"]) == ([f"{copy}/train.py", "/data/x"], str(copy), "b")
    [in_place] = portable.packed([job], str(tmp_path.parent), dry_run=False)
    assert portable.unpacked(in_place, tmp_path / "node", {}).cwd == str(tmp_path)


def test_another_machines_times_are_put_on_our_clock_and_told_once(tmp_path):
    device = remote_device(tmp_path, Future())
    device.start(Task(1, "job", "w", 2.0, None, (), ""), 0.0)
    sample = DeviceSample(None, {1: JobSample(2, 5000.0, 5001.0, step_ends=[5000.0, 5001.0])})
    device.receive(Reply(5002.0, sample, {}), now=12.0)
    first, again = (device.poll(now).jobs[1] for now in (12.0, 12.1))
    assert (first.step_at, first.step_ends, again.step_at, again.step_ends) == (11, [10, 11], 11, ())
    device.receive(Reply(5003.0, sample, {}), now=15.0)  # a slow reply
    assert device.poll(15.0).jobs[1].step_ends == pytest.approx([10, 11], abs=1e-3)
    device.gone, device.ended_by = True, 17.0
    assert device.poll(16.0).jobs[1].exit is None
    assert device.poll(17.0).jobs[1].exit.lost


@pytest.mark.parametrize("options", [{}, {"restartable": True}, {"retries": 1}])
def test_with_the_head_down_jobs_end_after_their_lease_and_only_a_restartable_one_may_run_again(
    tmp_path, options
):
    [launch] = portable.packed([ts.Job("true", **options)], "", dry_run=False)
    JobFolder.of(tmp_path, 1).prepare(launch)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        info = DeviceInfo("a", "CPU-0@m", "test", machine="m", cluster=f"127.0.0.1:{closed.getsockname()[1]}")
        device = (fleet := Fleet(info, tmp_path, str)).open(info)
        device.adopt(1)
        fleet.tick(now := time.monotonic())
        assert device.poll(now + LEASE_S).jobs[1].exit is None
        end = device.poll(now + 2 * LEASE_S).jobs[1].exit
        assert (end.lost, end.may_have_finished, launch.keep) == (True, not options, bool(options))
        fleet.close()
