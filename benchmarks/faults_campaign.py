"""Feeds a lab with short jobs, and injects seeded faults into them and into tensorshare's own processes."""

import contextlib
import functools
import os
import shlex
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from random import Random
from typing import Any

import faults_job
import psutil

import tensorshare as ts
from tensorshare.core.scheduling import ClusterView, Plan
from tensorshare.hook._tensorshare_files import FOLDER_VARIABLE
from tensorshare.runtime.keeper.folder import JobFolder
from tensorshare.runtime.keeper.reports import StepReports
from tensorshare.runtime.store import Store

# These are the faults in a campaign of 500. Each is the method of `Campaign` with that name.
FAULTS = {
    "kill_the_client": 45,
    "kill_the_supervisor": 65,
    "stop_the_supervisor": 35,
    "stall_the_supervisor_and_cancel": 5,
    "hang_a_policy": 15,
    "kill_a_job": 55,
    "kill_a_keeper": 60,
    "kill_a_paused_jobs_keeper": 60,
    "kill_a_keeper_with_retries": 60,
    "kill_a_keeper_and_the_supervisor": 20,
    "suspend_a_job": 35,
    "suspend_a_job_and_kill_its_keeper": 20,
    "suspend_a_job_that_waits": 25,
}
# A shell's own exit code is lost with its keeper only in the "sequence".
FORMS = ("script", "function", "pipe", "script", "function", "pipe", "sequence")
GROUP, BACKLOG, HELD_FOR_FAULTS, PATIENCE_S = 4, 16, 3, 120
CLIENT = """import sys, time, tensorshare as ts
while not time.sleep(0.2):
    for run in ts.Lab(sys.argv[1], "cpu:0").runs():
        run.wait()"""


def take_turns(view: ClusterView) -> Plan:
    """Fill each device with a group, and pause its jobs in turn. The guard pauses no job this short."""
    plan = {}
    for device in view.devices:
        group = [job.task for job in device.jobs]
        for task in (task for task in view.waiting if task.id not in plan):
            if len(group) == GROUP:
                break
            if view.fit(device, *group, task):
                plan[task.id] = ts.Placement(device.address)
                group.append(task)
        for job in device.jobs:
            if job.task.id % GROUP == int(2 * view.now) % GROUP:
                plan[job.task.id] = ts.Placement(device.address, paused=True)
    return plan


class Hangs:
    """A policy that never answers. A stubborn one ignores the interrupt, so that the supervisor must exit."""

    deadline_s = 1

    def __init__(self, stubborn: bool) -> None:
        self.stubborn = stubborn

    def __call__(self, view: ClusterView) -> Plan:
        while True:
            with contextlib.suppress(BaseException if self.stubborn else Exception):
                time.sleep(60)


