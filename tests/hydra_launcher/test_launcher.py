"""`hydra/launcher=tensorshare` on scripts as people write them."""

import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from helpers import until
from omegaconf import OmegaConf

SWEEPERS_PYTHON = Path(sys.prefix, "sweeper", "bin", "python")  # scripts/install-sweeper makes this.
CONFIG = "seed: 0\nx: 0.0\npassword: none\nmodel: {lr: 0.1, name: cnn}\ndata: {batch_size: 8}\n"


@pytest.fixture
def script(tmp_path, lab):
    """Writes train.py, and returns a function that gives the command for a multirun of it."""

    def write(body, above="", below='if __name__ == "__main__":\n    main()'):
        (tmp_path / "config.yaml").write_text(CONFIG)
        (tmp_path / "train.py").write_text(
            f"import hydra, os, sys, time\n{textwrap.dedent(above)}\n"
            '@hydra.main(version_base=None, config_path=".", config_name="config")\n'
            f"def main(cfg):\n{textwrap.indent(textwrap.dedent(body), '    ')}\n{below}\n"
        )
        ours = [
            "hydra/launcher=tensorshare",
            f"hydra.launcher.lab={lab.path}",
            "hydra.launcher.devices=cpu:0",
        ]

        def start(*words, python=sys.executable):
            command = [python, "train.py", "-m", *ours, "hydra.sweep.dir=sweep", *words]
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
            return subprocess.Popen(command, cwd=tmp_path, text=True, start_new_session=True, **pipes)

        return start

    return write


def output_of(process, code=0):
    output = process.communicate(timeout=200)[0]
    assert process.returncode == code, output
    return output


def rows_of(lab):
    return lab._store.jobs(lab.runs()[-1].id)


def test_jobs_get_the_launchers_options_and_are_siblings_unless_their_work_differs(script, lab):
    start = script('print("acc=0.5"); return {"loss": cfg.model.lr}')
    options = ["hydra.launcher.max_slowdown=1.7", r"hydra.launcher.metrics={acc:'acc=(\S+)'}"]
    output_of(start(*options, "data.batch_size=8,16", "model.lr=0.1,0.2", "password=hunter2"))
    results, rows = lab.runs()[-1].results(), rows_of(lab)
    assert list(results) == ["name", "state", "data.batch_size", "model.lr", "acc", "loss", "out"]
    assert results.loss.tolist() == results["model.lr"].tolist() == [0.1, 0.2, 0.1, 0.2]
    assert {row.max_slowdown for row in rows} == {1.7}
    assert rows[0].workload == rows[1].workload != rows[2].workload == rows[3].workload
    assert all(b"hunter2" not in file.read_bytes() for file in lab.path.glob("lab.sqlite*"))

    output_of(start("seed=1", "model.name=cnn,vit"))
    assert [row.workload == rows[0].workload for row in rows_of(lab)] == [True, False]
    output_of(start("hydra.launcher.profile_by=x", "x=1,2"))
    assert len({row.workload for row in rows_of(lab)}) == 2


def test_the_jobs_of_a_multirun_share_a_device(script, lab, tmp_path):
    body = """
        import glob, tensorshare as ts
        open(f"running{cfg.seed}", "w").close()
        deadline = time.monotonic() + 100
        while len(glob.glob("running*")) < 3:
            assert time.monotonic() < deadline
            time.sleep(0.05)
            ts.step()
    """
    output_of(script(body)("hydra.launcher.max_slowdown=inf", "seed=0,1,2"))
    assert lab.runs()[-1].results().state.tolist() == ["done"] * 3


@pytest.mark.parametrize("guarded", [True, False])
def test_a_job_has_the_scripts_top_level_and_what_its_main_block_set(script, lab, tmp_path, guarded):
    above = """
        import decimal, pickle
        from omegaconf import OmegaConf
        decimal.getcontext().prec = 5
        OmegaConf.register_new_resolver("twice", lambda n: 2 * n)
        class OnlyATarget:
            size = 3
        class Saved: pass
        MODE = "default"
    """
    body = """
        model = hydra.utils.instantiate({"_target_": "__main__.OnlyATarget"})
        pickle.dumps(Saved())
        return [model.size, decimal.getcontext().prec, cfg.x, MODE, "__main__" == __name__]
    """
    lines = ['MODE = "set"', "main()", 'open("after", "x").close()']
    below = "\n    ".join(['if __name__ == "__main__":', *lines]) if guarded else "\n".join(lines)
    output_of(script(body, above, below)("x=${twice:4}"))
    assert lab.runs()[-1].result() == [3, 5, 8, "set", True]


