import contextlib
import json
import os
import sys
import time
from pathlib import Path

import psutil

import tensorshare as ts
from tensorshare.core.records import Profile
from tensorshare.runtime.store import Store

TESTS = Path(__file__).parent
AWKWARD = """=<img src=x onerror=alert(1)> "it's" $a$"""
STEPPER = TESTS / "scripts" / "stepper.py"


def stepper(name, steps=100, max_slowdown=1.5, workload=None, env=None, declare=True, **flags):
    """A job that runs scripts/stepper.py with `flags`."""
    words = [word for flag, value in flags.items() for word in (f"--{flag.replace('_', '-')}", value)]
    command = [sys.executable, STEPPER, "--steps", steps, *words]
    return ts.Job(command, name, max_slowdown, steps if declare else None, workload or name, env=env)


def python(code, name="job", **options):
    return ts.Job([sys.executable, "-c", code], name, **options)


def all_at_once(view):
    """A policy that starts every job on the first device."""
    return {job.id: ts.Placement(view.devices[0].address) for job in view.waiting}


def profile(workload, busy=0.2, step_s=0.02, kind="test", **changes):
    figures = {
        "busy_share": busy,
        "step_s": step_s,
        "peak_memory_mib": 1000.0,
        "workers": 1,
        "startup_s": 1.0,
    }
    return Profile(workload, kind, 100, **figures | changes)


def profiled(lab, name, busy=0.3, step_s=0.02, family=None, steps=None, limit=1.3, **changes):
    """A job that does nothing, with a made-up profile in the lab."""
    store, job = Store(lab.path), ts.Job("true", name, limit, steps, f"key of {name}", family=family or name)
    store.measurements.name_workload(job.profile_key, job.name, job.family)
    store.measurements.add_profile(
        profile(job.profile_key, busy, step_s, lab.measurements().device, **changes)
    )
    return job


def drawn(chart):
    import vl_convert  # the GPU tests use this file where it is not installed

    return vl_convert.vegalite_to_svg(chart.to_dict(), allowed_base_urls=[])


def rows(result):
    return result.to_frame().set_index("name")


def logged(run, name):
    return json.loads(run.logs(name, 1))


def files_of(lab):
    """The lab's files. Unlike `rglob`, this passes over a folder that a keeper removes meanwhile."""
    return sorted(Path(folder, name) for folder, _, names in os.walk(lab.path) for name in names)


def all_logs(lab):
    """The output of every job that a lab or its meters have started, which outlasts a dry run's files."""
    return [file.read_text() for file in files_of(lab) if file.name == "output.log"]


def records_with(lab, text):
    """The lab's files that hold some bytes. A snapshot has the tests' own source, so it is left out."""
    found = []
    for file in files_of(lab):
        with contextlib.suppress(FileNotFoundError):
            if "tensorshare-snapshots" not in file.parts and file.is_file() and text in file.read_bytes():
                found.append(file)
    return found


def until(condition, timeout=30):
    deadline, rest_s = time.monotonic() + timeout, 0.02
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(rest_s := min(0.15, 1.2 * rest_s))  # Most conditions build a DataFrame.
    return value


def process_of(run, name):
    """The process of a job that first prints "pid" and its id, which reach its log one after the other."""
    return psutil.Process(int(until(lambda: run.logs(name).split()[1:])[0]))


def supervisor_of(lab):
    return psutil.Process(int(until((lab.path / "supervisor.lock").read_text)))


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
