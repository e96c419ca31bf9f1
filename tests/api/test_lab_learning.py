"""What a lab makes of its profiles, its co-runs and imported tables. No job is started."""

import sys
from itertools import permutations

import pytest
import synthetic
from helpers import profile, profiled
from synthetic import PROBES, by_pair

import tensorshare as ts
from tensorshare.core.records import CoRun
from tensorshare.runtime.store import Store


@pytest.fixture
def gpu_lab(fake_gpus, open_lab):
    fake_gpus([{"uuid": "GPU-a"}, {"uuid": "GPU-b", "name": "Other GPU"}])
    return open_lab(None)


def ran_together(lab, jobs, truth):
    store, kind = Store(lab.path), lab.measurements().device
    for (i, a), (j, b) in permutations(enumerate(jobs), 2):
        store.measurements.add_corun(
            CoRun(i, j, kind, a.profile_key, b.profile_key, truth(a, b), 30, None, None)
        )


def test_a_new_cpu_lab_predicts_from_the_bundled_table_and_says_so(lab):
    jobs = [
        profiled(lab, "busy", 1.0),
        profiled(lab, "idle", 0.1, 0.1),
        profiled(lab, "also busy", 1.0, 0.03),
    ]
    estimates = lab.predict(jobs)
    frame = by_pair(estimates)
    assert all("(bundled table)" in basis for basis in frame.basis)
    assert 1.8 < frame.slowdown["busy", "also busy"] < 2.5
    assert frame.slowdown["busy", "idle"] < 1.3
    drivers = estimates.explain("busy", "idle").to_frame()
    assert drivers.input[1] == "partner's use of the core"
    assert drivers.factor.prod() == pytest.approx(frame.slowdown["busy", "idle"])
    assert lab.measurements().slowdowns == {}
    assert not set(ts.workloads.LLMS) & set(lab.model().table.families.values())


def test_a_gpu_lab_never_borrows_the_cpus_table(gpu_lab):
    estimates = gpu_lab.predict([profiled(gpu_lab, "a", 0.5), profiled(gpu_lab, "b", 0.2)])
    assert by_pair(estimates).basis["a", "b"].startswith("contention prior")
    assert estimates.explain("a", "b").to_frame().factor.tolist() == pytest.approx([1, 1.13])
    assert "too little data" in repr(gpu_lab.model())


def test_the_lab_refits_from_its_own_co_runs_on_that_kind_of_device_alone(gpu_lab):
    def job(name, heavy):
        return profiled(gpu_lab, name, peak_memory_mib=(500, 8000)[heavy])

    seen = [job(f"{'heavy' if n % 2 else 'light'} {n}", n % 2) for n in range(8)]
    new = [job("heavy", True), job("light", False)]
    before = gpu_lab.model()
    ran_together(gpu_lab, seen, lambda job, partner: 1.7 if "heavy" in partner.name else 1.1)
    frame = by_pair(gpu_lab.predict(new))
    assert frame.slowdown["heavy", "light"] < 1.3 < 1.45 < frame.slowdown["light", "heavy"]
    assert frame.upper["light", "heavy"] > 1.7
    assert "56 slowdowns on Fake GPU" in frame.basis.iloc[0]
    assert gpu_lab.model() is gpu_lab.model() is not before
    assert set(gpu_lab.predict(new, device="cuda:1").to_frame().source) == {"unknown"}


@pytest.mark.parametrize(("truth", "slowdown"), [(2.0, 2.0), (1.0, 1 + 1.3 * 0.3**2)])
def test_a_few_co_runs_raise_the_prior_and_never_lower_it(gpu_lab, truth, slowdown):
    ran_together(gpu_lab, [profiled(gpu_lab, name, family="one") for name in "abc"], lambda *_: truth)
    estimates = gpu_lab.predict([profiled(gpu_lab, name) for name in "de"])
    assert by_pair(estimates).slowdown["d", "e"] == pytest.approx(slowdown)
    assert estimates.explain("d", "e").to_frame().factor.prod() == pytest.approx(slowdown)


def test_a_learned_bound_still_allows_for_lockstep(lab):
    twins = [profiled(lab, name, 0.5, peak_memory_mib=320) for name in "ab"]
    assert by_pair(lab.predict(twins)).upper["a", "b"] >= 1.45


def test_without_scipy_the_prior_stands_in_and_says_so(lab, monkeypatch):
    jobs = [profiled(lab, name) for name in "ab"]
    needing_scipy = ("tensorshare.api.learning", "tensorshare.prediction.learning", "scipy")
    for name in [name for name in sys.modules if name.startswith(needing_scipy)]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "scipy", None)
    row = by_pair(lab.predict(jobs)).loc["a", "b"]
    assert row.slowdown == pytest.approx(1 + 1.3 * 0.3**2)
    assert "is not installed" in row.basis


def test_measurements_move_between_labs_as_csv(gpu_lab, open_lab, tmp_path):
    jobs = [profiled(gpu_lab, name) for name in ("=a", "b")]
    ran_together(gpu_lab, jobs, lambda job, _: 1.5 if job.name == "b" else 1.25)
    gpu_lab.measurements().to_csv(tmp_path / "solo.csv", tmp_path / "pairs.csv")
    other = open_lab(None, "other")
    for _ in range(2):
        other.import_measurements(ts.read_measurements(tmp_path / "solo.csv", tmp_path / "pairs.csv"))
    assert other.measurements().csv_texts() == gpu_lab.measurements().csv_texts()
    profiled(other, "b")  # a first profile voids nothing
    frame = other.predict(jobs).to_frame()
    assert (frame.slowdown.tolist(), set(frame.basis)) == ([1.25, 1.5], {"imported"})


def test_another_devices_table_is_imported_only_when_told_and_stays_labelled(gpu_lab):
    table = synthetic.table().hold_out("f6", PROBES)
    with pytest.raises(ts.InputError, match=r"measured on 'made-up', not on Fake GPU.*device='cuda:0'"):
        gpu_lab.import_measurements(table)
    assert gpu_lab.measurements().jobs == []
    gpu_lab.import_measurements(table, device="cuda:1")
    jobs = [ts.Job("true", name, workload=name) for name in ("f6 job0", "f6 job1")]
    assert "on made-up (imported)" in gpu_lab.predict(jobs, device="cuda:1").to_frame().basis[0]
    assert set(gpu_lab.predict(jobs).to_frame().source) == {"unknown"}


def test_jobs_of_one_name_stay_apart_in_a_table(gpu_lab):
    store = Store(gpu_lab.path)
    for key in "xy":
        store.measurements.name_workload(key, "train", "f")
        store.measurements.add_profile(profile(key, kind="Fake GPU"))
    assert gpu_lab.measurements().jobs == ["train", "train (2)"]


def test_a_sweep_over_numbers_is_one_family():
    families = [ts.Job(f"python train.py {flags}").family for flags in ("--lr 3e-4", "--lr 0.1", "--lstm")]
    assert families[0] == families[1] != families[2]
