"""The loop of `lab.optimize`. It keeps jobs waiting for the devices, and begins a trial for each that starts.

A waiting job has no trial yet, so all of them are alike, and the scheduler alone decides how many run.
"""

import functools
import math
import os
import pickle
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, cast

import optuna

from tensorshare.api.function_jobs import FunctionJobs, template_of
from tensorshare.api.handle import POLL_S
from tensorshare.api.results.outcomes import outcome
from tensorshare.api.run import Run, warner
from tensorshare.api.tuning import wire
from tensorshare.api.tuning.remote_trial import Link, TrialRunner, study_stand_in
from tensorshare.api.tuning.trial_thread import SharedStudy, TrialThread
from tensorshare.core.arguments import check_count, is_number
from tensorshare.core.errors import InputError
from tensorshare.core.functions import Function, plain
from tensorshare.core.job import Job
from tensorshare.core.progress import OnProgress
from tensorshare.core.records import ENDED, DeviceInfo
from tensorshare.hook._tensorshare_call import pickled
from tensorshare.runtime import agents
from tensorshare.runtime.agents import STUDY
from tensorshare.runtime.launches import launches_for, snapshot_for
from tensorshare.runtime.origins import origins_of
from tensorshare.runtime.store import Store

# A group can double at once, so as many jobs wait as run, and at least this many for each device.
_LEAST_WAITING = 4


def check_limits(n_trials: object, timeout: object) -> None:
    """Raise `InputError` unless each limit of a search is None, or a number of trials or seconds."""
    if n_trials is not None:
        check_count(least=0, n_trials=n_trials)
    if timeout is not None and not (is_number(timeout) and 0 <= timeout <= math.inf):
        raise InputError(f"timeout must be a number of seconds, or None, not {timeout!r}.")


def shared_study(study: object, catch: object, callbacks: object) -> SharedStudy:
    """Check these arguments, which are as for `study.optimize`. Raise `InputError` for one that is not."""
    if not isinstance(study, optuna.Study):
        raise InputError(f"study must come from optuna.create_study or optuna.load_study, not be {study!r}.")
    engine = getattr(getattr(study._storage, "_backend", study._storage), "engine", None)
    if type(getattr(engine, "pool", None)).__name__ == "SingletonThreadPool":
        raise InputError(
            "An SQLite database in memory serves only one thread, so it cannot hold trials that run at once. "
            "Create the study without storage, or with a file."
        )
    kinds = tuple(catch) if isinstance(catch, Iterable) else (catch,)
    if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
        raise InputError(f"catch takes classes of exception, such as (ValueError,), not {catch!r}.")
    given = list(callbacks) if isinstance(callbacks, Iterable) else []
    if not (callbacks is None or isinstance(callbacks, Iterable)) or not all(map(callable, given)):
        raise InputError(f"callbacks takes a list of functions of (study, trial), not {callbacks!r}.")
    return SharedStudy(study, kinds, given)


class TrialJobs:
    """Makes the jobs of a search, which are siblings. The objective and the code are those of this moment.

    Raises:
        InputError: The objective cannot be sent to a job, or no such job could start on `devices`.
    """

    def __init__(
        self,
        study: optuna.Study,
        objective: Callable[..., Any],
        options: Mapping[str, Any],
        devices: Sequence[DeviceInfo],
        lab: Path,
    ) -> None:
        if devices[0].cluster:
            raise InputError(
                "lab.optimize is for a lab of one machine. On a cluster, keep the study in a database, "
                "and submit calls of study.optimize to lab.executor()."
            )
        if not callable(objective):
            raise InputError(f"objective must be a function of a trial, not {objective!r}.")
        template = template_of(options, "lab.optimize")
        if template.workers > 1:
            raise InputError(f"A trial has one worker, not {template.workers}.")
        # An objective often names its study as a global, and a copy of that would silently go stale.
        vars(study)["__reduce_ex__"] = study_stand_in
        try:
            name = Function(objective, template.cwd).name  # This blames a fault on the objective's own parts.
            function = Function(TrialRunner(objective, name), template.cwd)
        finally:
            del vars(study)["__reduce_ex__"]
        self._maker = FunctionJobs(function, {"stops_early": True, **options})
        self.parameters = template.parameters or {}
        launches_for(
            sample := [self.job(0, "")], devices
        )  # A job that could never start leaves no run behind.
        self.snapshot, [self.origin] = snapshot_for(sample, devices, lab), origins_of(sample)

    def job(self, number: int, address: str, has_heir: bool = False) -> Job:
        """Return the job of this number, which finds its search at `address`."""
        name = f"{self._maker.prefix}-{number}"
        return self._maker.job(self._maker.function.call([Link(address, name, has_heir)], {}), name, {}, {})


