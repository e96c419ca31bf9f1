"""Feeds a lab with short jobs, and injects seeded faults into them and into tensorshare's own processes."""

import contextlib
import functools
import os
import shlex
import subprocess
import sys
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from random import Random
from typing import Any

import faults_job
import psutil

import tensorshare as ts
from tensorshare.core.scheduling import ClusterView, Plan, PutBack
from tensorshare.hook._tensorshare_files import FOLDER_VARIABLE
from tensorshare.runtime.keeper.folder import JobFolder
from tensorshare.runtime.store import Store

# A shell's own exit code is lost with its keeper only in the "sequence".
FORMS = ("script", "function", "pipe", "script", "function", "pipe", "sequence")
GROUP, BACKLOG, HELD_FOR_FAULTS, PATIENCE_S = 4, 16, 3, 120
CLIENT = """import sys, time, tensorshare as ts
while not time.sleep(0.2):
    for run in ts.Lab(sys.argv[1], "cpu:0").runs():
        run._handle.wait_until(lambda open_ids: not open_ids)"""


def take_turns(view: ClusterView) -> Plan:
    """Fill each device with a group, and pause its jobs or put them back in turn, as the guard would not."""
    plan = {}
    for device in view.devices:
        group = [job.task for job in device.all_jobs]
        for task in (task for task in view.waiting if task.id not in plan):
            if len(group) == GROUP:
                break
            if view.fit(device, *group, task):
                plan[task.id] = ts.Placement(device.address)
                group.append(task)
        for job in device.all_jobs:
            if job.task.id % GROUP != int(2 * view.now) % GROUP:
                plan[job.task.id] = ts.Placement(device.address)
            elif job.task.id % 3 and job.allowance_s:
                plan[job.task.id] = PutBack(device.address)
            elif job in device.jobs:
                plan[job.task.id] = ts.Placement(device.address, paused=True)
    return plan


