import functools
import io
import json
import math
import sys
import zipfile

import numpy as np
import pandas as pd
import pytest
import synthetic
import torch
from helpers import TESTS
from hypothesis import given, settings
from hypothesis import strategies as st
from synthetic import PROBES, by_pair

import tensorshare as ts
from tensorshare.datasets.tables.measurements import Measurements
from tensorshare.prediction.learning import conformal, fitting, trials
from tensorshare.prediction.learning.completion import choose_probes
from tensorshare.prediction.learning.fitted import inputs_of
from tensorshare.prediction.learning.informative import most_informative
from tensorshare.prediction.learning.learners import library
from tensorshare.prediction.learning.model import Model
from tensorshare.prediction.learning.threads import one_thread

FULL = synthetic.table()
SEEN = FULL.hold_out(["f5", "f6"], PROBES)
NEW = ("f5 job1", "f6 job2")


@functools.cache
def fitted(name):
    return ts.fit(SEEN, model=name)


@pytest.fixture(params=["completion", "xgboost", "mlp", "ensemble"])
def model(request):
    return fitted(request.param)


def error(frame, column="slowdown"):
    return (frame[column] / frame.measured - 1).abs().mean()


def test_every_ordered_pair_is_answered_and_a_measurement_overrides(model):
    frame = by_pair(model.predict(["f0 job0", *NEW, "F0 JOB0"]))
    assert len(frame) == 9
    assert frame.slowdown["f0 job0", NEW[0]] == FULL.slowdowns["f0 job0", NEW[0]]
    assert frame.source["f0 job0", NEW[0]] == "measured"
    assert frame.source[NEW] == frame.source[NEW[0], NEW[0]] == "predicted"
    assert (frame.upper > frame.slowdown).all()
    assert frame.slowdown[NEW] == pytest.approx(by_pair(model.predict()).slowdown[NEW])
    assert model.predict([]).to_frame().empty


def test_three_probes_reveal_what_the_solo_row_hides(model):
    scored = model.evaluate(FULL).predictions()
    assert len(scored) == len(FULL.slowdowns) - len(SEEN.slowdowns)
    assert error(scored) < 0.05 < error(scored, "median") / 2


def test_the_factors_multiply_to_the_estimate_and_the_probes_lead(model):
    drivers = model.explain(*NEW).to_frame()
    assert drivers.factor.prod() == pytest.approx(by_pair(model.predict(NEW)).slowdown[NEW])
    assert drivers.input[1].endswith("shared runs")
    assert model.explain("f0 job0", NEW[0]).to_frame().input.tolist() == ["this pair's shared runs"]


def test_a_saved_model_gives_the_same_answers_and_holds_no_pickle(model, tmp_path):
    model.save(tmp_path / "model.zip")
    loaded = ts.load_model(tmp_path / "model.zip")
    pd.testing.assert_frame_equal(loaded.predict().to_frame(), model.predict().to_frame())
    assert repr(loaded.evaluate()) == repr(model.evaluate())
    with zipfile.ZipFile(tmp_path / "model.zip") as archive:
        kinds = {name.rpartition(".")[2] for name in archive.namelist()}
    assert kinds <= {"json", "csv", "npz", "ubj", "safetensors"}


@pytest.mark.parametrize(("version", "name"), [(1, "ensemble"), (2, "xgboost")])
def test_a_model_of_each_format_gives_its_stored_answers_even_if_saved_again(version, name, tmp_path):
    stored = TESTS / "data" / f"model-v{version}.zip"
    ts.load_model(stored).save(tmp_path / "again.zip")
    expected = pd.read_csv(stored.with_suffix(".csv"))
    for loaded in map(ts.load_model, (stored, tmp_path / "again.zip")):
        frame = by_pair(loaded.predict())
        assert loaded.name == name
        assert frame.slowdown.tolist() == pytest.approx(expected.slowdown.tolist(), rel=5e-3)
        assert frame.upper.tolist() == pytest.approx(expected.upper.tolist(), rel=5e-3)
        assert ("not calibrated for selected pairs" in repr(loaded)) == (version == 1)


