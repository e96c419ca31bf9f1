"""The `doctor` command, which checks what works on this machine and says how to fix what does not."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import tensorshare as ts
from tensorshare.cli import file_system
from tensorshare.cli.findings import Finding
from tensorshare.cli.output import FAILED, OK, Answer, rows
from tensorshare.cli.watching import lab_of
from tensorshare.hook._tensorshare_files import FOLDER_VARIABLE
from tensorshare.runtime import heartbeat
from tensorshare.runtime.cluster import survey
from tensorshare.runtime.hardware.discovery import has_mps
from tensorshare.runtime.hardware.footprint import SHM, shm_free_mib
from tensorshare.runtime.isolation.library import built
from tensorshare.runtime.keeper.folder import JobFolder, Stop
from tensorshare.runtime.keeper.launch import prepare
from tensorshare.runtime.keeper.reports import StepReports
from tensorshare.runtime.store import Store

LOW_DISK_GIB = 1.0
# A loader keeps two batches for each worker there, so four workers with 128 ImageNet images need 590 MiB.
LOW_SHM_MIB = 1024
_TRAINING = """import json, torch
optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.1)
for _ in range(3):
    optimizer.step()
print(json.dumps([torch.__version__, torch.cuda.is_available()]))"""
_LIBRARIES = {
    "scipy": "learned predictions",
    "xgboost": "boosted models",
    "pandas": "data frames",
    "altair": "panels",
}


def doctor(args: Namespace) -> Answer:
    """Say what works on this machine, and how to fix what does not."""
    if args.full:
        from tensorshare.cli.checkup.command import checkup  # No other command needs to load it.

        return checkup(args, partial(_findings, args), _jobs_python())
    if args.report is not None:
        raise ts.InputError("--report goes with --full.")
    findings = list(_findings(args))
    code = FAILED if any(finding.state == "fault" for finding in findings) else OK
    return Answer({"findings": [each._asdict() for each in findings]}, "\n".join(map(str, findings)), code)


def _jobs_python() -> str:
    """Return the path of the interpreter that a command such as `python train.py` would get."""
    return str(Path(shutil.which("python") or sys.executable).absolute())


def _findings(args: Namespace) -> Iterator[Finding]:
    for library, use in _LIBRARIES.items():
        if find_spec(library) is None:
            yield Finding(library, "warning", f"missing, so there are no {use}", f"pip install {library}")
    if sys.platform != "linux":
        yield Finding("system", "warning", "jobs run on Linux only", "Prediction and simulation work here.")
        return
    try:
        lab = lab_of(args)
        yield from _folder(lab)
        yield from _supervisor(lab)
        yield _isolation()
        yield from _devices(lab)
        with_gpus = {info.name.partition("@")[2] for info in lab._devices if info.core is None}
        yield from _on_each(_shared_memory, with_gpus, args.cluster)
        yield from _mps(with_gpus, args)
        yield from _on_each(partial(_trial, bool(with_gpus)), with_gpus, args.cluster)
    except ts.TensorShareError as error:
        yield Finding("lab", "fault", str(error), "Mend that, or choose others with --lab and --devices.")


def _folder(lab: ts.Lab) -> Iterator[Finding]:
    faults, free_gib = Store(lab.path).db.faults(), shutil.disk_usage(lab.path).free / 2**30
    if faults:
        yield Finding("store", "fault", faults[0], f"Move {lab.path} aside. Its logs stay readable.")
    else:
        yield Finding("store", "ok", f"{lab.path}, with {free_gib:,.1f} GiB free")
    if free_gib < LOW_DISK_GIB:
        yield Finding("disk", "warning", "nearly full", "Make room. `tensorshare clean` lists old runs.")
    if lab.path.stat().st_mode & 0o077:
        yield Finding("folder", "warning", "others can list it", f"chmod 700 {lab.path}")
    yield from file_system.findings(lab.path)
    logind = Path("/etc/systemd/logind.conf")
    if logind.exists() and re.search(
        r"^KillUserProcesses\s*=\s*(yes|true|1)", logind.read_text(), re.MULTILINE
    ):
        fix = "Run `loginctl enable-linger`, and submit under `systemd-run --user --scope`."
        yield Finding("logout", "warning", "this machine ends your processes when you log out", fix)


def _supervisor(lab: ts.Lab) -> Iterator[Finding]:
    if stall := heartbeat.stall(lab.path):
        yield Finding("supervisor", "fault", "stalled", stall)
    for name in lab.drained:
        yield Finding(f"drain of {name}", "warning", "no job starts there", f"tensorshare undrain {name}")


def _isolation() -> Finding:
    try:
        return Finding("isolation", "ok", f"jobs' files are kept apart by {built().name}")
    except ts.DeviceError as error:
        return Finding("isolation", "fault", "no job can start", str(error))


def _devices(lab: ts.Lab) -> Iterator[Finding]:
    if (first := lab._devices[0]).core is not None and first.note:  # The note says why there is no GPU.
        fix = "See that nvidia-smi works. Until then a CPU core stands in, and simulation works."
        yield Finding("GPU", "warning", first.note, fix)
    for device in rows(lab.usage(0.2)):
        name, kind = device["device"], device["kind"]
        if device["busy_share"] is None:
            fix = "Which jobs can share is then found by trial alone."
            yield Finding(name, "warning", f"{kind}: {device['note']}", fix)
        else:
            yield Finding(name, "ok", f"{kind}, {device['busy_share']:.0%} busy")


def _mps(machines: set[str], args: Namespace) -> Iterator[Finding]:
    """Recommend MPS if it is not in use, and each of the machines with the lab's GPUs has it."""
    if args.mps or not machines:
        return
    installed = {"": has_mps()} if args.cluster is None else survey.on_each(args.cluster, has_mps)
    if all(map(installed.get, machines)):
        fix = (
            "Use ts.Lab(mps=True) or --mps, and try it first with `doctor --full --mps`. "
            "One job's fatal GPU fault then ends all jobs on its GPU."
        )
        yield Finding(
            "MPS", "ok", "available, and recommended: it lets the kernels of small jobs overlap", fix
        )