class Campaign:
    """One lab under faults, and the record of what was done to each of its jobs.

    Attributes:
        forms: By name, how each job's work is run.
        runs: By name, each job's run.
        hits: By a job's name, how often it was "killed", "cancelled", "unkept", "unplanned" and so on.
        futures: By name, the future of each job that an executor has submitted.
        seconds: By its name, the time that each kind of fault has taken.
        waits_s: How long each call took to suspend a waiting job, or to cancel one during a fault.
        stopped_s: The longest that any process of a job was seen to be stopped by signal.
    """

    def __init__(self, folder: Path, seed: int) -> None:
        self.cores = min(2, len(os.sched_getaffinity(0)))
        devices = [f"cpu:{n}" for n in range(self.cores)]
        self.lab = ts.Lab(folder / "disk" / "lab", devices, max_jobs_per_device=GROUP)
        self.accounts, self.seconds = folder / "accounts", defaultdict[str, float](float)
        self.accounts.mkdir()
        self.futures: dict[str, Future[str]] = {}
        self._executor = self.lab.executor(name="call", workload="short", max_slowdown=3, priority=1)
        self.store, self.folder, self.random = Store(self.lab.path), folder, Random(seed)
        self.forms: dict[str, str] = {}
        self.runs: dict[str, ts.Run] = {}
        self.hits: dict[str, Counter[str]] = {}
        self.parents: dict[str, str] = {}
        self.waits_s: list[float] = []
        self.stopped_s = 0.0
        self._held: list[tuple[int, str]] = []  # Each job is here with the turn at which it was suspended.
        self._turn, self._over = 0, threading.Event()

    def carry_out(self, jobs: int, faults: Sequence[Callable[["Campaign"], None]], guarded_from: int) -> None:
        """Run the jobs under the faults until all have ended. The last faults meet the default policy."""
        self.lab.profile(ts.Job([*self._words("")[:2], "{out}/account"], workload="short"), progress=False)
        self.start_client()
        threading.Thread(target=self._watch_for_stops, daemon=True).start()
        try:
            self.run = self.lab.run([], take_turns)
            for self._turn, fault in enumerate(faults):
                if self._turn == guarded_from:
                    self.run = self.lab.run([])
                self.until(lambda: self._backlog() < BACKLOG, feed=False)
                # A tenth of the jobs is kept back, for the faults that find no job to meet.
                due = int(0.9 * jobs * self._turn / len(faults)) - len(self.forms)
                self.add([self.job() for _ in range(due)])
                time.sleep(self.random.random() * 0.2)
                began = time.monotonic()
                fault(self)
                self.seconds[fault.__name__] += time.monotonic() - began
                self._resume(self._turn - HELD_FOR_FAULTS)
                if self._turn % 50 == 49:
                    progress = f"{self._turn + 1} faults, {len(self.forms)} jobs"
                    print(f"     {self.folder.name}: {progress}", file=sys.stderr, flush=True)
            self._resume(len(faults))
            self.run = self.lab.run([], take_turns)
            self.add([self.job() for _ in range(jobs - len(self.forms))])
            while left := self.store.open_count():
                self.until(lambda left=left: self.store.open_count() < left, feed=False)
            self._executor.shutdown()
        finally:
            self._over.set()
            self.end_client()
            for run in self.lab.runs():
                run.cancel()

    def account(self, name: str) -> list[str]:
        """Return the lines that a job has written about itself."""
        return (self.accounts / name).read_text().splitlines() if (self.accounts / name).exists() else []

    def processes(self, word: str = "") -> list[tuple[psutil.Process, str]]:
        """List the lab's processes with this word in their command, each with its job's folder, if any."""
        found, lab = [], str(self.lab.path)
        for process in psutil.process_iter(["cmdline", "environ"]):
            words, mark = (
                process.info["cmdline"] or [],
                (process.info["environ"] or {}).get(FOLDER_VARIABLE, ""),
            )
            paths = [text for text in (mark, *words) if text.startswith(lab)]
            if paths and word in (*words, ""):
                found.append((process, paths[0] if paths[0].startswith(f"{lab}/jobs/") else ""))
        return found

    def of_jobs(self, word: str) -> list[tuple[psutil.Process, str]]:
        """List the processes of jobs, each with its job's name."""
        found = [(process, int(Path(path).name)) for process, path in self.processes(word) if path]
        return [(process, self.store.job_with_id(job).name) for process, job in found]

    def keepers(self) -> list[tuple[psutil.Process, str]]:
        """List the keepers. One that has just forked its job's process is passed over, as both look alike."""
        found = self.of_jobs("tensorshare.runtime.keeper.main")
        counts = Counter(name for _, name in found)
        return [(process, name) for process, name in found if counts[name] == 1]

    def workers(self) -> list[tuple[psutil.Process, str]]:
        """List the processes that do the jobs' work, each with its job's name."""
        return [(p, name) for p, name in self.of_jobs("") if f"start {p.pid}" in self.account(name)]

    def is_put_back(self, name: str) -> bool:
        row = self.store.job(self.runs[name].id, name)
        return bool(row and row.status.state == "queued" and row.status.on_device)

    def supervisor(self) -> psutil.Process | None:
        holder = (self.lab.path / "supervisor.lock").read_text()
        return next(
            (p for p, _ in self.processes("tensorshare.runtime.supervisor") if str(p.pid) == holder), None
        )

    def _watch_for_stops(self) -> None:
        since: dict[tuple[psutil.Process, float], float] = {}
        while not self._over.wait(0.5):
            now, stopped = time.monotonic(), []
            for process in (process for process, path in self.processes() if path and is_stopped(process)):
                with contextlib.suppress(psutil.Error):  # If it has run meanwhile, this is another stop.
                    stopped.append((process, sum(process.num_ctx_switches())))
            since = {key: since.get(key, now) for key in stopped}
            self.stopped_s = max([self.stopped_s, *(now - at for at in since.values())])

    def kill_one(self, candidates: list[tuple[psutil.Process, str]], hit: str) -> bool:
        for process, name in self.random.sample(candidates, min(1, len(candidates))):
            if sent(process, "kill"):
                self.hits[name][hit] += 1
                self.hits[name]["hit while put back"] += self.is_put_back(name)
                return True
        return False

    def _words(self, name: str) -> list[str]:
        return [sys.executable, faults_job.__file__, str(self.accounts / name)]

    def job(self, gated: bool = False, mark: str = "", **options: Any) -> ts.Job:
        """Return the next job. A `mark`, such as "{parent}", goes into its command and is not used."""
        number = len(self.forms)
        name, form, retries = f"job-{number}", FORMS[number % len(FORMS)], number % 2
        form = "script" if mark else form
        words = self._words(name) + ["gated"] * gated + [mark] * bool(mark)
        command = {
            "script": words,
            "function": functools.partial(faults_job.work, str(self.accounts / name), gated),
            "pipe": f"{shlex.join(words)} | cat",
            "sequence": f"{shlex.join(words)}; true",
        }[form]
        self.forms[name], self.hits[name] = form, Counter(retries=retries)
        return ts.Job(
            command, name, 3, None if gated else faults_job.STEPS, "short", retries=retries, **options
        )

    def add(self, jobs: list[ts.Job]) -> None:
        self.runs |= dict.fromkeys((job.name for job in jobs), self.run)
        if jobs:
            self.run.add(jobs)

    def start_gated(self) -> str:
        self.add([job := self.job(gated=True, priority=1)])
        self.until(lambda: self.account(job.name), feed=False)
        return job.name

    def suspend(self, name: str) -> None:
        try:
            self.run.suspend(name)
            self._held.append((self._turn, name))
            self.hits[name]["lines when held"] = len(self.account(name))
        finally:
            self.let_end(name)

    def _resume(self, turn: int) -> None:
        while self._held and self._held[0][0] <= turn:
            _, name = self._held.pop(0)
            self.hits[name]["ran while held"] = len(self.account(name)) - self.hits[name]["lines when held"]
            with contextlib.suppress(ts.InputError):  # It has ended, and the verdict says whether rightly.
                self.runs[name].resume(name)

    def folder_of(self, name: str) -> JobFolder:
        row = self.store.job(self.runs[name].id, name)
        assert row is not None
        return JobFolder.of(self.lab.path, row.id)

    def _backlog(self) -> int:
        return self.store.open_count() - len(self._held)

    def timed(self, call: Callable[[str], object], name: str) -> None:
        began = time.monotonic()
        call(name)
        self.waits_s.append(time.monotonic() - began)

    def start_client(self) -> None:
        self._client = subprocess.Popen(
            [sys.executable, "-c", CLIENT, self.lab.path], stderr=subprocess.DEVNULL
        )

    def end_client(self) -> None:
        self._client.kill()
        self._client.wait()

    def submit_future(self) -> None:
        name = f"call-{len(self.futures)}"
        self.forms[name], self.hits[name] = "function", Counter()
        self.futures[name] = self._executor.submit(faults_job.work, str(self.accounts / name))
        assert self._executor.run is not None
        self.runs[name] = self._executor.run

    def cancel(self, name: str) -> None:
        self.hits[name]["cancelled"] += 1
        self.timed(self.runs[name].cancel, name)

    def let_end(self, name: str) -> None:
        (self.accounts / f"{name}.go").touch()

    def until(self, find: Callable[[], Any], feed: bool = True) -> Any:
        """Return what `find` gives once that is true. With `feed`, keep some jobs running meanwhile."""
        give_up_at = time.monotonic() + PATIENCE_S
        while not (found := find()):
            if time.monotonic() > give_up_at:
                raise TimeoutError(f"The campaign has stood still for {PATIENCE_S} s, at fault {self._turn}.")
            if self._client.poll() is not None:  # It may have started while the package was missing.
                self.start_client()
            if feed and self._backlog() < 2:
                self.add([self.job(), self.job()])
            time.sleep(0.05)
        return found


def sent(process: psutil.Process | None, method: str) -> psutil.Process | None:
    """Kill, suspend or resume a process. Return it, or None if it has gone."""
    with contextlib.suppress(psutil.NoSuchProcess):
        if process and process.status() != psutil.STATUS_ZOMBIE:
            getattr(process, method)()
            return process
    return None


def is_stopped(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.status() == psutil.STATUS_STOPPED
    return False