@pytest.mark.parametrize(
    ("part", "content", "message"),
    [
        ("model.json", json.dumps({"version": 3}), "format version 3.* Upgrade"),
        ("model.json", "[", "damaged"),
        ("xgboost.ubj", "junk", "damaged"),
        ("mlp.safetensors", "junk", "damaged"),
        ("trials.npz", None, "damaged.*pickle"),
    ],
)
def test_a_file_that_is_no_model_says_so(tmp_path, part, content, message):
    if content is None:
        np.savez(packed := io.BytesIO(), job=np.array([{}], object))
        content = packed.getvalue()
    with zipfile.ZipFile(TESTS / "data" / "model-v1.zip") as old, zipfile.ZipFile(tmp_path / "m", "w") as new:
        for name in old.namelist():
            new.writestr(name, content if name == part else old.read(name))
    with pytest.raises(ts.InputError, match=message):
        ts.load_model(tmp_path / "m")


@pytest.mark.parametrize("learner", ["xgboost", "mlp"])
def test_a_learner_picks_up_a_pattern_in_the_errors(learner):
    features = np.random.default_rng(0).normal(size=(2000, 6)).astype(np.float32)
    errors, state = np.where(features[:, 2] > 0, 0.3, -0.1), torch.get_rng_state()
    train = library(learner).train
    with one_thread():
        predicted = train(features, errors).predict(features)
    assert np.abs(predicted - errors).mean() < 0.8 * np.abs(errors).mean()
    assert np.corrcoef(predicted, errors)[0, 1] > 0.7
    assert torch.get_rng_state().equal(state)


def test_with_no_model_named_the_best_validated_is_taken():
    model = ts.fit(SEEN)
    errors = model.evaluate().to_frame().groupby("predictor").error_pct.prod()
    assert {"completion", "xgboost", "mlp", "ensemble", "median"} <= set(errors.index)
    assert errors.idxmin() == model.name


def test_a_missing_library_is_passed_over_unless_it_was_asked_for(monkeypatch):
    for name, module in (("xgboost", "boosted"), ("torch", "network")):
        monkeypatch.setitem(sys.modules, name, None)
        monkeypatch.delitem(sys.modules, f"tensorshare.prediction.learning.{module}", raising=False)
    assert ts.fit(SEEN).name == "completion"
    with pytest.raises(ts.InputError, match="model='xgboost' needs xgboost"):
        ts.fit(SEEN, "xgboost")


@pytest.mark.parametrize("probes", [PROBES, []])
def test_the_bound_covers_its_share_of_new_families(probes):
    held = {70: [], 90: []}
    for seed in range(8):
        full = synthetic.table(families=9, jobs=2, seed=seed)
        low = ts.fit(full.hold_out(["f7", "f8"], probes), "completion", 0.7)
        high = Model(*low._parts()._replace(coverage=0.9))  # The same trials are calibrated again.
        for pct, model in zip(held, (low, high), strict=True):
            held[pct].append(model.evaluate(full).bounds().coverage_pct[0])
    for pct, found in held.items():
        assert pct - 5 < np.mean(found) < pct + 0.4 * (100 - pct) + 5


def test_the_bundled_model_predicts_the_unseen_llms():
    evaluation = ts.fit(ts.datasets.bundled(), "xgboost").evaluate(ts.datasets.bundled(llms=True))
    errors = evaluation.to_frame().set_index("predictor").error_pct
    assert set(evaluation.families().family) == {"gpt", "lora"}
    assert errors.xgboost < errors["median"] / 2
    assert evaluation.bounds().coverage_pct[0] > 80


def test_jobs_with_no_probes_get_a_wider_bound():
    widths = [
        ts.fit(FULL.hold_out("f6", probes), "completion").evaluate(FULL).bounds().width_pct[0]
        for probes in (PROBES, [])
    ]
    assert widths[1] > 2 * widths[0]


def test_copies_within_a_family_do_not_narrow_the_bound_for_a_new_one():
    """A split by row would find each hidden pair's twin in view, and an error of nothing."""
    solo, pairs = synthetic.frames(families=6, jobs=1)
    twins = solo.merge(pd.Series(range(4), name="n"), how="cross")
    twins["copy"] = twins.job + " #" + twins.n.astype(str)
    for side in ("job", "partner"):
        pairs[side] = pairs[side].map(twins.groupby("job")["copy"].agg(list))
        pairs = pairs.explode(side)
    table = ts.read_measurements(twins.assign(job=twins["copy"]), pairs)
    assert ts.fit(table.hold_out("f5"), "completion").evaluate(table).bounds().width_pct[0] > 10


