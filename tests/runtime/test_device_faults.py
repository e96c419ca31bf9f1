"""A device's fault may pass, so it costs no job its place in the queue."""

import pytest
from helpers import process_of, python, rows, stepper, until
from virtual import Cluster, Sim

import tensorshare as ts
from tensorshare.core.queue import DryRun, Task
from tensorshare.runtime.hardware import nvml
from tensorshare.scheduling.engine.faults import OUT_OF_SERVICE_S

A, B = {"uuid": "GPU-a"}, {"uuid": "GPU-b"}
TIMEOUT, LOST = 10, 15
LOST_A = A | {"errors": dict.fromkeys(("Handle", "MemoryInfo"), LOST)}


def test_a_query_that_fails_once_is_asked_again(fake_gpus, monkeypatch):
    fake_gpus([A])
    import pynvml

    answers = iter([pynvml.NVMLError(TIMEOUT), pynvml.NVMLError(TIMEOUT), 4])

    def count():
        if isinstance(answer := next(answers), Exception):
            raise answer
        return answer

    monkeypatch.setattr(pynvml, "nvmlDeviceGetCount", count)
    assert nvml.query("DeviceGetCount") == 4


def test_the_queue_outlasts_a_fault_and_the_running_job_is_left_alone(fake_gpus, open_lab, tmp_path):
    fake_gpus([A])
    jobs = [stepper("running", 10, until=tmp_path / "go"), *(python("pass", name) for name in "ab")]
    run = open_lab(None).run(jobs, "dedicated")
    process_of(run, "running")
    fake_gpus([A | {"errors": {"MemoryInfo": TIMEOUT}}])
    assert "it has a fault, which may pass" in until(lambda: run.status().holds)[0]
    (tmp_path / "go").touch()
    until(lambda: rows(run).state.running == "done")
    assert rows(run).state.tolist() == ["done", "queued", "queued"]
    fake_gpus([A])
    frame = rows(run.wait(20))
    assert (set(frame.state), set(frame.attempt)) == ({"done"}, {1})


def test_a_job_that_dies_with_its_card_starts_again_on_another(fake_gpus, open_lab, tmp_path):
    fake_gpus([A, B])
    line = "[ -e lost ] && exit; echo started; until [ -e lost ]; do sleep 0.1; done; exit 1"
    run = open_lab(None).run(ts.Job(line, "job", cwd=tmp_path, restartable=True))
    until(lambda: run.logs("job"))
    fake_gpus([LOST_A, B])
    (tmp_path / "lost").touch()
    job = rows(run.wait(20)).loc["job"]
    assert (job.state, job.attempt, job.device) == ("done", 2, "cuda:1, Fake GPU")
    assert "as its device stopped answering" in run.events().set_index("event").detail.retried


def test_waiting_on_a_lost_card_draws_a_warning(fake_gpus, open_lab, monkeypatch):
    fake_gpus([A])
    lab = open_lab(None)
    fake_gpus([LOST_A])
    run = lab.run(python("pass"))
    until(lambda: run.status().holds)
    monkeypatch.setattr("tensorshare.api.run._TELL_HOLDS_AFTER_S", 0.2)
    with (
        pytest.warns(UserWarning, match="GPU is lost. The jobs stay queued") as told,
        pytest.raises(TimeoutError),
    ):
        run.wait(1.5)
    assert len(told) == 1


def test_a_card_that_stays_lost_is_out_of_service_until_it_answers():
    cluster = Cluster([Sim("job", length_s=1)])
    [device], engine = cluster.devices, cluster.engine
    engine.submit(Task(1, "dry run", "w", 1.3, None, ("V-0",), "dedicated", dry_run=DryRun(1, 1)))
    sound = device.poll
    device.poll = lambda *arguments: sound(*arguments)._replace(fault="GPU is lost")
    assert not cluster.run(until=OUT_OF_SERVICE_S - 1).events
    [ended] = engine.step(OUT_OF_SERVICE_S + 1)
    assert (ended.job, ended.record.error) == (
        1,
        "could not start: GPU is lost",
    )  # A call waits for a dry run.
    assert engine.holds == {"V-0": "it is out of service until this fault passes: GPU is lost"}
    device.poll, cluster.now = sound, OUT_OF_SERVICE_S + 2
    assert cluster.run().sims[0].status.state == "done"