def test_a_global_or_a_value_that_cannot_be_pickled_fails_nothing(script, lab):
    start = script("with LOCK: return LOCK if cfg.seed else 4", "import threading; LOCK = threading.Lock()")
    assert "'train-1' returned a value that cannot be pickled" in output_of(start("seed=0,1"))
    assert lab.runs()[-1].result("train-0") == 4


def test_a_failure_shows_its_traceback_after_the_other_jobs_have_run(script, lab):
    start = script("if cfg.seed == 2: os._exit(3)\nreturn 1 / cfg.seed")
    output = output_of(start("seed=0,1,2"), code=1)
    assert "return 1 / cfg.seed" in output
    assert "Error executing job with overrides: ['seed=0']" in output
    assert lab.runs()[-1].results().state.tolist() == ["failed", "done", "failed"]


def test_ctrl_c_cancels_the_jobs(script, lab, tmp_path, ctrl_c):
    process = script('open("began", "w").close(); time.sleep(300)')("seed=0,1")
    until((tmp_path / "began").exists, 100)
    os.killpg(process.pid, signal.SIGINT)
    output_of(process, code=-signal.SIGINT)
    assert lab.runs()[-1].results().state.tolist() == ["cancelled"] * 2
    assert lab.history().to_frame().command.tolist() == ["train(job=...)"]


def test_a_job_keeps_its_device_whatever_the_config_and_the_script_set(script, lab):
    above = 'os.environ["CUDA_VISIBLE_DEVICES"] = "6"'
    start = script('return [os.environ[name] for name in ("CUDA_VISIBLE_DEVICES", "A")]', above)
    assert "is ignored" in output_of(start("+hydra.job.env_set={CUDA_VISIBLE_DEVICES:7,A:b}"))
    assert lab.runs()[-1].result() == ["", "b"]


@pytest.mark.parametrize("setting", ["max_slowdown=0.5", "profile_by=size", "policy=fastest"])
def test_a_bad_setting_is_named_in_a_line(script, lab, setting):
    output = output_of(script("pass")(f"hydra.launcher.{setting}"), code=1)
    assert setting.partition("=")[2] in output
    assert "Traceback" not in output
    assert lab.runs() == []


def test_an_app_that_does_not_use_the_launcher_loads_nothing_of_ours(script, tmp_path):
    script("print(*(name for name in sys.modules if 'tensorshare' in name and 'editable' not in name))")
    done = subprocess.run(
        [sys.executable, "train.py"], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    package = "hydra_plugins.tensorshare_launcher"
    assert done.stdout.split() == [package, f"{package}.launcher"]
    assert "plugin" not in done.stderr.lower()


@pytest.mark.skipif(not SWEEPERS_PYTHON.exists(), reason="needs scripts/install-sweeper")
class TestWithHydrasOptunaSweeper:
    def test_its_batches_go_into_one_run_and_it_finds_the_best(self, script, lab, tmp_path):
        words = [
            "hydra/sweeper=optuna",
            "hydra.sweeper.n_trials=3",
            "hydra.sweeper.n_jobs=2",
            "x=interval(-5,5)",
        ]
        output_of(script("return (cfg.x - 2) ** 2")(*words, python=SWEEPERS_PYTHON))
        [run], found = lab.runs(), OmegaConf.load(tmp_path / "sweep" / "optimization_results.yaml")
        best = run.best("result", "min")
        assert (best.x, best.result) == (found.best_params.x, found.best_value)
        assert (len(rows_of(lab)), len({row.workload for row in rows_of(lab)})) == (3, 1)

    def test_optimize_works_with_the_old_optuna_that_it_pins(self, lab):
        code = f"""if True:
            import optuna, tensorshare as ts
            def objective(trial):
                trial.report(trial.suggest_float("x", 0, 1), 0)
                if trial.number and not trial.should_prune():
                    trial.study.stop()
                    raise optuna.TrialPruned()
                return 1.0
            study = optuna.create_study()
            ts.Lab({str(lab.path)!r}, ["cpu:0"]).optimize(study, objective, 5, alone=True)
            print(optuna.__version__[0], *(trial.state.name for trial in study.trials))"""
        assert subprocess.check_output([SWEEPERS_PYTHON, "-c", code], text=True) == "2 COMPLETE PRUNED\n"
