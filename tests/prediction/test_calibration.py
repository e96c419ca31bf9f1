"""Bounds hold for the pairs that are selected, and a model never answers where a baseline does better."""

from dataclasses import replace

import numpy as np
import pytest
import synthetic
from synthetic import PROBES, by_pair

import tensorshare as ts
from tensorshare.prediction.learning import scoring
from tensorshare.prediction.learning.conformal import LIMITS, Method, calibrate
from tensorshare.prediction.learning.trials import Trials

COLD = ("f6 job0", "f0 job1")


def misleading_table():
    """Return a table in which a light and a heavy family run at each solo speed."""
    solo, pairs = synthetic.frames(families=8, jobs=2)
    family = solo.set_index("job").family.str[1].astype(int)
    solo["steps_per_s"] = 10.0 ** (family.to_numpy() // 2)
    weight = 0.2 + 0.5 * (family % 2)
    noise = np.random.default_rng(0).lognormal(0, 0.02, len(pairs))
    pairs["slowdown"] = (1.1 + pairs.job.map(weight) * pairs.partner.map(weight)) * noise
    return ts.read_measurements(solo, pairs)


FULL = misleading_table()


def made_up_trials(seed, low_error, high_error, families=8, pairs=150):
    """Return trials with these log errors for estimates under 1.5 and over it, and the estimates."""
    random, count = np.random.default_rng(seed), families * pairs * 2
    predicted = np.exp(random.uniform(0, 1.4, count // 2).repeat(2) + random.uniform(0, 0.05, count))
    measured = predicted * random.lognormal(0, np.where(predicted < 1.5, low_error, high_error))
    job, ones = np.arange(count), np.ones(count)
    family = job // (2 * pairs)
    columns = (ones > 0, 0 * ones, measured, predicted, 2 * ones, np.nan * ones, ones, ones[:, None])
    return Trials(job, job ^ 1, family, family, *columns), predicted


def selection(method, low_error, high_error):
    """Return the coverage among admitted pairs of new families, and the share of good pairs admitted."""
    calibration = calibrate(*made_up_trials(0, low_error, high_error), 0.9, method)
    new, predicted = made_up_trials(1, low_error, high_error)
    upper = calibration.upper(predicted, new.novelty)
    admitted = np.array([scoring._admitted(new, predicted, upper, limit) for limit in LIMITS])
    good = np.array([scoring._admitted(new, new.measured, new.measured, limit) for limit in LIMITS])
    return (admitted & (new.measured <= upper)).sum() / admitted.sum(), admitted[good].mean()


def test_the_bound_holds_for_selected_pairs_whose_errors_are_larger_than_the_rest():
    assert selection(Method(selective=False), 0.1, 0.04)[0] < 0.8
    covered, cleared = selection(Method(), 0.1, 0.04)
    assert 0.87 <= covered < 0.96
    assert cleared > 0.5


def test_selection_costs_nothing_where_the_selected_pairs_are_the_easy_ones():
    assert selection(Method(), 0.03, 0.1) == selection(Method(selective=False), 0.03, 0.1)


def test_pairs_measured_in_one_direction_count_as_selected():
    rows, predicted = made_up_trials(0, 0.1, 0.04)
    one_way = rows.job % 2 == 0
    both = calibrate(rows, predicted, 0.9, Method()).selected_quantile
    assert both > 0.1
    half = calibrate(rows[one_way], predicted[one_way], 0.9, Method())
    assert half.selected_quantile == pytest.approx(both, rel=0.2)


def test_a_folds_own_truth_decides_neither_its_predictor_nor_its_bound():
    rows, predicted = made_up_trials(0, 0.1, 0.1, families=4)
    own = rows.fold == 0
    spoiled = replace(rows, measured=np.where(own, 1 / predicted**3, rows.measured), median=rows.median / 2)
    honest = replace(spoiled, measured=rows.measured)
    assert calibrate(spoiled, predicted, 0.9, Method()).baseline == "median"
    before, after = (
        np.array(scoring.cross_calibrated(r, predicted, 0.9, Method())) for r in (honest, spoiled)
    )
    assert (before[:, own] == after[:, own]).all()
    assert (before[:, ~own] != after[:, ~own]).any(axis=1).all()


@pytest.fixture(scope="module")
def model():
    """A model of a table whose solo rows mislead, with one new family probed and one not."""
    return ts.fit(FULL.hold_out("f5", PROBES).hold_out("f6"), "completion")


def test_the_median_answers_for_jobs_with_no_probes_where_it_beats_the_model(model):
    frame, median = by_pair(model.predict()), np.median(list(model.table.slowdowns.values()))
    assert frame.slowdown["f6 job0"].tolist() == pytest.approx([median] * len(FULL.jobs))
    assert frame.basis[COLD].startswith("the median slowdown, as the model did worse")
    assert model.explain(*COLD).to_frame().factor.tolist() == pytest.approx([median])
    assert "no probes: the median slowdown" in repr(model)


def test_the_model_still_answers_for_probed_jobs(model):
    errors = model.evaluate(FULL).to_frame().set_index(["probed", "predictor"]).error_pct
    assert errors[True, "completion"] < errors[True, "median"] / 2
    assert errors[False, "completion"] == pytest.approx(errors[False, "median"])
    assert errors[False, "completion alone"] != errors[False, "median"]
    assert by_pair(model.predict()).basis["f5 job0", "f0 job1"].startswith("matrix completion")


def test_the_prior_answers_where_it_beats_the_model_and_the_median_where_it_is_unknown():
    solo, pairs = synthetic.frames(utilisation=True)
    busy = solo.set_index("job").gpu_util_pct / 100
    pairs["slowdown"] = 1 + 1.3 * pairs.job.map(busy) * pairs.partner.map(busy)
    solo.loc[solo.job == "f6 job1", "gpu_util_pct"] = None
    model = ts.fit(ts.read_measurements(solo, pairs).hold_out("f6"), "completion")
    frame = by_pair(model.predict())
    assert frame.slowdown[COLD] == pytest.approx(1 + 1.3 * busy[COLD[0]] * busy[COLD[1]])
    assert frame.basis[COLD].startswith("the contention prior")
    assert frame.basis["f6 job1", "f0 job1"].startswith("the median")
    drivers = model.explain(*COLD).to_frame()
    assert drivers.factor.prod() == pytest.approx(frame.slowdown[COLD])
    assert set(drivers.input[1:]) == {"job's GPU use", "partner's GPU use"}


def test_the_evaluation_says_how_many_good_pairs_the_bound_clears(model):
    evaluation = model.evaluate(FULL, max_slowdown=1.6)
    scored = evaluation.predictions().query("probed").set_index(["job", "partner"])
    worst = np.maximum(scored.measured, scored.measured.swaplevel().reindex(scored.index))
    assert 0 < scored.admitted[scored.good].sum() < scored.good.sum()
    assert (scored.good == (worst <= 1.6)).all()
    assert f"admits {scored.admitted[scored.good].sum()} of the {scored.good.sum()} " in repr(evaluation)