def _on_each(check: Callable[[], Finding], with_gpus: set[str], cluster: str | None) -> Iterator[Finding]:
    """Make a check on each machine that runs the lab's jobs."""
    if cluster is None:
        yield check()
        return
    for machine, finding in survey.on_each(cluster, check).items():
        if machine in with_gpus or not with_gpus:  # If any machine has a GPU, no job runs on the others.
            yield finding._replace(check=f"{finding.check} on {machine}")


def _shared_memory() -> Finding:
    """Check that loader workers have room to pass their batches."""
    fix = "Loader workers pass batches through it, so it limits how many jobs run at once. "
    fix += "In Docker, give --shm-size=8g. In Kubernetes, mount an emptyDir with `medium: Memory` there."
    if not os.access(SHM, os.W_OK):
        return Finding("shared memory", "warning", f"{SHM} is missing or read-only", fix)
    if (free_mib := shm_free_mib()) is None:
        return Finding("shared memory", "ok", f"{SHM} has no limit")
    if free_mib < LOW_SHM_MIB:
        return Finding("shared memory", "warning", f"{SHM} has only {free_mib:,.0f} MiB free", fix)
    return Finding("shared memory", "ok", f"{SHM} has {free_mib / 1024:,.1f} GiB free")


def _trial(on_gpu: bool) -> Finding:
    """Check that the hook counts three real steps in the `python` that a job would get.

    The check needs no free device.
    """
    python = _jobs_python()
    launch = prepare(ts.Job([python, "-c", _TRAINING]), dry_run=False)
    with tempfile.TemporaryDirectory(prefix="tensorshare-doctor-") as path:
        folder, env = JobFolder(Path(path)), launch.env | {FOLDER_VARIABLE: path}
        folder.steps.mkdir()
        folder.write_control(0.0, 0.0, Stop.NO)
        trained = subprocess.run(launch.argv, env=env, capture_output=True, text=True, check=False)
        counted = StepReports(folder.steps).read(False).steps
    if trained.returncode:
        detail = f"{python} cannot train with torch: {' '.join(trained.stderr.splitlines()[-1:])}"
        return Finding(
            "steps", "warning", detail, "Install torch 2 there, or call ts.step() after each step."
        )
    number, has_cuda = json.loads(trained.stdout.splitlines()[-1])
    version = f"{number} {'with' if has_cuda else 'without'} CUDA"
    if on_gpu and not has_cuda:
        return Finding("steps", "fault", f"{python} has torch {version}", "Install a CUDA build of torch.")
    if counted != 3:
        return Finding(
            "steps", "fault", f"{counted} of 3 were seen", "Use torch 2 or later, or call ts.step()."
        )
    return Finding("steps", "ok", f"seen in {python}, with torch {version}")
