"""Timing pairs on purpose: the meter on a virtual clock, then with real processes."""

import itertools
import math
import os
import signal
import threading
from dataclasses import replace
from itertools import combinations_with_replacement

import psutil
import pytest
from helpers import alive, all_logs, profile, python, records_with, stepper, until
from synthetic import by_pair
from virtual import Sim, VirtualDevice

import tensorshare as ts
from tensorshare.core.records import Timing
from tensorshare.runtime.measuring.meter import Failure, Meter, Subject
from tensorshare.runtime.store import Store


def truth(job, partner):
    return 1 + job.busy * partner.busy**2


def measure(kinds, pairs=None, budget_s=math.inf, **device_options):
    sims, kinds = [], {sim.name: sim for sim in kinds}
    device = VirtualDevice(0, sims, truth, **device_options)

    def prepare(workload):
        sims.append(replace(kinds[workload], ends=[]))
        return len(sims) - 1

    subjects = {name: Subject(sim.step_s, sim.startup_s, sim.memory_mib) for name, sim in kinds.items()}
    meter = Meter(device, subjects, prepare, lambda: device.now + 0.05, 2.0, 60.0)
    outcomes = list(meter.measure(pairs or list(combinations_with_replacement(kinds, 2)), budget_s))
    assert not device.jobs
    timings = [timing for outcome in outcomes if isinstance(outcome, list) for timing in outcome]
    return timings, [outcome for outcome in outcomes if isinstance(outcome, Failure)], device


KINDS = [
    Sim(name, busy, 1e4, step_s=step_s)
    for name, busy, step_s in [("a", 0.2, 0.01), ("b", 0.9, 0.05), ("c", 0.6, 1.5)]
]


def test_each_direction_of_each_pair_is_timed_and_a_job_starts_once():
    timings, failures, device = measure(KINDS)
    sims = {sim.name: sim for sim in KINDS}
    assert (len(timings), failures) == (12, [])
    for timing in timings:
        expected = truth(sims[timing.workload], sims[timing.partner_workload])
        assert timing.slowdown == pytest.approx(expected, rel=0.01)
    assert sorted(sim.name for sim in device.sims) == list("aabbcc")  # twice, to meet itself


def test_paused_jobs_are_ended_when_their_memory_is_needed():
    timings, _, device = measure(KINDS, memory_mib=2500)
    assert len(timings) == 12
    assert device.most_memory_mib == 2000


def test_the_budget_passes_over_a_slow_pair_for_one_that_fits():
    timings, _, device = measure(KINDS, [("a", "b"), ("a", "c"), ("b", "b"), ("a", "a")], budget_s=18)
    assert [(t.workload, t.partner_workload) for t in timings[::2]] == [("a", "b"), ("b", "b")]
    assert device.now < 18


def test_a_job_that_ends_is_started_again_unless_it_is_too_short_for_one_pair():
    kinds = [*KINDS[:2], Sim("brief", length_s=6), Sim("blink", length_s=1.5)]
    pairs = [("brief", "a"), ("blink", "a"), ("brief", "b"), ("b", "blink"), ("a", "brief")]
    timings, failures, device = measure(kinds, pairs)
    assert len(timings) == 6
    assert failures == [Failure("blink", "ends too soon to be timed")]
    assert [sim.name for sim in device.sims].count("brief") > 1


def endless(name, **options):
    return stepper(name, 10**6, **options)


def made_up_profiles(lab, jobs):
    measurements, kind = Store(lab.path).measurements, lab.measurements().device
    for job in jobs:
        measurements.name_workload(job.profile_key, job.name, job.family)
        measurements.add_profile(profile(job.profile_key, kind=kind, peak_memory_mib=10.0))


def test_probes_cost_one_timing_a_job_and_probe_and_feed_the_model(lab):
    probe, busy = endless("probe"), endless("busy")
    jobs = [busy, endless("busy-twin", workload="busy"), python("pass", "stepless")]
    assert "stepless cannot be timed" in repr(lab.profile(jobs, seconds=0.2, probes=[probe]))
    slowdowns = lab.measurements().slowdowns
    assert set(slowdowns) == {("busy", "probe"), ("probe", "busy")}
    assert lab.model().table.slowdowns["busy", "probe"] == slowdowns["busy", "probe"]

    lab.profile(jobs, seconds=0.2, probes=[probe])
    assert "".join(all_logs(lab)).count("pid") == 4  # Each of the two has one profile and one timing.
    assert lab.runs() == []
    lab.profile(busy, seconds=0.2, refresh=True)
    assert lab.measurements().slowdowns == {}


