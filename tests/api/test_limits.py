"""Input that is past a limit is refused before it is read whole, and adding a job stays cheap."""

import io
import itertools

import pytest
from helpers import profiled

import tensorshare as ts
from tensorshare.api import planning


@pytest.mark.parametrize("values", [range(10**9), range(10**30), itertools.count()])
def test_a_grid_that_is_huge_or_endless(values):
    with pytest.raises(ts.InputError, match="values in the grid's seed; the limit is"):
        ts.sweep("true", {"seed": values})


def test_endless_jobs_and_configurations(lab):
    with pytest.raises(ts.InputError, match="20,000 from an iterator, and 100,000 in a list"):
        lab.run(itertools.repeat(ts.Job("true")))
    with pytest.raises(ts.InputError, match="over 20,000 configurations"):
        ts.sweep("true", ({"seed": seed} for seed in itertools.count()))


def test_a_huge_list_of_commands(tmp_path):
    with (tmp_path / "jobs.txt").open("w") as file:
        file.truncate(100_000_000)
    sources = {
        "limit of 32 MiB": tmp_path / "jobs.txt",
        "too many lines": io.StringIO("true &\n" * 100_001),
        "a line of over": io.StringIO("echo " + "a " * 10**5),
    }
    for words, source in sources.items():
        with pytest.raises(ts.InputError, match=words):
            ts.read_jobs(source)


@pytest.mark.parametrize("pattern", [r"(?:\w+\s*)+loss ([\d.]+)", r"loss: (?:\d+\.?)+x(\d)"])
def test_a_pattern_that_backtracks(pattern):
    with pytest.raises(ts.InputError, match="could take for ever"):
        ts.Job("true", metrics={"loss": pattern})


def test_a_job_that_an_earlier_release_stored_with_such_a_pattern_still_opens(lab):
    run = lab.run(ts.Job("echo loss 0.5; false", "job", metrics={"loss": r"loss (\S+)"}))
    run.wait()
    old = r"(?:\w+\s*)*loss ([\d.]+)"
    lab._store.db.rows("UPDATE jobs SET options = json_set(options, '$.metrics.loss', ?)", old)
    assert (run.logs("job").strip(), run.retry()) == ("loss 0.5", ["job"])
    run.wait()
    assert (run.results().loss.tolist(), "echo loss" in repr(run.show("job"))) == ([0.5], True)


def test_sound_patterns_with_wide_repeats_pass():
    patterns = {"a": r".*loss.*?([\d.]+)", "b": r"epoch (?P<step>\d+).*val.*: (\S+)", "c": r"(?:\w+ )+x(\d)"}
    assert ts.Job("true", metrics=patterns).metrics == patterns


def test_jobs_that_are_added_one_by_one_fit_no_model_each(lab, monkeypatch):
    fits, learned_for = [], planning.learned_for
    monkeypatch.setattr(planning, "learned_for", lambda *given: fits.append(1) or learned_for(*given))
    key = profiled(lab, "a").workload
    run = lab.run(ts.Job("sleep 100", "first", workload=key, alone=True))
    for number in range(5):
        run.add(ts.Job("true", f"job {number}", workload=key))
    assert len(fits) == 1
    run.add(ts.Job("true", "other", workload=profiled(lab, "b").workload))
    assert len(fits) == 2
