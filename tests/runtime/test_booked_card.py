"""A job goes to a card that can hold it, gets a name for it that launchers parse, and stays on it."""

import os

import pandas
import pytest
from helpers import STEPPER, profile, profiled, python, rows, until
from on_device import Jobs

import tensorshare as ts
from tensorshare.cli import main
from tensorshare.core.queue import Task
from tensorshare.core.records import DeviceInfo
from tensorshare.core.scheduling import DeviceView
from tensorshare.prediction.predictor import SlowdownPredictor
from tensorshare.scheduling.engine.capacity import PATIENCE_S, Capacity
from tensorshare.scheduling.policies import POLICIES

A, B = {"uuid": "GPU-a"}, {"uuid": "GPU-b", "bus": 1}
NEEDS = """if True:
    import os, sys
    sys.path.insert(0, {fakes!r})
    import fake_cards
    if fake_cards.free_mib(fake_cards.visible(os.environ)[0]) < {mib}:
        raise RuntimeError("CUDA out of memory")
"""


def needs(mib, name="job", **options):
    return python(NEEDS.format(fakes=str(STEPPER.parents[1] / "fakes"), mib=mib), name, **options)


@pytest.mark.parametrize("listed", [[], [[os.getpid(), 15500 << 20]]])
def test_jobs_of_unknown_size_keep_off_a_nearly_full_card(fake_gpus, open_lab, listed):
    fake_gpus([A | {"used_mib": 15500, "processes": listed}, B])
    frame = rows(open_lab(None).run([needs(4000, name) for name in "ab"]).wait())
    assert (frame.state.tolist(), frame.device.tolist()) == (["done"] * 2, ["cuda:1, Fake GPU"] * 2)


def test_under_every_policy_a_measured_job_gets_a_card_that_holds_it(fake_gpus, open_lab):
    fake_gpus([A | {"used_mib": 8000}, B])
    lab = open_lab(None)
    key = profiled(lab, "job", peak_memory_mib=9000.0).workload
    runs = [lab.run([needs(9000, name, workload=key) for name in "ab"], policy) for policy in POLICIES]
    assert {device for run in runs for device in rows(run.wait(100)).device} == {"cuda:1, Fake GPU"}


def test_a_retry_goes_to_a_roomier_card_though_that_is_busy(fake_gpus, open_lab, tmp_path):
    fake_gpus([A | {"used_mib": 8000}, B])
    first = ts.Job("until [ -e go ]; do sleep 0.1; done", "first", cwd=tmp_path)
    # It lives to see a reading of memory, which must not take the other program's for its own.
    slow = ts.Job(["sh", "-c", 'sleep 1; exec "$@"', "sh", *needs(12000).cmd], "job", retries=1)
    run = open_lab(None).run([first, slow], "dedicated")
    assert (
        "only 8,000 MiB of it are free, which may be too little for job"
        in until(lambda: run.status().holds)[0]
    )
    (tmp_path / "go").touch()
    job = rows(run.wait()).loc["job"]
    assert (job.state, job.attempt, job.device) == ("done", 2, "cuda:1, Fake GPU")


def test_a_job_waits_for_memory_and_says_so(fake_gpus, open_lab):
    fake_gpus([A | {"used_mib": 15500}])
    lab = open_lab(None)
    run = lab.run(needs(4000, workload=profiled(lab, "job", peak_memory_mib=4000.0).workload))
    assert until(lambda: run.status().holds)[0].endswith(
        "only 500 MiB of it are free, and job needs 4,000 MiB."
    )
    fake_gpus([A])
    assert rows(run.wait(20)).state.job == "done"


def test_a_policy_of_ones_own_may_still_choose_a_full_card(fake_gpus, open_lab):
    fake_gpus([A | {"used_mib": 15500}, B])
    run = open_lab(None).run(needs(100), lambda view: {job.id: ts.Placement("GPU-a") for job in view.waiting})
    assert rows(run.wait(20)).device.job == "cuda:0, Fake GPU"


def test_no_job_waits_for_ever_or_for_an_empty_card():
    capacity = Capacity(SlowdownPredictor([profile("w", peak_memory_mib=16500.0)]))
    task = Task(1, "job", "w", 1.3, None, ("GPU-a",), "dedicated")

    def may_start(others_mib, now):
        card = DeviceView(DeviceInfo("cuda:0", "GPU-a", "test"), 16000 - others_mib, (), now, (), others_mib)
        capacity.look({"GPU-a": card}, (), now)
        return not capacity.too_small(task), card

    assert may_start(300.0, 0)[0]
    assert not may_start(2000.0, 1)[0]
    started, card = may_start(2000.0, PATIENCE_S)
    assert started
    capacity.ran_out(task, card)
    assert not may_start(2000.0, PATIENCE_S + 1)[0]