class Campaign:
    """One lab under faults, and the record of what was done to each of its jobs.

    Attributes:
        forms: By name, how each job's work is run.
        runs: By name, each job's run.
        hits: By a job's name, how often it was "killed", "cancelled", "unkept", "unplanned" and so on.
        waits_s: How long each call took to suspend a waiting job, or to cancel one during a stall.
        stopped_s: The longest that any process of a job was seen to be stopped by signal.
    """

    def __init__(self, folder: Path, seed: int) -> None:
        self.cores = min(2, len(os.sched_getaffinity(0)))
        self.lab = ts.Lab(folder / "lab", [f"cpu:{n}" for n in range(self.cores)], max_jobs_per_device=GROUP)
        self.store, self.folder, self._random = Store(self.lab.path), folder, Random(seed)
        self.forms: dict[str, str] = {}
        self.runs: dict[str, ts.Run] = {}
        self.hits: dict[str, Counter[str]] = {}
        self.parents: dict[str, str] = {}
        self.waits_s: list[float] = []
        self.stopped_s = 0.0
        self._held: list[tuple[int, str]] = []  # Each job is here with the turn at which it was suspended.
        self._turn, self._over = 0, threading.Event()

    def carry_out(self, jobs: int, faults: int) -> Counter[str]:
        """Run the jobs under the faults until all have ended, and return the count of each fault."""
        kinds = [kind for kind, count in FAULTS.items() for _ in range(-(-count * faults // 500))]
        self._random.shuffle(kinds)
        kinds = kinds[:faults]
        # The last fifth is under "tensorshare", where hardly a job is paused.
        guarded = [at for at, kind in enumerate(kinds) if "paused" not in kind][-(faults // 5) :]
        kinds = [kind for at, kind in enumerate(kinds) if at not in guarded] + [kinds[at] for at in guarded]
        self.lab.profile(ts.Job(self._words("profiled"), workload="short"), progress=False)
        self._client = self._start_client()
        threading.Thread(target=self._watch_for_stops, daemon=True).start()
        try:
            self._run = self.lab.run([], take_turns)
            for self._turn, kind in enumerate(kinds):
                if self._turn == faults - len(guarded):
                    self._run = self.lab.run([])
                self._until(lambda: self._backlog() < BACKLOG, feed=False)
                # A tenth of the jobs is kept back, for the faults that find no job to meet.
                self._add(
                    [self._job() for _ in range(int(0.9 * jobs * self._turn / faults) - len(self.forms))]
                )
                time.sleep(self._random.random() * 0.2)
                getattr(self, kind)()
                self._resume(self._turn - HELD_FOR_FAULTS)
                if self._turn % 50 == 49:
                    print(
                        f"     {self._turn + 1} faults, {len(self.forms)} jobs", file=sys.stderr, flush=True
                    )
            self._resume(faults)
            self._run = self.lab.run([], take_turns)
            self._add([self._job() for _ in range(jobs - len(self.forms))])
            while left := self.store.open_count():
                self._until(lambda left=left: self.store.open_count() < left, feed=False)
        finally:
            self._over.set()
            self._client.kill()
            self._client.wait()
            for run in self.lab.runs():
                run.cancel()
        return Counter(kinds)

    def kill_the_client(self) -> None:
        self._client.kill()
        self._client.wait()
        self._client = self._start_client()

    def kill_the_supervisor(self) -> None:
        self._until(lambda: _sent(self._supervisor(), "kill"))

    def stop_the_supervisor(self) -> None:
        supervisor = self._until(lambda: _sent(self._supervisor(), "suspend"))
        time.sleep(self._random.uniform(0.2, 3))
        _sent(supervisor, "resume")

    def stall_the_supervisor_and_cancel(self) -> None:
        name = self._start_gated()
        self._until(lambda: _sent(self._supervisor(), "suspend") and self._run.status().stalled, feed=False)
        self.hits[name]["cancelled"] += 1
        self._timed(self._run.cancel, name)

    def hang_a_policy(self) -> None:
        job = self._job(priority=1)
        self.hits[job.name]["unplanned"] += 1
        self.runs[job.name] = self.lab.run(job, Hangs(stubborn=self._random.random() < 0.3))

    def kill_a_job(self) -> None:
        def kill_one() -> bool:
            workers = [(p, n) for p, n in self._processes("") if f"start {p.pid}" in self.account(n)]
            return self._kill_one(workers, "killed")

        self._until(kill_one)

    def kill_a_keeper(self, chosen: Callable[[str], bool] = bool) -> None:
        self._until(lambda: self._kill_one([each for each in self._keepers() if chosen(each[1])], "unkept"))

    def kill_a_paused_jobs_keeper(self) -> None:
        by_signal = self._random.random() < 0.5

        def is_paused(name: str) -> bool:
            if by_signal:
                return any(each == name for _, each in self._stopped())
            return StepReports(self._folder_of(name).steps).read(False).standing_still

        self.kill_a_keeper(is_paused)

    def kill_a_keeper_with_retries(self) -> None:
        self.kill_a_keeper(lambda name: bool(self.hits[name]["retries"] and self.account(name)))

    def kill_a_keeper_and_the_supervisor(self) -> None:
        self.kill_a_keeper()
        self.kill_the_supervisor()

    def suspend_a_job(self) -> None:
        self._suspend(self._start_gated())

    def suspend_a_job_and_kill_its_keeper(self) -> None:
        name, delay_s = self._start_gated(), self._random.random() * 0.1
        keeper, folder = [each for each in self._keepers() if each[1] == name], self._folder_of(name)

        def ask() -> None:
            with contextlib.suppress(ts.InputError):  # The job had yet to save, and runs on.
                self._suspend(name)

        (asking := threading.Thread(target=ask)).start()
        while asking.is_alive() and not folder.leave.exists():
            time.sleep(0.002)
        time.sleep(delay_s)
        self._kill_one(keeper, "unkept")
        asking.join()

    def suspend_a_job_that_waits(self) -> None:
        parent = self._job(gated=True)
        self._add([parent, child := self._job(after=parent)])
        self.parents[child.name] = parent.name
        self._timed(self._suspend, child.name)
        (self.folder / f"{parent.name}.go").touch()

    def account(self, name: str) -> list[str]:
        """Return the lines that a job has written about itself."""
        return (self.folder / name).read_text().splitlines() if (self.folder / name).exists() else []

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

    def _processes(self, word: str) -> list[tuple[psutil.Process, str]]:
        """List the processes of jobs, each with its job's name."""
        found = [(process, int(Path(path).name)) for process, path in self.processes(word) if path]
        return [(process, self.store.job_with_id(job).name) for process, job in found]

    def _keepers(self) -> list[tuple[psutil.Process, str]]:
        """List the keepers. One that has just forked its job's process is passed over, as both look alike."""
        found = self._processes("tensorshare.runtime.keeper.main")
        counts = Counter(name for _, name in found)
        return [(process, name) for process, name in found if counts[name] == 1]

    def _stopped(self) -> list[tuple[psutil.Process, str]]:
        return [(process, name) for process, name in self._processes("") if _is_stopped(process)]

    def _supervisor(self) -> psutil.Process | None:
        holder = (self.lab.path / "supervisor.lock").read_text()
        return next(
            (p for p, _ in self.processes("tensorshare.runtime.supervisor") if str(p.pid) == holder), None
        )

    def _watch_for_stops(self) -> None:
        since: dict[tuple[psutil.Process, float], float] = {}
        while not self._over.wait(0.5):
            now, stopped = time.monotonic(), []
            for process in (process for process, path in self.processes() if path and _is_stopped(process)):
                with contextlib.suppress(psutil.Error):  # If it has run meanwhile, this is another stop.
                    stopped.append((process, sum(process.num_ctx_switches())))
            since = {key: since.get(key, now) for key in stopped}
            self.stopped_s = max([self.stopped_s, *(now - at for at in since.values())])

    def _kill_one(self, candidates: list[tuple[psutil.Process, str]], hit: str) -> bool:
        for process, name in self._random.sample(candidates, min(1, len(candidates))):
            if _sent(process, "kill"):
                self.hits[name][hit] += 1
                return True
        return False

    def _words(self, name: str) -> list[str]:
        return [sys.executable, faults_job.__file__, str(self.folder / name)]

    def _job(self, gated: bool = False, **options: Any) -> ts.Job:
        number = len(self.forms)
        name, form, retries = f"job-{number}", FORMS[number % len(FORMS)], number % 2
        words = self._words(name) + ["gated"] * gated
        command = {
            "script": words,
            "function": functools.partial(faults_job.work, str(self.folder / name), gated),
            "pipe": f"{shlex.join(words)} | cat",
            "sequence": f"{shlex.join(words)}; true",
        }[form]
        self.forms[name], self.hits[name] = form, Counter(retries=retries)
        return ts.Job(
            command, name, 3, None if gated else faults_job.STEPS, "short", retries=retries, **options
        )

    def _add(self, jobs: list[ts.Job]) -> None:
        self.runs |= dict.fromkeys((job.name for job in jobs), self._run)
        if jobs:
            self._run.add(jobs)

    def _start_gated(self) -> str:
        self._add([job := self._job(gated=True, priority=1)])
        self._until(lambda: self.account(job.name), feed=False)
        return job.name

    def _suspend(self, name: str) -> None:
        try:
            self._run.suspend(name)
            self._held.append((self._turn, name))
            self.hits[name]["lines when held"] = len(self.account(name))
        finally:
            (self.folder / f"{name}.go").touch()

    def _resume(self, turn: int) -> None:
        while self._held and self._held[0][0] <= turn:
            _, name = self._held.pop(0)
            self.hits[name]["ran while held"] = len(self.account(name)) - self.hits[name]["lines when held"]
            with contextlib.suppress(ts.InputError):  # It has ended, and the verdict says whether rightly.
                self.runs[name].resume(name)

    def _folder_of(self, name: str) -> JobFolder:
        row = self.store.job(self.runs[name].id, name)
        assert row is not None
        return JobFolder.of(self.lab.path, row.id)

    def _backlog(self) -> int:
        return self.store.open_count() - len(self._held)

    def _timed(self, call: Callable[[str], object], name: str) -> None:
        began = time.monotonic()
        call(name)
        self.waits_s.append(time.monotonic() - began)

    def _start_client(self) -> subprocess.Popen[bytes]:
        return subprocess.Popen([sys.executable, "-c", CLIENT, self.lab.path], stderr=subprocess.DEVNULL)

    def _until(self, find: Callable[[], Any], feed: bool = True) -> Any:
        """Return what `find` gives once that is true. With `feed`, keep some jobs running meanwhile."""
        give_up_at = time.monotonic() + PATIENCE_S
        while not (found := find()):
            if time.monotonic() > give_up_at:
                raise TimeoutError(f"The campaign has stood still for {PATIENCE_S} s, at fault {self._turn}.")
            if self._client.poll() is not None:  # A client gives up on a supervisor that keeps dying.
                self._client = self._start_client()
            if feed and self._backlog() < 2:
                self._add([self._job(), self._job()])
            time.sleep(0.05)
        return found


def _sent(process: psutil.Process | None, method: str) -> psutil.Process | None:
    """Kill, suspend or resume a process. Return it, or None if it has gone."""
    with contextlib.suppress(psutil.NoSuchProcess):
        if process and process.status() != psutil.STATUS_ZOMBIE:
            getattr(process, method)()
            return process
    return None


def _is_stopped(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.status() == psutil.STATUS_STOPPED
    return False