def test_nothing_that_is_scored_reaches_its_own_prediction():
    figures, _, family = inputs_of(FULL, FULL.solo)
    honest, spoiled = FULL.matrix(), FULL.matrix()
    spoiled[-4:, -4:] *= 3  # the last family beside itself
    answers = []
    for slowdown in (honest, spoiled):
        rows = trials.joined(list(trials.hidden_families(figures, family, slowdown)))
        errors, folds = np.log(rows.measured / rows.completed), trials.folds_of(family, slowdown)
        seen = []

        class Spy:
            def train(features, errors, seen=seen):
                seen.append(len(errors))
                return Spy

            def predict(features):
                return np.zeros(len(features))

        fitting._out_of_fold({"spy": Spy}, rows, errors, folds)
        assert seen[-1] == np.count_nonzero((rows.job < 24) & (rows.partner < 24))
        answers.append(rows.completed[rows.fold == 6])
    assert answers[0].tolist() == answers[1].tolist()


def test_each_family_weighs_the_same_in_the_bound():
    family = np.repeat([0, 1, 2, 3], [1000, 10, 10, 10])
    count, blank = len(family), np.zeros(len(family))
    measured = np.where(family == 3, 2.0, 1.0)
    rows = trials.Trials(np.arange(count), family, family, family, blank, blank, measured, *[blank] * 5)
    calibration = conformal.calibrate(rows, np.ones(count), 0.9, conformal.Method(falls_back=False))
    assert calibration.upper(np.ones(1), np.zeros(1)) == pytest.approx(2)


@pytest.mark.parametrize(
    ("table", "coverage"),
    [
        (FULL.hold_out(FULL.families.values()), 0.9),
        (synthetic.table(families=2, jobs=8).hold_out("f1", ["f0 job0"]), 0.9),
        (synthetic.table(families=4, jobs=1).hold_out("f3"), 0.9),
        (SEEN, 0.999),
    ],
)
def test_too_little_data_gives_unknown(table, coverage, tmp_path):
    ts.fit(table, "xgboost", coverage).save(tmp_path / "model.zip")
    model = ts.load_model(tmp_path / "model.zip")
    frame = model.predict().to_frame()
    guessed = frame[frame.source != "measured"]
    assert len(guessed) == len(table.jobs) ** 2 - len(table.slowdowns) > 0
    assert set(guessed.source) == {"unknown"}
    assert guessed[["slowdown", "upper"]].isna().all(axis=None)
    assert "too little data" in repr(model.explain(guessed.job.iloc[0], guessed.partner.iloc[0]))
    assert "too little data" in repr(model)
    assert model.evaluate().bounds().coverage_pct.isna().all()
    assert "on made-up" in model.evaluate()._repr_html_()


def test_a_pair_that_does_not_fit_gets_no_estimate():
    model = ts.fit(Measurements(SEEN.device, SEEN.solo, SEEN.slowdowns, {NEW: False}), "completion")
    row = by_pair(model.predict(NEW)).loc[NEW]
    assert (row.source, row.basis, row.fits) == ("unknown", "does not fit in memory", False)
    assert math.isnan(row.upper)


def test_utilisation_is_used_and_a_missing_counter_never_reads_as_idle():
    solo, pairs = synthetic.frames(utilisation=True)
    full = ts.read_measurements(solo, pairs)
    assert error(ts.fit(full.hold_out("f6"), "completion").evaluate(full).predictions()) < 0.04
    bounds = {}
    for busy in (5, 100, None):
        solo.loc[solo.job == "f6 job0", "gpu_util_pct"] = busy
        model = ts.fit(ts.read_measurements(solo, pairs).hold_out("f6"), "completion")
        bounds[busy] = by_pair(model.predict()).upper["f6 job0"]
    assert (bounds[None] >= bounds[100] - 1e-9).all()
    assert bounds[100].mean() > bounds[5].mean() + 0.4


def test_a_job_unlike_all_others_is_flagged_and_bounded_more_widely():
    solo, pairs = synthetic.frames()
    pairs.loc[pairs.job == NEW[0], "slowdown"] *= 5
    frame = by_pair(ts.fit(ts.read_measurements(solo, pairs).hold_out("f5", PROBES), "completion").predict())
    odd, usual = frame.loc[NEW], frame.loc["f5 job0", NEW[1]]
    assert "unlike any" in odd.basis
    assert "unlike any" not in usual.basis
    assert odd.upper / odd.slowdown > usual.upper / usual.slowdown


