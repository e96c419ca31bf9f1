"""Jobs of a plain list share a profile if they differ only in harmless settings."""

import pytest
from helpers import profile, rows

import tensorshare as ts
from tensorshare.api.siblings import with_shared_profiles
from tensorshare.runtime.store import Store


def keys(lab, jobs):
    return [job.profile_key for job in with_shared_profiles(Store(lab.path), lab._devices, jobs)]


def add_profile(lab, key, step_s):
    Store(lab.path).measurements.add_profile(profile(key, 0.1, step_s, lab.measurements().device))


@pytest.mark.parametrize(
    ("command", "shared"),
    [
        ("train --lr 0.{} --seed={}", True),
        ("train --learning-rate {}e-4 --output_dir 'my runs/{}' --fold {}", True),
        ("train +optim.lr=0.{} model.dropout=0.{} hydra.run.dir=out/{}", True),
        ("SEED={} train --run-name=a{} >log{} 2>&1", True),
        (["train", "--weight-decay", "0.{}", "--save_dir=my runs/{}"], True),
        ("train --seed {} --batch-size {}", False),
        ("train --seed {} model.name=resnet{}", False),
        ("train --seed {} --num-fold {}", False),
        ("train --seed {} --dropout net{}.yaml", False),
        ("train --seed {} --output --wide{}", False),
        ("train --seed {} <data{}", False),
        ("train --output_dim {}", False),
        (["bash", "-c", "OUT=a train --width {}"], False),
    ],
)
def test_only_harmless_differences_make_siblings(lab, command, shared):
    def filled(n):
        return command.replace("{}", n) if isinstance(command, str) else [w.replace("{}", n) for w in command]

    assert len(set(keys(lab, [ts.Job(filled(n)) for n in "12"]))) == (1 if shared else 2)


def test_siblings_have_the_same_folder_workers_and_other_variables_and_no_workload(lab, tmp_path):
    others = [{"cwd": tmp_path}, {"workers": 2}, {"env": {"SEED": 2, "WIDTH": 2}}, {"workload": "mine"}]
    options = [{}, {"env": {"SEED": 1}}, *others]
    jobs = [ts.Job("train", str(n), **{"env": {"SEED": 0}} | more) for n, more in enumerate(options)]
    first, second, *rest = keys(lab, jobs)
    assert first == second
    assert rest == [job.profile_key for job in jobs[2:]]


def test_siblings_with_no_profile_use_a_stored_one(lab):
    jobs = [ts.Job(f"true --seed {n}", str(n), steps=1000) for n in range(4)]
    add_profile(lab, jobs[1].profile_key, 0.1)
    add_profile(lab, jobs[2].profile_key, 0.2)
    assert rows(lab.profiles(jobs)).step_s.tolist() == [0.1, 0.1, 0.2, 0.1]
    assert lab.predict(jobs).to_frame().slowdown.notna().all()
    assert len(lab.select_pairs(jobs).pairs) == 2
    assert len(rows(lab.forecast(jobs, "dedicated").results[0])) == 4


def test_a_run_of_siblings_has_one_key_which_later_jobs_get_too(lab):
    jobs = [ts.Job(f"true --seed {n}", str(n)) for n in range(4)]
    run = lab.run(jobs[:2], "dedicated")
    run.add(jobs[2])
    run.wait()
    [key] = {row.workload for row in Store(lab.path).jobs(run.id)}
    add_profile(lab, key, 0.1)
    assert rows(lab.profiles(jobs[3])).step_s.tolist() == [0.1]
