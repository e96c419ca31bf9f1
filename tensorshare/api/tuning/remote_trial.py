"""What runs in a trial's job: the user's objective, with a stand-in for the trial that the caller has."""

import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import optuna

from tensorshare.api.tuning import wire
from tensorshare.core.errors import TensorShareError
from tensorshare.hook import _tensorshare_metrics as metrics

_MOST_TRIES, _RETRY_S = 600, 0.1  # An agent has this long to take over.

_Path = tuple[str, ...]


class Link(NamedTuple):
    """The address at which a search listens, and the name by which it knows one job.

    Attributes:
        has_heir: True if an agent will listen there should the search's own process die.
    """

    address: str
    job: str
    has_heir: bool = False


class _Client:
    """One process's connection to the search. The trial begins, and is sampled, only with its first use."""

    def __init__(self, link: Link) -> None:
        self._link, self._lock = link, threading.Lock()
        self._connection: Connection | None = None
        self._staying: set[_Path] = set()  # These attributes are known to be methods or studies.

    def ask(self, request: wire.Request) -> Any:
        """Return the answer to a request, or raise the error that it raised in the caller's process."""
        if request.arguments is None and request.path in self._staying:
            return _Remote(self._link, request.path)
        with self._lock:
            reply = self._exchange(request)
        if reply.error is not None:
            raise reply.error
        if reply.stays:
            self._staying.add(request.path)
            return _Remote(self._link, request.path)
        return reply.value

    def _exchange(self, request: wire.Request) -> wire.Reply:
        for _ in range(_MOST_TRIES if self._link.has_heir else 1):
            # After an interrupted exchange, the next reply on that connection would be the wrong one.
            connection, self._connection = self._connection, None
            try:
                if connection is None:
                    wire.send(connection := wire.connect(self._link.address), self._link.job)
                wire.send(connection, request)
                reply: wire.Reply = wire.receive(connection)
            except (ConnectionError, EOFError):
                time.sleep(_RETRY_S)
            else:
                self._connection = connection
                return reply
        raise TensorShareError(
            "This trial has lost its study: the call of lab.optimize, or its process, has ended."
        )


_clients: dict[tuple[int, Link], _Client] = {}  # A forked process needs a connection of its own.
_own_link: list[Link] = []  # This has the link of the job that this process runs.


def _ask(link: Link, request: wire.Request) -> Any:
    return _clients.setdefault((os.getpid(), link), _Client(link)).ask(request)


class _Remote:
    """A stand-in for a method or a study in the caller's process. A link of None means this job's own."""

    def __init__(self, link: Link | None, path: _Path) -> None:
        self._remote_link, self._remote_path = link, path

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return _ask(self._remote_link or _own_link[0], wire.Request((*self._remote_path, name)))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _ask(self._remote_link or _own_link[0], wire.Request(self._remote_path, (args, kwargs)))

    def __reduce__(self) -> Any:
        return _Remote, (self._remote_link or _own_link[0], self._remote_path)


def study_stand_in(_protocol: object) -> Any:
    """Return what a study's `__reduce_ex__` must, for a job to get the caller's study and not a copy."""
    return _Remote, (None, ("study",))


class RemoteTrial(optuna.Trial):
    """The trial that an objective gets. Every attribute and method is that of the caller's real trial."""

    def __init__(self, link: Link) -> None:
        self._link = link

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("__") or name == "report" or name in object.__getattribute__(self, "__dict__"):
            return object.__getattribute__(self, name)
        return _ask(self._link, wire.Request((name,)))

    def __reduce__(self) -> Any:
        return RemoteTrial, (self._link,)

    def report(self, value: float, step: int) -> None:
        """Report an intermediate value to the study, and record it as the job's metric "reported"."""
        with suppress(TypeError, ValueError):  # Optuna has its own words for what is not a number.
            value, step = float(_detached(value)), int(step)
        _ask(self._link, wire.Request(("report",), ((value, step), {})))
        metrics.log(reported=value, step=step)


class TrialRunner:
    """The function of a trial's job. Being pruned is no failure, so `TrialPruned` is returned, not raised."""

    def __init__(self, objective: Callable[[optuna.Trial], Any], name: str) -> None:
        self.objective, self.__name__ = objective, name

    def __call__(self, link: Link) -> Any:
        _own_link[:] = [link]
        try:
            value = self.objective(RemoteTrial(link))
        except optuna.TrialPruned as pruned:
            metrics.append(metrics.RETURNED, {"pruned": True})
            return optuna.TrialPruned(str(pruned))
        metrics.append(metrics.RETURNED, {"pruned": False})
        if isinstance(value, Sequence) and not isinstance(value, str | bytes):
            value = list(map(_plain, value))
            numbers = {f"result.{at}": each for at, each in enumerate(value) if isinstance(each, int | float)}
            metrics.append(metrics.RETURNED, numbers)
        return _plain(value)


def _detached(value: Any) -> Any:
    return value.detach() if hasattr(value, "detach") else value


def _plain(value: Any) -> Any:
    """Return a tensor of one element as a number, so that the caller need not import torch to read it."""
    number = metrics.scalar(value) if hasattr(value, "item") else None
    return value if number is None else number
