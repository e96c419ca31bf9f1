"""The caller's side of one trial: a thread in which `study.optimize` waits for the trial's job."""

import functools
import inspect
import pickle
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, Pipe, wait
from queue import SimpleQueue
from typing import Any, cast

import optuna

from tensorshare.api.tuning import wire
from tensorshare.core.errors import TensorShareError
from tensorshare.core.pickling import unpacked
from tensorshare.hook._tensorshare_call import pickled

Callback = Callable[[optuna.Study, optuna.trial.FrozenTrial], object]
Ending = Callable[[], Any]  # It returns what the objective returned, or raises what it raised.
_STAYING = (optuna.Study, optuna.storages.BaseStorage)


@dataclass
class SharedStudy:
    """A study, and what the threads of its trials have in common.

    Attributes:
        lock: Only the thread that holds this runs Optuna, so samplers and callbacks need not be thread-safe.
        stopped: True once no more trials are to begin.
        errors: What `study.optimize` has raised, earliest first.
    """

    study: optuna.Study
    catch: tuple[type[Exception], ...]
    callbacks: Sequence[Callback]
    lock: threading.Lock = field(default_factory=threading.Lock)
    stopped: bool = False
    errors: list[BaseException] = field(default_factory=list)

    def note_stop(self) -> None:
        """Remember a call of `study.stop`, since the next trial's `study.optimize` would forget it."""
        self.stopped |= self.study._stop_flag


class TrialThread:
    """Answers the requests of one job until it has ended, as the objective of a real trial.

    Optuna's own loop thus asks and tells, logs, sends heartbeats and calls the callbacks. A job that is
    started again, or that forks, connects once more and goes on with the same trial.

    Args:
        on_sampled: A function that is given the trial's number and parameters whenever those change.
        adopted: A running trial to go on with, in place of a new one.

    Attributes:
        began: True once the study has been asked for the trial, which it never is if the search has stopped.
        done: An event that is set once the thread has nothing more to do.
    """

    def __init__(
        self,
        shared: SharedStudy,
        on_sampled: Callable[[int, dict[str, Any]], None],
        adopted: optuna.Trial | None = None,
    ) -> None:
        self._shared, self._on_sampled, self._adopted = shared, on_sampled, adopted
        self._news: SimpleQueue[Connection | Ending] = SimpleQueue()
        self._bell, self._ringer = Pipe(duplex=False)  # A message on this pipe says that there is news.
        self._connections: list[Connection] = []
        self._decided, self.done = threading.Event(), threading.Event()
        self.began = False

    def start(self) -> None:
        """Begin the trial unless the search has stopped, and return once `began` says which."""
        threading.Thread(target=self._run, name="tensorshare-trial").start()
        self._decided.wait()

    def tell(self, news: Connection | Ending) -> None:
        """Hand over a new connection of the job's, or say how the job has ended."""
        self._news.put(news)
        self._ringer.send_bytes(b"")

    def close(self) -> None:
        """Wait until the study has the trial's result, which `tell` must have been given."""
        if self.began:
            self.done.wait()
        for connection in (*self._connections, self._bell, self._ringer):
            connection.close()

    def _run(self) -> None:
        shared = self._shared
        with shared.lock:
            self.began = not shared.stopped
            self._decided.set()
            try:
                if self.began:
                    callbacks = cast(Any, shared.callbacks)
                    if self._adopted:  # Optuna's loop gets its trial from this method.
                        vars(shared.study)["ask"] = lambda: self._adopted
                    shared.study.optimize(self._serve, 1, catch=shared.catch, callbacks=callbacks)
                    shared.note_stop()
            except BaseException as error:
                shared.errors.append(error)
                shared.stopped = True
            finally:
                self.done.set()

    def _serve(self, trial: optuna.Trial) -> Any:
        vars(self._shared.study).pop("ask", None)
        self._on_sampled(trial.number, trial.params if self._adopted else {})
        sampled = 0
        while True:
            with self._unlocked():
                received = self._receive()
            if not isinstance(received, tuple):
                value = received()
                self._on_sampled(trial.number, trial.params)
                if isinstance(value, optuna.TrialPruned):
                    raise value
                return value
            connection, request = received
            reply = _answer(trial, request)
            self._shared.note_stop()
            with self._unlocked(), suppress(OSError):
                connection.send_bytes(reply)
            if len(params := trial.params) != sampled:
                sampled = len(params)
                self._on_sampled(trial.number, params)

    def _receive(self) -> tuple[Connection, bytes] | Ending:
        """Wait for the job's next request, or for its end."""
        while True:
            for ready in cast(list[Connection], wait([self._bell, *self._connections])):
                if ready is self._bell:
                    ready.recv_bytes()
                    if not isinstance(news := self._news.get(), Connection):
                        return news
                    self._connections.append(news)
                    continue
                try:
                    return ready, ready.recv_bytes()
                except (EOFError, OSError):
                    self._connections.remove(ready)
                    ready.close()

    @contextmanager
    def _unlocked(self) -> Iterator[None]:
        """Let other trials' threads run Optuna, whose releases before 3 have a lock against that."""
        locks = [*filter(None, [getattr(self._shared.study, "_optimize_lock", None)]), self._shared.lock]
        for lock in locks:
            lock.release()
        try:
            yield
        finally:
            for lock in reversed(locks):
                lock.acquire()


def _answer(trial: optuna.Trial, data: bytes) -> bytes:
    """Carry out a pickled request, and return the pickled reply. An error goes back to the objective."""
    try:
        request: wire.Request = unpacked(data)
        found: Any = functools.reduce(getattr, request.path, trial)
        if request.arguments is not None:
            return pickled(wire.Reply(found(*request.arguments[0], **request.arguments[1])))
        stays = inspect.ismethod(found) or isinstance(found, _STAYING)
        return pickled(wire.Reply(stays=True) if stays else wire.Reply(found))
    except Exception as error:
        with suppress(Exception):
            pickle.loads(reply := pickled(wire.Reply(error=error)))
            return reply
        return pickled(wire.Reply(error=TensorShareError(f"The study raised {error!r}")))