def test_the_evaluation_reports_coverage_among_the_pairs_that_selection_picks():
    evaluation = ts.fit(FULL, "completion").evaluate(max_slowdown=1.4)
    scored = evaluation.predictions().query("probed")
    bounds = evaluation.bounds().query("probed").set_index("pairs")
    chosen = scored[scored.chosen]
    assert 0 < len(chosen) < scored.admitted.sum() < len(scored)
    assert (scored.upper[scored.admitted] <= 1.4).all()
    assert bounds.slowdowns.chosen == len(chosen)
    assert bounds.coverage_pct.chosen == pytest.approx(100 * (chosen.measured <= chosen.upper).mean())
    assert evaluation.families().query("probed").error_pct.is_monotonic_decreasing


def test_names_stay_text_in_html():
    solo, pairs = (frame.replace(r"^f(\d)", r"<i>\1", regex=True) for frame in synthetic.frames(jobs=2))
    table = ts.read_measurements(solo.assign(device="<i>"), pairs.assign(device="<i>")).hold_out("<i>6")
    model = ts.fit(table, "completion")
    for shown in (table, model, model.predict(), model.evaluate(), model.explain("<i>6 job0", "<i>0 job0")):
        assert "<i>" not in shown._repr_html_()
        assert "&lt;i&gt;" in shown._repr_html_()


def test_bad_arguments_name_the_cause(monkeypatch):
    model = fitted("completion")
    monkeypatch.setattr(fitting, "MOST_MEASURED_JOBS", 27)
    calls = {
        "Unknown model 'forest'. Choose from": lambda: ts.fit(SEEN, "forest"),
        "coverage must be .* not 90": lambda: ts.fit(SEEN, coverage=90),
        "Expected a table": lambda: ts.fit(SEEN.to_frame()),
        "28 jobs have measured pairs": lambda: ts.fit(SEEN),
        "unknown job 'f9 job0'": lambda: model.predict(["f9 job0"]),
        "no estimate here": lambda: model.predict(NEW).explain(NEW[0], "f0 job0"),
        "is for 'made-up'.* on 'other'": lambda: model.evaluate(synthetic.table(device="other")),
        "fitted to all": lambda: model.evaluate(SEEN),
        "Cannot read": lambda: ts.load_model("nowhere.zip"),
    }
    for message, call in calls.items():
        with pytest.raises(ts.InputError, match=message):
            call()


@settings(max_examples=25)
@given(st.integers(0, 99), st.integers(1, 6), st.integers(1, 3), st.floats(0, 1), st.booleans())
def test_any_pattern_of_measurements_gives_sound_estimates(seed, families, jobs, share, flat):
    solo, pairs = synthetic.frames(families, jobs, seed, utilisation=seed % 2)
    pairs = pairs.sample(frac=share, random_state=seed).assign(**{"slowdown": 1.0} if flat else {})
    solo.loc[solo.sample(frac=share / 2, random_state=seed).index, solo.columns[3:]] = None
    model = ts.fit(ts.read_measurements(solo, pairs), "xgboost")
    frame = model.predict().to_frame()
    known = frame[frame.source != "unknown"]
    assert (frame.source == "measured").sum() == len(pairs)
    assert ((known.slowdown >= 1) & (known.slowdown < known.upper) & np.isfinite(known.upper)).all()
    assert frame.drop(known.index).upper.isna().all()
    scored = model.evaluate().predictions()
    assert np.isfinite(scored.slowdown).all()
    assert not (scored.upper <= scored.slowdown).any()


def test_the_probes_are_found_from_what_was_measured():
    probes = ["f1 job3", "f3 job2", "f4 job0"]
    table = FULL.hold_out("f6", probes).only(FULL.jobs[:-3])
    rows = choose_probes(table.matrix(), inputs_of(table, table.solo)[2])
    assert {table.jobs[row] for row in rows} == set(probes)


def test_the_next_pairs_cover_new_ground_and_heed_their_worth():
    figures, _, family = inputs_of(FULL, FULL.solo)
    wanted, measured = np.argwhere(np.triu(np.ones((28, 28)), 1)), np.argwhere(np.triu(np.ones((16, 16))))
    wanted = wanted[wanted[:, 1] >= 16]
    order = most_informative(figures, family, measured, wanted, np.ones(len(wanted)))
    assert sorted(order) == list(range(len(wanted)))
    first = wanted[order[:5]].ravel()
    assert len(set(first)) == 10
    assert (first >= 16).mean() >= 0.8
    worth = np.where(np.arange(len(wanted)) == order[-1], 1, 0.01)
    assert most_informative(figures, family, measured, wanted, worth)[0] == order[-1]
