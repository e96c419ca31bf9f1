"""Runs a batch on one CPU core, under xargs or in a fresh lab, and judges it from the jobs' own accounts."""

import contextlib
import json
import os
import shlex
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil
from judging import accounts_of

import tensorshare as ts
from tensorshare.api.run import Run

CORE = min(os.sched_getaffinity(0))
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), "1") | {"CUDA_VISIBLE_DEVICES": ""}


@dataclass
class Batch:
    """How long a batch took from its submission, and each job's account. `notes` are a lab's own words."""

    seconds: float
    accounts: list[dict[str, Any]]
    notes: list[str] = field(default_factory=list)
    reported: list[float] = field(default_factory=list)
    foreign_share: float = 0.0

    @property
    def slowdowns(self) -> list[float]:
        return [each["wall_s"] / (each["cpu_s"] + each["input_wait_s"]) for each in self.accounts]

    @property
    def in_turn_s(self) -> float:
        """The jobs' CPU time and waits are set, so they add up to the time in turn, less the start-ups."""
        return sum(each["cpu_s"] + each["input_wait_s"] for each in self.accounts)

    @property
    def misreported(self) -> float:
        """The largest share by which a slowdown in the lab's report is off the job's own."""
        return max(abs(told / true - 1) for told, true in zip(self.reported, self.slowdowns, strict=True))

    @property
    def worst(self) -> float:
        return max(self.slowdowns)


def xargs(jobs: Sequence[ts.Job], width: int, give_up_over: float = float("inf")) -> Batch:
    """Run the jobs under `xargs -P`. Stop early if a job ends with a slowdown over `give_up_over`."""
    command = ["taskset", "-c", str(CORE), "xargs", "-0", "-n", "1", "-P", str(width), "sh", "-c"]
    began, batch = time.monotonic(), Batch(0.0, [])
    with subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | ONE_THREAD | {"PYTHONUNBUFFERED": ""},  # Otherwise two jobs' lines could mix.
        start_new_session=True,
    ) as process:
        process.stdin.write("\0".join(shlex.join(job.cmd) for job in jobs))
        process.stdin.close()
        for line in (line for line in process.stdout if line.startswith("{")):
            batch.accounts.append(json.loads(line))
            if batch.worst > give_up_over:
                os.killpg(process.pid, signal.SIGKILL)
                break
    if len(batch.accounts) < len(jobs) and batch.worst <= give_up_over:
        raise RuntimeError("A job failed under xargs.")
    batch.seconds = time.monotonic() - began
    return batch


def on_a_core(folder: str, jobs: Sequence[ts.Job]) -> Run:
    return ts.Lab(folder, ["cpu:0"]).run(jobs)


def in_fresh_lab(
    jobs: Sequence[ts.Job],
    keep_in: Path | None = None,
    start: Callable[[str, Sequence[ts.Job]], Run] = on_a_core,
) -> Batch:
    """Run the jobs in a lab that knows nothing. The time includes opening it, and all profiling."""
    with tempfile.TemporaryDirectory(dir=keep_in, ignore_cleanup_errors=True) as folder:
        before, began = _core_used_s(), time.monotonic()
        run = start(folder, jobs)
        try:
            report = run.wait()
        finally:
            run.cancel()
        seconds, used_s, frame = time.monotonic() - began, _core_used_s() - before, report.to_frame()
        if (frame.state != "done").any():
            raise RuntimeError(str(report))
        accounts = [accounts_of(run, job.name)[-1] for job in jobs]
        if keep_in:
            run.events().to_csv(keep_in / f"events-{time.strftime('%H%M%S')}.csv")
    other_share = (used_s - sum(each["cpu_s"] for each in accounts)) / seconds
    return Batch(seconds, accounts, [*report.group_notes, *report.notes], list(frame.slowdown), other_share)


def _core_used_s() -> float:
    times = psutil.cpu_times(percpu=True)[CORE]
    return sum(getattr(times, name) for name in ("user", "nice", "system", "irq", "softirq", "steal"))


def overhead(jobs: Sequence[ts.Job], seconds: float) -> tuple[float, float]:
    """Return what the supervisor and keepers take while all of the jobs run together.

    That is their share of a core, and the resident MB that each job after the first adds.
    """
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        run = ts.Lab(folder, ["cpu:0"]).run(jobs)
        try:
            _until_stepping(run, 1)
            supervisor = psutil.Process(int(Path(folder, "supervisor.lock").read_text()))
            _, with_one_mb = _taken(supervisor)
            _until_stepping(run, len(jobs))
            before_s, _ = _taken(supervisor)
            time.sleep(seconds)
            after_s, with_all_mb = _taken(supervisor)
        finally:
            run.cancel()
    return (after_s - before_s) / seconds, (with_all_mb - with_one_mb) / (len(jobs) - 1)


def _until_stepping(run: Run, jobs: int) -> None:
    while (run.to_frame().eval("steps_done > 0 and state == 'running'")).sum() < jobs:
        if run.finished:
            raise RuntimeError(f"The device never held {jobs} jobs.\n{run}")
        time.sleep(0.5)


def _taken(supervisor: psutil.Process) -> tuple[float, float]:
    cpu_s = resident = 0.0
    for process in (supervisor, *supervisor.children()):
        with contextlib.suppress(psutil.NoSuchProcess):
            cpu_s, resident = cpu_s + sum(process.cpu_times()[:2]), resident + process.memory_info().rss
    return cpu_s, resident / 1e6