@pytest.mark.parametrize(
    ("cards", "env", "expected"),
    [
        ([A, B], {}, "1 PCI_BUS_ID"),
        ([A | {"kernel_s": 1}, B], {}, "1 PCI_BUS_ID"),  # By default CUDA would number these the other way.
        ([A | {"bus": 2}, B], {}, "GPU-b"),
        ([A | {"mig": True}, B], {}, "GPU-b"),
        ([A | {"errors": {"Handle": 15}}, B], {}, "GPU-b"),
        ([A, B], {"CUDA_DEVICE_ORDER": "FASTEST_FIRST"}, "GPU-b FASTEST_FIRST"),
        ([A, B], {"CUDA_MPS_PIPE_DIRECTORY": "pipes"}, "GPU-b PCI_BUS_ID"),
    ],
)
@pytest.mark.filterwarnings("ignore:GPU 0 is left out")
def test_a_job_gets_an_index_wherever_that_is_unambiguous(fake_gpus, tmp_path, cards, env, expected):
    fake_gpus(cards)
    with Jobs(tmp_path, "GPU-b") as jobs:
        job = jobs.start(ts.Job("echo $CUDA_VISIBLE_DEVICES $CUDA_DEVICE_ORDER", env=env))
        job.wait()
    assert job.log() == f"{expected}\n"


def test_a_job_of_several_workers_gets_indices_too(fake_gpus, open_lab):
    fake_gpus([A, B])
    run = open_lab(None).run(ts.Job("echo $CUDA_VISIBLE_DEVICES", "job", workers=2, spawns=True))
    run.wait()
    assert run.logs("job") == "0,1"


def moving_to(card, **options):
    code = (
        f"import os, runpy; os.environ['CUDA_VISIBLE_DEVICES'] = {card!r}; runpy.run_path({str(STEPPER)!r})"
    )
    return python(code, **options)


def test_nothing_is_learned_from_a_script_that_chooses_another_card(fake_gpus, open_lab):
    fake_gpus([A, B])
    lab, job = open_lab("cuda:0"), moving_to("1")
    profiles = lab.profile(job)
    assert profiles.to_frame().empty
    assert profiles.notes[0].startswith("job used GPU 1, though it was booked on GPU 0")
    for _ in range(2):
        report = lab.run(job).wait()
        row = rows(report).loc["job"]
        assert (row.state, pandas.isna(row.slowdown), pandas.isna(row.steps)) == ("done", True, True)
        assert list(report.notes) == list(profiles.notes)
    assert lab.profiles(job).to_frame().empty


def test_the_profile_command_fails_for_a_script_that_chooses_another_card(fake_gpus, tmp_path, capsys):
    fake_gpus([A, B])
    assert main(["profile", "--lab", str(tmp_path / "lab"), "--devices", "cuda:0", *moving_to("1").cmd]) == 1
    assert "used GPU 1" in capsys.readouterr().out


def test_a_pair_is_not_measured_beside_a_job_that_is_elsewhere(fake_gpus, open_lab):
    fake_gpus([A, B])
    lab = open_lab("cuda:0")
    jobs = [moving_to(card, name=card, workload=profiled(lab, card, 0.1).workload) for card in "01"]
    report = lab.run(jobs, "blind").wait()
    assert (rows(report).partners.tolist(), len(report.coruns())) == ([["1"], ["0"]], 0)
    assert [note[:12] for note in report.notes if "booked" in note] == ["1 used GPU 1"]
    timings = lab.measure_pairs([tuple(jobs)])
    assert timings.to_frame().empty
    assert timings.notes[0].startswith("1 used GPU 1")


def test_nvml_finds_a_stray_job_that_has_no_hook(fake_gpus, tmp_path):
    fake_gpus([A, B])
    with Jobs(tmp_path, "cuda:0") as jobs:
        job = jobs.start(ts.Job(["env", "CUDA_VISIBLE_DEVICES=1", "FAKE_GPU_MIB=900", "sleep", "60"]))
        assert until(lambda: job.poll().doubt).reason.startswith("used GPU 1")
