"""What the form makes of typed commands and values, and what Run then does."""

import pytest
from helpers import profiled

import tensorshare as ts
from tensorshare.api import starting
from tensorshare.api.drafts import Draft, parameters_of
from tensorshare.api.prospects import prospect_of


@pytest.mark.parametrize(
    "values",
    [
        "lr = 0.1, 1e-3\n\nseed = 0..1",
        "lr=0.1,1e-3 seed=0,1",
        "--lr 0.1 1e-3\n--seed 0 1",
        "lr: [0.1, 1e-3]\r\nseed: 0, 1,",
    ],
)
def test_a_grid_can_be_typed_in_the_usual_ways(values):
    jobs, search = Draft("train  # steps=50 retries=2", values, 1.5).read()
    assert [job.cmd for job in jobs] == [
        f"train --lr {lr} --seed {n}" for lr in ("0.1", "1e-3") for n in "01"
    ]
    assert (search, {(job.steps, job.retries, job.max_slowdown) for job in jobs}) == (None, {(50, 2, 1.5)})


def test_pasted_commands_get_columns_from_what_differs():
    jobs, _ = Draft("train --model a --lr 1\ntrain --model b --lr 1", "seed = 0").read()
    assert parameters_of(jobs) == [{"seed": 0, "model": "a"}, {"seed": 0, "model": "b"}]


@pytest.mark.parametrize(
    ("draft", "cause"),
    [
        (Draft("train", "lr ="), "a name and then its values"),
        (Draft("train", "lr = 1\nlr = 2"), "lr is there twice"),
        (Draft("train", "seed = 0..99999999999"), "100,000,000,000"),
        (Draft("train", limit=0.5), "The limit"),
        (Draft("train", "lr = uniform(0, 1)"), "Type the name of the metric"),
        (Draft("train", "lr = uniform(0, 1)", metric="score"), "highest or the lowest score"),
        (Draft("train", "lr = uniform(0, 1)", metric="loss", trials=0), "1 to 10,000 trials"),
        (Draft("train", "lr = loguniform(0, 1)", metric="loss"), "a above 0"),
        (Draft("a\nb", "lr = uniform(0, 1)", metric="loss"), "takes one command"),
    ],
)
def test_a_mistake_is_named_in_the_forms_own_words(draft, cause):
    with pytest.raises(ts.InputError, match=cause):
        draft.read()


def test_jobs_continue_their_run_unless_they_get_a_new_name(lab, tmp_path):
    def read(values):
        return Draft(f"until [ -e {tmp_path}/go ]; do sleep 0.05; done; echo {{n}}", f"n = {values}").read()[
            0
        ]

    run = starting.start(lab, read("1, 2"))
    assert starting.intent_of(lab, read("1, 2"))[:2] == (run.id, 0)
    assert "Run 1 has these jobs too" in starting.intent_of(lab, read("1"), "copy").words
    assert starting.intent_of(lab, read("3")) == (None, 1, "")
    (tmp_path / "go").touch()
    run.wait()
    assert starting.intent_of(lab, read("1, 2"))[:2] == (None, 2)
    assert starting.start(lab, read("1..3")).wait().to_frame().attempt.tolist() == [1, 1, 1]
    assert len(lab.runs()) == 1


def test_a_search_that_is_going_is_not_started_again(lab):
    def start(trials):
        jobs, search = Draft(
            "sleep 600; echo {lr}", "lr = uniform(0, 1)", metric="loss", trials=trials
        ).read()
        return starting.start(lab, jobs, search=search)

    assert [(run.id, len(run.to_frame())) for run in map(start, (2, 2, 3))] == [(1, 2), (1, 2), (1, 3)]


def test_the_plan_has_groups_and_times_and_says_what_it_cannot_know(lab):
    light = [profiled(lab, name, 0.05, steps=5000) for name in "abcd"]
    known = prospect_of(lab, [*light, ts.Job("true", "new")])
    assert (known.unprofiled, known.groups) == (["new"], {"cpu:0": list("abcd")})
    assert known.times[0] < known.times[1] / 2
    endless = prospect_of(lab, [light[0], profiled(lab, "e", 0.05)], forbid=[("a", "e")])
    assert (endless.endless, endless.times, len(endless.groups["cpu:0"])) == (["e"], None, 1)
