"""A child process for work that may hang. Ending it also ends every process that the work started."""

import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection

import psutil

# Supervisors, keepers and jobs leave the child's process tree, but they all inherit this variable.
MARK_VARIABLE = "TENSORSHARE_DOCTOR"
_GRACE_S = 3.0
_KILLING_S = 4.0
_POLL_S = 0.1
_ENDING = (signal.SIGINT, signal.SIGTERM, *([signal.SIGHUP] if hasattr(signal, "SIGHUP") else []))


class Child:
    """A process that sends back what `work` yields. A call into a stuck driver cannot be ended otherwise.

    Args:
        mark: A unique value for an environment variable, by which the child's descendants are found.
    """

    def __init__(self, work: Callable[[], Iterable[object]], mark: str) -> None:
        context, self._mark = multiprocessing.get_context("fork"), mark
        self._inbox, outbox = context.Pipe(duplex=False)
        self._process = context.Process(target=self._serve, args=(work, outbox), daemon=True)
        self._process.start()
        outbox.close()

    def _serve(self, work: Callable[[], Iterable[object]], outbox: Connection) -> None:
        os.setsid()  # Ctrl-C is for the parent, which ends things in order.
        self._inbox.close()
        os.environ[MARK_VARIABLE] = self._mark
        with suppress(BrokenPipeError):
            for message in work():
                outbox.send(message)
            outbox.send(None)

    def messages(self, deadline: float) -> Iterator[object]:
        """Yield what the child sends, until its work is done.

        Raises:
            TimeoutError: `time.monotonic()` has reached `deadline`.
            EOFError: The child has died.
        """
        while self._inbox.poll(max(0.0, deadline - time.monotonic())):
            if (message := self._inbox.recv()) is None:
                return
            yield message
        raise TimeoutError

    def end(self, ask_to_exit: Callable[[], object]) -> list[int]:
        """End the child and all that it started, and return the ids of any processes that survive that.

        Args:
            ask_to_exit: A function that asks the jobs to exit. They get a few seconds before they are killed.
        """
        self._process.kill()
        self._process.join(1.0)
        ask_to_exit()  # A job that exits between two steps has no work in flight.
        kill_at = time.monotonic() + _GRACE_S
        while (survivors := self._started()) and time.monotonic() < kill_at + _KILLING_S:
            for process in survivors if time.monotonic() > kill_at else ():
                with suppress(psutil.Error):
                    process.kill()
            time.sleep(_POLL_S)
        stuck = self._process.pid if self._process.is_alive() else None
        return [process.pid for process in survivors] + ([stuck] if stuck else [])

    def _started(self) -> list[psutil.Process]:
        found = psutil.process_iter(["environ"])
        return [p for p in found if (p.info["environ"] or {}).get(MARK_VARIABLE) == self._mark]


@contextmanager
def interrupted_once() -> Iterator[Callable[[], None]]:
    """Treat SIGTERM and a hang-up as Ctrl-C within the block, and ignore all three after the first arrives.

    The function that this yields starts ignoring them at once.
    """

    def ignore() -> None:
        for number in _ENDING:
            signal.signal(number, signal.SIG_IGN)

    def interrupt(*_: object) -> None:
        ignore()
        raise KeyboardInterrupt

    before = {number: signal.getsignal(number) for number in _ENDING}
    for number, handler in before.items():
        if handler != signal.SIG_IGN:  # A signal that is already ignored, as under nohup, remains so.
            signal.signal(number, interrupt)
    try:
        yield ignore
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
