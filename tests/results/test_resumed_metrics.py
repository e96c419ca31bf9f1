"""A job that goes on from a checkpoint in a new attempt has one curve, and one best value."""

import time

from helpers import python

import tensorshare as ts
from tensorshare.api.metrics.reading import JobMetrics
from tensorshare.hook._tensorshare_files import JobFiles

# The first attempt dies after its best epoch, and the second goes on from what that has saved.
RESUMES = """import os, pathlib, sys
saved = pathlib.Path(os.environ["TENSORSHARE_OUT"], "epoch")
first = int(saved.read_text()) if saved.exists() and sys.argv[1] == "resume" else 0
is_retry = saved.exists()
for epoch in range(first, 4):
    print(f"epoch {epoch} acc={[0.1, 0.9, 0.8, 0.5][epoch] / (1 + is_retry)}")
    saved.write_text(str(epoch))
    if epoch == 2 and not is_retry:
        sys.exit(1)
"""


def test_a_resumed_attempt_keeps_the_earlier_epochs_and_one_that_begins_anew_does_not(lab):
    jobs = [ts.Job([*python(RESUMES, how).cmd, how], how, retries=1) for how in ("resume", "anew")]
    (run := lab.run(jobs, "blind")).wait(100)
    assert run.metrics("resume").set_index("step").value.to_dict() == {0: 0.1, 1: 0.9, 2: 0.4, 3: 0.25}
    assert run.metrics("anew").value.tolist() == [0.05, 0.45, 0.4, 0.25]
    assert run.ranking("acc", at="best").acc.tolist() == [0.9, 0.45]
    assert run.results().acc.tolist() == [0.25, 0.25]


def test_a_function_that_resumes_from_its_checkpoint_keeps_what_it_had_logged(lab, tmp_path):
    def train():
        for step in ts.Checkpoint(every_s=0.01).loop(range(6)):
            time.sleep(0.05)
            if step == 4 and not (tmp_path / "failed").exists():
                (tmp_path / "failed").touch()
                raise RuntimeError
            ts.log(loss=step)

    (run := lab.run(ts.Job(train, retries=1))).wait(100)
    curve = run.metrics()
    assert (set(curve.value), curve.step.is_unique, curve.value.tolist().count(0)) == (set(range(6)), True, 1)


def test_after_a_checkpoint_values_with_no_steps_are_counted_on_through_every_attempt(tmp_path):
    for number, text in enumerate(["lr=0.5\nloss=3\nloss=1\n", "loss=4\nloss=0.", "loss=2\n"]):
        (folder := tmp_path / str(number)).mkdir()
        (folder / "resumes").touch()
        (folder / "output.log").write_text(text)
        (folder / "earlier").symlink_to(f"../{number - 1}")
    (reader := JobMetrics(JobFiles(str(tmp_path / "2")), {})).update(has_ended=True)
    assert reader.points() == {("", "loss"): ([0, 1, 2, 3], [3, 1, 4, 2]), ("", "lr"): ([0], [0.5])}
    assert (reader.peak(("", "loss"), "min"), reader.summaries["", "loss"].last) == ((1, 1), 2)