class Search:
    """One call of `lab.optimize`, or the agent that takes its place.

    Args:
        parameters: The user's own parameters for every job.
        address: Where the jobs of a caller that has died look for it.
    """

    def __init__(
        self, run: Run, shared: SharedStudy, parameters: Mapping[str, Any], address: str | None = None
    ) -> None:
        self._store, self._run, self._shared, self._parameters = run._store, run, shared, parameters
        self._listener, self._has_heir = wire.Listener(address), False
        self._unnamed: list[Connection] = []  # The jobs behind these have yet to say their names.
        self._turned_away: list[Connection] = []  # These stay open, so that their jobs end as cancelled.
        self._open: dict[str, int | None] = {}  # By name, this has the id of each job that has yet to end.
        self._trials: dict[str, TrialThread] = {}  # By its job's name, this has each running trial.
        self._queued = self._finished = 0
        self._interrupted = False

    @contextmanager
    def with_heir(self) -> Iterator[None]:
        """Within the block, have an agent take over if this process dies, provided that the study is stored.

        Until then this process holds the agent's lock, so that the supervisor starts none.
        """
        store, study, number = self._store, self._shared.study, self._run.id
        data = None
        if not isinstance(study._storage, optuna.storages.InMemoryStorage):
            with suppress(Exception):  # A storage of the user's own may have no pickle.
                data = pickled((str(Path.cwd()), pickled(study), self._parameters, self._listener.address))
        if data is None or (lock := agents.lock(store.folder, number)) is None:
            yield
            return
        file = agents.folder_of(store.folder, number) / STUDY
        try:
            file.touch(0o600)  # The storage's address may hold a password.
            file.write_bytes(data)
            agents.request(store, number)
            self._has_heir = True
            yield
        finally:
            file.unlink(missing_ok=True)
            store.agents.remove(number)
            os.close(lock)

    def adopt(self) -> None:
        """Go on with the trials and the waiting jobs that a caller has left."""
        study = self._shared.study
        running = {
            trial.number: trial for trial in study.get_trials(False, (optuna.trial.TrialState.RUNNING,))
        }
        for row in self._run._handle.rows():
            number = row.options.get("parameters", {}).get("trial")
            if number in running:
                self._begin(row.name, optuna.Trial(study, running[number]._trial_id))
            if number in running or (number is None and row.status.state not in ENDED):
                self._open[row.name] = row.id

    def carry_out(
        self, jobs: TrialJobs | None, n_trials: int | None, timeout: float | None, report: OnProgress
    ) -> None:
        """Run trials until either limit is reached, or the study stops. However this ends, no job is left.

        Args:
            jobs: The maker of further jobs, or None to finish only those that have been queued.
        """
        shared, warn = self._shared, warner(self._run)
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        try:
            while True:
                if jobs and not shared.stopped:
                    self._top_up(jobs, math.inf if n_trials is None else n_trials)
                if not self._open:
                    break
                callers = self._callers()
                # Results go in first, so that the sampler of a new trial sees every trial that has ended.
                warn(self._settle())
                if time.monotonic() >= deadline:
                    shared.stopped = True
                for name, connection in callers:
                    if trial := self._trials.get(name) or (name in self._open and self._begin(name)):
                        trial.tell(connection)
                    elif name in self._open:
                        self._turned_away.append(connection)
                    else:  # Someone has retried a job whose trial is over.
                        connection.close()
                for name in filter(self._is_unwanted, self._open):
                    self._store.requests.cancel(self._run.id, name)
                report(self._finished, n_trials, f"{len(self._trials)} trials running")
        except BaseException:
            shared.stopped = self._interrupted = True
            self._run.cancel()
            self._settle()
            raise
        finally:
            self._close()
        if shared.errors:
            raise shared.errors[0]

    def _is_unwanted(self, name: str) -> bool:
        """Tell whether a job will get no trial, or has lost its own to an error in the study."""
        return self._trials[name].done.is_set() if name in self._trials else self._shared.stopped

    def _top_up(self, maker: TrialJobs, n_trials: float) -> None:
        """Queue more jobs once half of those that should wait have started, since each addition is slow."""
        if self._queued >= n_trials:
            return
        running = len({job.id for job in self._store.running()}.intersection(self._open.values()))
        waiting, wanted = len(self._open) - running, max(_LEAST_WAITING * len(self._run.devices), running)
        if waiting < wanted:
            numbers = range(self._queued, int(min(n_trials, self._queued + 2 * wanted - waiting)))
            jobs = [maker.job(number, self._listener.address, self._has_heir) for number in numbers]
            self._run._queue(jobs, snapshot=maker.snapshot, origin=maker.origin)
            self._open |= dict.fromkeys(job.name for job in jobs)
            self._queued += len(jobs)

    def _callers(self) -> list[tuple[str, Connection]]:
        """Wait a moment, and return the name and connection of each job that has just called."""
        callers = []
        for ready in wait([self._listener.socket, *self._unnamed], POLL_S):
            if ready is self._listener.socket:
                self._unnamed += filter(None, [self._listener.accept()])
                continue
            self._unnamed.remove(connection := cast(Connection, ready))
            with suppress(EOFError, OSError):  # The job has been killed.
                callers.append((wire.receive(connection), connection))
        return callers

    def _begin(self, name: str, adopted: optuna.Trial | None = None) -> TrialThread | None:
        """Begin the trial of a job, or go on with an adopted one. Return None if the search has stopped."""

        def on_sampled(number: int, sampled: Mapping[str, Any]) -> None:
            named = {"parameter.trial" if key == "trial" else key: plain(v) for key, v in sampled.items()}
            self._store.set_parameters(self._run.id, name, {"trial": number, **self._parameters, **named})

        if self._shared.stopped:
            return None
        trial = self._trials[name] = TrialThread(self._shared, on_sampled, adopted)
        trial.start()
        if not trial.began:
            self._trials.pop(name).close()
        return self._trials.get(name)

    def _settle(self) -> set[int]:
        """Give the study the result of each job that has ended, and return the ids of the others."""
        open_ids = self._run._handle.open_ids()
        for row in self._run._handle.take_ended(self._open, open_ids):
            name, cancelled = row.name, row.status.state == "cancelled"
            if cancelled and name not in self._trials:  # Someone has cancelled the run.
                self._shared.stopped = True
            # A job has no trial yet if it ended before it first used one.
            if trial := self._trials.get(name) or self._begin(name):
                ending = functools.partial(outcome, self._store.folder, row)
                trial.tell(_interrupt if cancelled and self._interrupted else ending)
                trial.close()
                del self._trials[name]
                self._finished += 1
        return open_ids

    def _close(self) -> None:
        """Fail the trials that still run, as they do after a second interrupt, and close every socket."""
        for trial in self._trials.values():
            with suppress(OSError):  # The interrupt came while this trial was being closed.
                trial.tell(_interrupt)
        self._listener.socket.close()
        for connection in (*self._unnamed, *self._turned_away):
            connection.close()
        for trial in self._trials.values():
            trial.close()


def take_over(store: Store, number: int, file: Path) -> None:
    """Finish the trials of a call of `lab.optimize` whose process has died. Its callbacks are not called."""
    folder, data, parameters, address = pickle.loads(file.read_bytes())
    os.chdir(folder)  # The storage may be a file that is named from there.
    sys.path.insert(0, folder)
    study = pickle.loads(data)
    study.sampler.reseed_rng()  # It is as it was at the start, and would sample the first trials again.
    search = Search(Run(store, number), SharedStudy(study, (Exception,), []), parameters, address)
    search.adopt()
    search.carry_out(None, None, None, lambda *_: None)
    file.unlink()


class _Interrupted(KeyboardInterrupt, Exception):
    """The end of an interrupted search's trial. Optuna 2 marks a trial as failed only for an `Exception`."""


def _interrupt() -> None:
    raise _Interrupted
