"""Jobs of several workers, as real gloo processes on two cores."""

import json
import math
import os
import sys

import pytest
from helpers import TESTS, alive, drawn, profile, python, rows, supervisor_of, until

import tensorshare as ts
from tensorshare.runtime.keeper.folder import JobFolder
from tensorshare.runtime.keeper.orphans import marked_processes
from tensorshare.runtime.store import Store

CORES = sorted(os.sched_getaffinity(0))
pytestmark = pytest.mark.skipif(len(CORES) < 2, reason="needs two cores")
TORCHRUN = ["-m", "torch.distributed.run"]

CRASHES = """import os, sys, time, tensorshare as ts
while not (os.environ["RANK"] == "1" and os.path.exists("crash")):
    time.sleep(0.05), ts.step()
sys.exit("rank 1 has a bad batch")"""


@pytest.fixture
def lab(open_lab):
    return open_lab(["cpu:0", "cpu:1"])


def ranked(name, *flags, launcher=()):
    command = [sys.executable, *launcher, TESTS / "scripts" / "ranked.py", *flags]
    return ts.Job(command, name, math.inf, workload="ddp", workers=2)


def ranks_of(run, name):
    lines = [json.loads(line) for line in run.logs(name).splitlines() if line.startswith("{")]
    return sorted(lines, key=lambda line: line["rank"])


def test_two_jobs_share_both_devices_and_one_ranks_failure_spares_the_other_job(lab, tmp_path):
    go, crash = tmp_path / "go", tmp_path / "crash"
    jobs = [
        ranked("by torchrun", "--steps", 2000, "--until", go, launcher=TORCHRUN),
        python(CRASHES, "plain", max_slowdown=math.inf, workload="ddp", workers=2, cwd=tmp_path),
    ]
    kind = lab.measurements().device
    Store(lab.path).measurements.add_profile(
        profile(jobs[0].profile_key, 0.05, 0.1, kind, peak_memory_mib=10.0)
    )
    run = lab.run(jobs)
    until(lambda: (rows(run).steps_done > 5).all(), 120)
    assert rows(run).partners.tolist() == [["plain"], ["by torchrun"]]
    assert lab.usage(0.01).to_frame().jobs.map(len).tolist() == [2, 2]
    with pytest.raises(ts.InputError, match="several workers"):
        run.migrate("plain", "cpu:1")
    (supervisor := supervisor_of(lab)).kill()
    until(lambda: not alive(supervisor))
    crash.touch()
    until(lambda: rows(run).state["plain"] == "failed")
    assert marked_processes([JobFolder.of(lab.path, 2)]) == [[]]
    go.touch()
    report = run.wait(120)
    assert rows(report).state.tolist() == ["done", "failed"]
    assert "rank 1 has a bad batch" in run.logs("plain")
    first, second = ranks_of(run, "by torchrun")
    assert (first["cores"], second["cores"], first["weights"]) == (CORES[:1], CORES[1:2], second["weights"])
    assert rows(report).device.iloc[0] == f"cpu:0 cpu:1, {kind}"
    assert len(report.stays()) == 4
    assert "cpu:1" in drawn(ts.widgets.run_timeline(report))


def undisturbed_weights(steps):
    """Train as the two ranks of ranked.py do, in this one process."""
    import torch

    with torch.random.fork_rng():
        nets, generators = [], []
        for rank in range(2):
            torch.manual_seed(rank)
            nets.append(torch.nn.Linear(4, 1))
            generators.append(torch.Generator().set_state(torch.get_rng_state()))
    net = nets[0]
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01, momentum=0.9)
    for _ in range(steps):
        optimizer.zero_grad()
        for generator in generators:
            (net(torch.randn(8, 4, generator=generator)).square().mean() / 2).backward()
        optimizer.step()
    return net.weight.tolist()


