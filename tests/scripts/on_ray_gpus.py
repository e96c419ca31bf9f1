"""A lab that shares fake GPUs with another Ray user. test_cluster.py runs this with no network."""

import json
import os
import sys
from pathlib import Path

import loopback_ray
import ray
from helpers import STEPPER, TESTS, alive, process_of, rows, supervisor_of, until

import tensorshare as ts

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
    frame = rows(run)
    return frame.index[(frame.state == "running") & (frame.steps_done > 0)].tolist()


def our_actors():
    return [each["name"] for each in ray.util.list_named_actors(all_namespaces=True)]


def actor_on(card):
    actors = [ray.get_actor(name, "tensorshare") for name in our_actors()]
    return next(actor for actor in actors if ray.get(actor.address.remote()).startswith(card))


def jobs_keep_off_another_users_gpu(run, other):
    taken = ray.get(other.card.remote())
    until(lambda: len(stepping(run)) == 2, 90)
    assert {card_of(process_of(run, name)) for name in stepping(run)} == {"GPU-a", "GPU-b"}
    assert taken == "GPU-d"
    until(lambda: "another Ray job" in str(run.status().holds))
    ray.kill(other)
    until(lambda: len(stepping(run)) == 3, 90)
    until(lambda: ray.available_resources().get("GPU") == 1)  # The lab may not use GPU-c, so it lets that go.
    assert ray.get(OtherUser.remote().card.remote()) == "GPU-c"


def jobs_have_the_environment_of_ray_start(run):
    job = process_of(run, until(lambda: stepping(run), 90)[0])
    assert "OMP_NUM_THREADS" not in job.parent().environ()  # So the job gets the device's own default.
    assert not job.environ().keys() & {"RAY_JOB_ID", "RAY_RAYLET_PID", "LD_PRELOAD"}
    assert job.environ()["SET_BEFORE_RAY_START"] == "1"


def a_new_supervisor_finds_the_same_actors(run, lab):
    before, steps = {name: ray.get_actor(name, "tensorshare") for name in our_actors()}, rows(run).steps_done
    (supervisor := supervisor_of(lab)).kill()
    until(lambda: not alive(supervisor))
    until(lambda: (rows(run).steps_done > steps + 50).all() and not run.status().holds, 90)
    assert {name: ray.get_actor(name, "tensorshare") for name in our_actors()} == before
    assert rows(run).attempt.tolist() == [1] * 3


def a_job_outlives_its_actor_until_its_gpu_is_anothers(run):
    job = process_of(run, "a")
    keeper, card = job.parent(), card_of(job)
    rivals = [OtherUser.remote()]
    assert ray.get(rivals[0].card.remote()) == "GPU-c"
    rivals.append(OtherUser.remote())  # This one waits for the next GPU that is free.
    ray.kill(actor_on(card))
    assert ray.get(rivals[1].card.remote()) == card
    assert alive(keeper)
    until(lambda: rows(run).attempt.a == 2, 90)
    assert not alive(job)
    assert rows(run).state.a == "queued"
    return rivals


with loopback_ray.cluster(gpus=4, devices="cuda:0 cuda:2 cuda:3") as nodes:
    lab = ts.Lab(root / "lab", cluster=nodes.address, shared=root)
    ray.init(nodes.address, log_to_driver=False)
    ray.get((other := OtherUser.remote()).card.remote())
    line = f"exec {sys.executable} {STEPPER} --steps 1 --wait 0.05 --until end"
    run = lab.run([ts.Job(line, name, cwd=root) for name in "abc"], "dedicated")
    try:
        jobs_keep_off_another_users_gpu(run, other)
        jobs_have_the_environment_of_ray_start(run)
        a_new_supervisor_finds_the_same_actors(run, lab)
        rivals = a_job_outlives_its_actor_until_its_gpu_is_anothers(run)
        (root / "end").touch()
        assert rows(run.wait(60)).state.tolist() == ["done"] * 3
        until(lambda: not our_actors())  # Not even the one that was waiting for its GPU is left.
    except BaseException:
        print(run, (lab.path / "supervisor.log").read_text(), sep="\n")
        raise
    finally:
        ray.shutdown()
print("all is well")
