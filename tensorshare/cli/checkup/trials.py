"""The real jobs that `doctor --full` runs, in a temporary lab on one device. Each needs under 1 GiB."""

import math
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

import tensorshare as ts
from tensorshare.api.run import Run
from tensorshare.cli.checkup import checks
from tensorshare.cli.checkup.checks import Account, Outcome
from tensorshare.cli.findings import Finding
from tensorshare.cli.output import rows
from tensorshare.core.records import ENDED, DeviceInfo
from tensorshare.core.scheduling import ClusterView, Placement, Plan
from tensorshare.runtime.keeper.folder import JobFolder

LAB, STOP = "lab", "stop"  # These are in the trials' folder. Every job ends at its next step after STOP.
HELD_S = 10.0  # The trials are given up once the device has had a hold for this long.
EPOCHS, BATCHES = 2, 70
PAUSE_S = 4.0
LIMIT, GUARDED_STEPS = 1.15, 200
CAP_MIB = 256
_RESUME_S = 10.0
_POLL_S = 0.2
_IMPOSSIBLE_MIB = 2**40  # No machine has this much address space, so the allocation fails at once.


class DeviceHeld(Exception):
    """Raised when no trial job can start because the device has a hold, as when someone else is using it."""


class Trials:
    """The trials, each of which is one run. All jobs share the first one's workload key, and so its profile.

    Attributes:
        solo: The first job's account, or None until that job has trained to its end.
    """

    def __init__(self, folder: Path, device: DeviceInfo, python: str, beside_others: bool, mps: bool) -> None:
        self._folder, self._device, self._python = folder, device, python
        self._lab = ts.Lab(folder / LAB, [device.name], beside_others=beside_others, mps=mps)
        # Beside the original, this package's modules would hide those of the same name from the script.
        self._script = shutil.copy(Path(__file__).with_name("trial_script.py"), folder)
        self._doctor = os.getppid()  # The jobs end by themselves if that process is killed.
        self.solo: Account | None = None

    def alone(self) -> Iterator[Finding]:
        """Train one job alone, and check its loaders, placement, step count and profile."""
        ballast_mib = 512 if self._device.core is None else 64
        job = self._job("alone", "--epochs", EPOCHS, "--batches", BATCHES, "--ballast-mib", ballast_mib)
        run = self._lab.run(job)
        self._wait(run, lambda: False)
        outcome = self._outcome(run, "alone")
        yield (trained := checks.loaders(outcome, EPOCHS))
        if trained.state != "ok":
            return
        self.solo, profile = outcome.own, next(iter(rows(self._lab.profiles(job))), {})
        if run.mps:
            yield checks.attachment(outcome)
        yield checks.placement(self.solo, self._device)
        yield checks.step_count(outcome)
        profiled = self.solo.profiled(profile.get("steps"))
        yield checks.step_time(profile, profiled)
        yield checks.busy_share(profile, profiled, run.mps)
        yield checks.memory(profile, self.solo)

    def together(self) -> Iterator[Finding]:
        """Run two jobs on the device, pause one for a while, and check the sharing and the pause."""
        names, flag, enough = ("paused", "partner"), self._folder / "pause", self._folder / "enough"
        jobs = [self._job(name, "--until", enough, max_slowdown=math.inf) for name in names]
        run = self._lab.run(jobs, _pausing_while(flag, "paused"))
        self._wait(run, lambda: all(len(self._account(name).steps) > 30 for name in names), *names)
        flag.touch()
        since = time.monotonic()
        self._wait(run, lambda: time.monotonic() > since + PAUSE_S, *names)
        flag.unlink()
        until = time.monotonic()

        def resumed() -> bool:
            later = sum(at > until for at in self._account("paused").ends)
            return later > 20 or time.monotonic() > until + _RESUME_S

        self._wait(run, resumed, *names)
        enough.touch()
        self._wait(run, lambda: time.monotonic() > until + 3 * _RESUME_S)
        run.cancel()  # A job that never resumed cannot end by itself.
        paused, partner = (self._outcome(run, name) for name in names)
        yield checks.sharing(paused, partner)
        yield checks.pause(paused, partner, since, until)

    def guarded(self) -> Iterator[Finding]:
        """Check that the guard holds a job to its limit beside a hog, and that a cancel ends the hog.

        The hog never waits for input, though its profile says that it does, so only the guard can keep
        the limit.
        """
        assert self.solo
        job = self._job("guarded", "--batches", GUARDED_STEPS, steps=GUARDED_STEPS, max_slowdown=LIMIT)
        run = self._lab.run([job, self._job("hog", "--wait-s", 0, max_slowdown=math.inf)])
        self._wait(run, lambda: False, "guarded")
        guarded, hog = self._outcome(run, "guarded"), self._outcome(run, "hog")
        yield checks.throttling(guarded, hog, LIMIT, self.solo.step_s)
        self._wait(run, lambda: bool(self._account("hog").pids), "hog")
        processes, began = _alive(self._account("hog").pids), time.monotonic()
        run.cancel()
        left = _alive([process.pid for process in processes if process.is_running()])
        yield checks.cancel(self._outcome(run, "hog"), len(left), time.monotonic() - began)

    def greedy(self) -> Iterator[Finding]:
        """Check that a job that asks for too much memory is reported as out of memory.

        On a GPU the job runs into a cap, so that the card is never filled.
        """
        cap_mib = CAP_MIB if self._device.core is None else None
        amounts = (CAP_MIB // 2, 2 * CAP_MIB if cap_mib else _IMPOSSIBLE_MIB)
        run = self._lab.run(self._job("greedy", "--allocate", *amounts, memory_cap_mib=cap_mib))
        self._wait(run, lambda: False)
        end = JobFolder.of(self._lab.path, run._handle.job("greedy").id).read_exit()
        recognised = bool(end and end.out_of_memory)
        yield checks.out_of_memory(self._outcome(run, "greedy"), recognised, amounts[0], cap_mib)

    def _job(self, name: str, *flags: object, **options: Any) -> ts.Job:
        load = ["--load", *self.solo.load] if self.solo else []
        ending = ["--until", self._folder / STOP, "--doctor", self._doctor]
        words = [self._script, self._folder / f"{name}.jsonl", *ending, *load, *flags]
        return ts.Job([self._python, *map(str, words)], name, workload="trial", cwd=self._folder, **options)

    def _account(self, name: str) -> Account:
        return Account.read(self._folder / f"{name}.jsonl")

    def _outcome(self, run: Run, name: str) -> Outcome:
        return Outcome(name, run._handle.job(name).status, self._account(name))

    def _wait(self, run: Run, done: Callable[[], bool], *names: str) -> None:
        """Wait until `done`, or until the run or one of the named jobs has ended."""
        free_at = time.monotonic()
        while not (done() or run.finished):
            if any(run._handle.job(name).status.state in ENDED for name in names):
                return
            if not (holds := run.status().holds):
                free_at = time.monotonic()
            elif time.monotonic() > free_at + HELD_S:
                raise DeviceHeld(holds[0])
            time.sleep(_POLL_S)


# The trials run in this order, under these titles. The later ones need the first one's figures.
TRIALS: dict[str, Callable[[Trials], Iterator[Finding]]] = {
    "two epochs with loader workers and validation": Trials.alone,
    "two jobs together, and a pause": Trials.together,
    "a slowdown limit, and a cancel": Trials.guarded,
    "an out-of-memory error": Trials.greedy,
}


def _pausing_while(flag: Path, name: str) -> Callable[[ClusterView], Plan]:
    """Return a policy that starts every job at once, and pauses the named one while `flag` exists."""

    def pausing(view: ClusterView) -> Plan:
        plan = {}
        for device in view.devices:
            present = [job.task for job in device.jobs]
            for task in present:
                if task.name == name and flag.exists():
                    plan[task.id] = Placement(device.address, paused=True, reason="the doctor asked")
            for task in view.waiting:
                if view.fit(device, *present, task):
                    plan[task.id] = Placement(device.address)
                    present.append(task)
        return plan

    return pausing


def _alive(pids: Iterable[int]) -> list[psutil.Process]:
    found = []
    for pid in pids:
        with suppress(psutil.Error):
            if (process := psutil.Process(pid)).status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found