@pytest.mark.parametrize("wrapper", [(), ("--scheduled",)], ids=["DDP", "schedule_gradients"])
def test_a_pause_trips_no_timeout_and_neither_it_nor_a_suspension_changes_the_weights(lab, tmp_path, wrapper):
    go, hold = tmp_path / "go", tmp_path / "hold"

    def policy(view):
        room = [device.address for device in view.devices]
        idle = not any(device.jobs for device in view.devices)
        plan = {job.id: ts.Placement(room[0], others=tuple(room[1:])) for job in list(view.waiting)[:idle]}
        return plan | {job.task.id: ts.Placement(room[0], hold.exists()) for job in view.devices[0].jobs}

    flags = ("--steps", 400, "--until", go, "--checkpoint", "--timeout-s", 4, *wrapper)
    run = lab.run(ranked("disturbed", *flags), policy)
    until(lambda: rows(run).steps_done["disturbed"] > 3, 120)
    hold.touch()
    until(lambda: rows(run).paused_s["disturbed"] > 5)
    hold.unlink()
    run.suspend("disturbed")
    go.touch()
    run.resume("disturbed")
    ended = rows(run.wait(180))
    assert (ended.state.tolist(), ended.steps_done.tolist()) == (["done"], [400])
    resumed = ranks_of(run, "disturbed")
    assert [rank["weights"] for rank in resumed] == [undisturbed_weights(400)] * 2
    assert resumed[0]["taken"] == resumed[1]["taken"] < 400


def test_each_rank_is_profiled_and_the_slowest_waits_least(lab, tmp_path):
    profiles = lab.profile(ranked("uneven", "--steps", 9999, "--until", tmp_path / "never"), seconds=3)
    waits = profiles.ranks().comm_share
    assert waits[0] > waits[1] + 0.2
    assert profiles.to_frame().comm_share[0] == waits[1]
    assert profiles.ranks().peak_memory_mib.gt(50).all()
    assert f"{waits[1]:.0%} of a step waits for the network" in str(profiles)


def test_the_interleaved_pipeline_trains_and_its_bubbles_are_measured_and_drawn(lab):
    job = ts.workloads.pipeline(2, 2, 2, steps=20)
    profiles = lab.profile(job, seconds=1, timeout_s=120)
    assert profiles.ranks().comm_share.between(0.02, 0.98).tolist() == [True, True]
    assert "schedule_gradients" not in str(profiles)
    picture = drawn(ts.widgets.pipeline_timeline(ts.pipeline_schedule(2, 2, 2), profiles))
    assert "1 / 5 = 20.0%" in picture
    assert f"stage 1: {profiles.ranks().comm_share[1]:.0%} idle" in picture


def test_a_job_takes_all_of_its_devices_or_none_and_is_not_overtaken(lab, tmp_path):
    waits = f"import os, time\nwhile not os.path.exists({str(tmp_path / 'go')!r}): time.sleep(0.02)"
    says = "import os; os.write(1, b'%s of %s\\n' % (os.environb[b'RANK'], os.environb[b'WORLD_SIZE']))"
    run = lab.run([python(waits, "first"), python(says, "large", workers=2), python("", "last")], "dedicated")
    until(lambda: rows(run).run_s["first"] > 0.5)
    assert rows(run).state.tolist() == ["running", "queued", "queued"]
    (tmp_path / "go").touch()
    assert rows(run.wait()).state.tolist() == ["done"] * 3
    assert sorted(run.logs("large").splitlines()) == ["0 of 2", "1 of 2"]


def test_what_could_never_run_is_refused(lab):
    large, two = python("", "large", workers=3), python("", "two", workers=2)
    for call in (lab.run, lab.profile):
        with pytest.raises(ts.InputError, match=r"3 workers.* This lab has 2"):
            call(large)
    with pytest.raises(ts.InputError, match="for jobs of one worker"):
        lab.measure_pairs([two, python("")])
    with pytest.raises(ts.InputError, match="workers"):
        python("", workers=0)
    assert lab.runs() == []
