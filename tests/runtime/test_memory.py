"""Sharing never costs a run for want of memory."""

import math
from dataclasses import replace

from helpers import all_logs, profiled, python, rows
from virtual import Cluster, Sim

import tensorshare as ts
from tensorshare.core.records import Peak
from tensorshare.runtime.supervisor.recorder import RAN_AGAIN

# It has too little memory for as long as the other job is there.
VICTIM = """if True:
    import os, time, tensorshare as ts
    while not os.path.exists("grown"):
        time.sleep(0.02), ts.step()
    if not os.path.exists("gone"):
        open("raised", "w")
        raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
"""
GROWER = """if True:
    import pathlib, time, tensorshare as ts
    ballast = b"x" * (300 << 20)
    for step in range(200):
        time.sleep(0.02), ts.step()
        if step == 30:
            pathlib.Path("grown").touch()
        while step == 40 and not pathlib.Path("raised").exists():
            time.sleep(0.02), ts.step()
    pathlib.Path("gone").touch()
"""


def test_the_peak_is_reserved_while_jobs_still_idle():
    sims = [Sim(name, length_s=20, startup_s=10, memory_mib=6400, limit=math.inf) for name in "abc"]
    sims[1].memory_mib = 9000
    Cluster(sims).run()
    assert [sim.status.partners for sim in sims] == [("c",), (), ("a",)]


def test_a_job_crowded_out_is_retried_alone_and_the_lab_learns(lab, tmp_path):
    lab = ts.Lab(lab.path, "cpu:0", max_jobs_per_device=2)
    options = {"max_slowdown": math.inf, "cwd": tmp_path}
    victim, grower = (
        python(
            code,
            name,
            workload=profiled(lab, name, 0.05, peak_memory_mib=50.0, startup_s=0.1).workload,
            **options,
        )
        for code, name in ((VICTIM, "victim"), (GROWER, "grower"))
    )
    run = lab.run([grower, victim, replace(victim, name="next")])
    frame = rows(report := run.wait())
    assert (frame.state.victim, frame.attempt.victim, frame.partners.victim) == ("done", 2, [])
    assert "ran out of memory beside grower" in run.events().set_index("event").detail.retried
    assert f"victim {RAN_AGAIN}." in report.notes
    assert (frame.state["next"], frame.partners.grower) == ("done", ["victim"])
    reopened = ts.Lab(lab.path, "cpu:0")
    assert rows(reopened.profiles(grower)).peak_memory_mib.grower > 300
    assert reopened.select_pairs([victim, grower]).to_frame().reason[0].startswith("memory: one has run out")
    assert not reopened.predict([victim, grower]).to_frame().fits.any()


def test_later_peaks_of_each_kind_are_stored(lab):
    key, kind = profiled(lab, "job", host_memory_mib=500.0).workload, lab.measurements().device
    for peak in (Peak(kind, key, 1000.0, None, 40.0), Peak(kind, key, 2000.0)):
        lab._store.measurements.raise_peak(peak)
    stored = lab._store.measurements.predictor().profile(kind, key)
    assert (stored.peak_memory_mib, stored.host_memory_mib, stored.shm_mib) == (2000, 500, 40)


def test_running_out_of_memory_alone_is_a_plain_failure(lab):
    job = rows(lab.run(python("raise MemoryError", restartable=True)).wait()).loc["job"]
    assert (job.state, job.attempt, job.error.partition(".")[0]) == ("failed", 1, "ran out of memory")


def test_preallocation_is_off_for_profile_and_run_alike(lab, tmp_path):
    line = "echo $XLA_PYTHON_CLIENT_PREALLOCATE $TF_FORCE_GPU_ALLOW_GROWTH $OMP_NUM_THREADS"
    lab.profile(job := ts.Job(line, cwd=tmp_path))
    lab.run(job).wait()
    assert all_logs(lab) == ["false true 1\n"] * 2
