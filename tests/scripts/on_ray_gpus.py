"""A lab that shares fake GPUs with another Ray user. test_cluster.py runs this with no network."""

import json
import os
import sys
from pathlib import Path

import loopback_ray
import pytest
import ray
from helpers import STEPPER, TESTS, alive, process_of, until
from ray_checks import PATIENCE_S, jobs_of, outcomes, replace_supervisor, reported, wait_for

import tensorshare as ts
from tensorshare.core.files import try_lock
from tensorshare.runtime.cluster.actor_pool import OUTDATED, UNRESERVED
from tensorshare.runtime.cluster.places import lab_key, node_folder
from tensorshare.runtime.isolation import library

root = Path(sys.argv[1])
CARDS = ["GPU-a", "GPU-b", "GPU-c", "GPU-d"]
(root / "nvml.json").write_text(json.dumps([{"uuid": uuid} for uuid in CARDS]))
os.environ |= {
    "FAKE_NVML": str(root / "nvml.json"),
    "PYTHONPATH": f"{TESTS / 'fakes'}{os.pathsep}{os.environ['PYTHONPATH']}",
    "CUDA_VISIBLE_DEVICES": "3,2,1,0",  # Ray's numbers then differ from NVML's.
    "SET_BEFORE_RAY_START": "1",
}
for name in ("OMP_NUM_THREADS", "LD_PRELOAD"):
    os.environ.pop(name, None)


@ray.remote(num_gpus=1, num_cpus=0)
class OtherUser:
    def card(self):
        return CARDS[int(ray.get_gpu_ids()[0])]


def card_of(process):
    visible = process.environ()["CUDA_VISIBLE_DEVICES"]
    return CARDS[int(visible)] if visible.isdecimal() else visible


def stepping(run):
    return [name for name, job in jobs_of(run).items() if job.status.on_device and job.status.steps_done]


def is_held(run, reason):
    return reason in run._store.waits.holds().values()


def our_actors():
    return [each["name"] for each in ray.util.list_named_actors(all_namespaces=True)]


def actor_on(card):
    actors = [ray.get_actor(name, "tensorshare") for name in our_actors()]
    return next(actor for actor in actors if ray.get(actor.address.remote()).startswith(card))


def leave_an_earlier_release_at_work(lab):
    """Stand in for its actor and for a keeper, and return the actor's name and the keeper's lock."""
    key, machine = lab_key(lab.path), ray.nodes()[0]["NodeID"]
    name = f"{key}-gpu0@{machine}"
    OtherUser.options(name=name, namespace="tensorshare", lifetime="detached", num_gpus=0).remote()
    (job := node_folder(key, machine) / "jobs/99").mkdir(parents=True)
    return name, try_lock(job / "keeper.lock")


def its_actor_is_ended_only_after_its_job(run, name, lock):
    until(lambda: is_held(run, OUTDATED), PATIENCE_S)
    assert our_actors() == [name]
    os.close(lock)
    until(lambda: name not in our_actors(), PATIENCE_S)


def jobs_keep_off_another_users_gpu(run, other):
    taken = ray.get(other.card.remote())
    until(lambda: len(stepping(run)) == 2, PATIENCE_S)
    assert {card_of(process_of(run, name)) for name in stepping(run)} == {"GPU-a", "GPU-b"}
    assert taken == "GPU-d"
    until(lambda: is_held(run, UNRESERVED))
    ray.kill(other)
    until(lambda: len(stepping(run)) == 3, PATIENCE_S)
    until(lambda: ray.available_resources().get("GPU") == 1, PATIENCE_S)  # The lab lets go of GPU-c.
    assert ray.get(OtherUser.remote().card.remote()) == "GPU-c"


def jobs_have_the_environment_of_ray_start(run):
    job = process_of(run, until(lambda: stepping(run), PATIENCE_S)[0])
    assert "OMP_NUM_THREADS" not in job.parent().environ()  # So the job gets the device's own default.
    assert not job.environ().keys() & {"RAY_JOB_ID", "RAY_RAYLET_PID"}
    assert job.environ()["LD_PRELOAD"].startswith(
        str(library.built().parent)
    )  # Ray's allocator is not first.
    assert job.environ()["SET_BEFORE_RAY_START"] == "1"


def a_new_supervisor_finds_the_same_actors(run, lab):
    before = {name: ray.get_actor(name, "tensorshare") for name in our_actors()}
    assert {job.attempt for job in replace_supervisor(lab, run).values()} == {1}
    until(lambda: not run._store.waits.holds(), PATIENCE_S)
    assert {name: ray.get_actor(name, "tensorshare") for name in our_actors()} == before


def a_job_outlives_its_actor_until_its_gpu_is_anothers(run):
    job = process_of(run, "a")
    keeper, card = job.parent(), card_of(job)
    rivals = [OtherUser.remote()]
    assert ray.get(rivals[0].card.remote()) == "GPU-c"
    rivals.append(OtherUser.remote())  # This one waits for the next GPU that is free.
    ray.kill(actor := actor_on(card))
    with pytest.raises(ray.exceptions.RayActorError):
        until(lambda: not ray.get(actor.address.remote()))
    assert alive(keeper)
    assert ray.get(rivals[1].card.remote()) == card
    assert wait_for(run, lambda row: row.attempt == 2, "a")["a"].status.state == "queued"
    assert not alive(job)
    return rivals


with loopback_ray.cluster(gpus=4, devices="cuda:0 cuda:2 cuda:3") as nodes:
    lab = ts.Lab(root / "lab", cluster=nodes.address, shared=root)
    ray.init(nodes.address, log_to_driver=False)
    ray.get((other := OtherUser.remote()).card.remote())
    earlier = leave_an_earlier_release_at_work(lab)
    line = f"exec {sys.executable} {STEPPER} --steps 1 --wait 0.05 --until end"
    run = lab.run([ts.Job(line, name, cwd=root, restartable=True) for name in "abc"], "dedicated")
    with reported(lab):
        its_actor_is_ended_only_after_its_job(run, *earlier)
        jobs_keep_off_another_users_gpu(run, other)
        jobs_have_the_environment_of_ray_start(run)
        a_new_supervisor_finds_the_same_actors(run, lab)
        rivals = a_job_outlives_its_actor_until_its_gpu_is_anothers(run)
        (root / "end").touch()
        assert sorted(outcomes(run)) == [("done", 1), ("done", 1), ("done", 2)]
        until(lambda: not our_actors())  # Not even the one that was waiting for its GPU is left.
    ray.shutdown()