@pytest.mark.quiet
def test_the_most_informative_pair_comes_first_and_the_next_run_knows_it(lab):
    jobs = [stepper("hog", 10**6, busy=0.01, wait=0, max_slowdown=1.01)]
    # At best these two slow by 1.01 beside each other, and by 1.1 beside the hog. Their limit lies between.
    jobs += [
        stepper(name, 250, busy=0.005, wait=wait, max_slowdown=1.05)
        for name, wait in (("a", 0.012), ("b", 0.015))
    ]
    lab.profile(jobs, seconds=0.2)
    timed = lab.measure_pairs(jobs, budget_s=7, seconds=1)
    frame = timed.to_frame()
    assert frame.job.tolist() == ["a", "b"]
    assert "2 of 3 pairs are left" in repr(timed)
    assert by_pair(lab.predict(jobs)).source["a", "b"] == "measured"
    report = lab.run(jobs[1:], "blind").wait()
    assert report.coruns().predicted.tolist() == pytest.approx(frame.slowdown.tolist())


def test_a_crash_is_raised_with_its_log_after_the_other_pairs_are_stored(lab):
    fragile, sound = python("raise SystemExit('no data')", "fragile"), endless("sound")
    made_up_profiles(lab, [fragile, sound])
    with pytest.raises(ts.JobFailed, match=r"(?s)'fragile' exited with code 1.*no data"):
        lab.measure_pairs([(sound, fragile), (sound, sound)], seconds=1)
    assert set(lab.measurements().slowdowns) == {("sound", "sound")}


@pytest.mark.usefixtures("ctrl_c")
def test_an_interrupt_ends_every_process_and_leaves_no_secret(lab):
    jobs = [endless(name, workload="w", env={"TOKEN": "hunter2"}) for name in "ab"]
    made_up_profiles(lab, jobs[:1])
    started = []

    def pids():
        logs = lab.path.glob("jobs/*/jobs/*/output.log")
        return [pid for log in logs for pid in log.read_text().split()[1:2]]

    def interrupt():
        until(lambda: len(pids()) == 2)
        started.extend(psutil.Process(int(pid)) for pid in pids())
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        lab.measure_pairs(jobs, seconds=30)
    assert [alive(process) for process in started] == [False, False]
    assert not records_with(lab, b"hunter2")


def test_pairs_that_do_not_fit_are_never_started(fake_gpus, open_lab):
    fake_gpus([{"uuid": "GPU-a", "total_mib": 16000}])
    lab, jobs = open_lab(None), [stepper(name, 30, workload="w", env={"FAKE_GPU_MIB": 9000}) for name in "ab"]
    timed = lab.measure_pairs(jobs)
    assert timed.to_frame().empty
    assert "a and b do not fit" in repr(timed)


def test_bad_arguments_start_nothing(lab):
    a, b = endless("a"), endless("b")
    for options, message in [
        ({"budget_s": 0}, "budget_s"),
        ({"seconds": 0.2}, "at least 1"),
        ({"device": "x"}, "x"),
    ]:
        with pytest.raises(ValueError, match=message):
            lab.measure_pairs([a, b], **options)
    with pytest.raises(ts.InputError, match="Expected pairs of jobs"):
        lab.measure_pairs([("a", "b")])
    with pytest.raises(ts.InputError, match="Expected jobs"):
        lab.profile(a, probes=3)
    assert lab.measure_pairs([]).to_frame().empty
    assert not (lab.path / "jobs").exists()


@pytest.mark.quiet
def test_the_bundled_probes_run_from_light_to_heavy(lab):
    job = endless("job", busy=0.01, wait=0)
    probes, kind = ts.workloads.probes(on_gpu=False), lab.measurements().device
    # Only the job's pairs with the first and the last probe are left to time.
    measurements, middle = Store(lab.path).measurements, probes[1]
    made_up_profiles(lab, [middle])
    for a, b in [*itertools.permutations(probes, 2), (job, middle), (middle, job)]:
        measurements.add_timing(Timing(kind, a.profile_key, b.profile_key, 1.5, 2.0))
    lab.profile(job, seconds=0.5, probes=True)
    light, _, heavy = (lab.measurements().slowdowns["job", probe] for probe in ts.workloads.PROBES)
    assert light + 0.3 < heavy < 3
