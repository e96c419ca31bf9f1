"""Holds a user's policy to a deadline, since it runs inside the supervisor."""

import faulthandler
import os
import re
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import FrameType
from typing import TypeVar

from tensorshare.core.errors import PolicyError
from tensorshare.core.scheduling import ClusterView, Plan, Policy
from tensorshare.runtime import control
from tensorshare.runtime.heartbeat import Heartbeat
from tensorshare.runtime.store.pickles import unpickle
from tensorshare.scheduling.policies.custom import Custom

LOADING_S = 60.0  # Loading a policy may import large libraries.
GRACE_S = 3.0  # A policy has this long to give way to the interrupt, before the supervisor exits.
TRACE = "policy.trace"
_LONGEST_S = 1e6  # The timers take no number that is much larger.
_EXPIRED = "Timeout"  # faulthandler begins its dump with this word.
# This shell line waits until its input closes, which is when the supervisor has gone.
_REVIVE = f'read -r _; grep -qs ^{_EXPIRED} "$0" && exec "$@"'

Result = TypeVar("Result")


class _Overrun(BaseException):
    """The interrupt of a policy that is past its deadline. `except Exception` does not catch it."""


class Deadlines:
    """Loads users' policies, and gives up on one that takes too long.

    A signal interrupts the policy. If it ignores that, as native code does, faulthandler's watchdog ends the
    supervisor. The next one starts at once, and reads in the file `TRACE` which policy to leave out.
    """

    def __init__(self, lab: Path, heartbeat: Heartbeat) -> None:
        self._lab, self._heartbeat = lab, heartbeat
        self._trace: int | None = None
        self._reviver: subprocess.Popen[bytes] | None = None
        self._given_up: dict[int, str] = {}  # By run, this has why the last supervisor had to exit.
        with suppress(OSError):
            text = (lab / TRACE).read_text(errors="replace")
            if found := re.match(rf"(\d+) (.*)\n{_EXPIRED}", text):
                self._given_up[int(found[1])] = found[2]
                print(text, file=sys.stderr, flush=True)
            (lab / TRACE).unlink()

    def load(self, run: int, pickled: bytes) -> Policy:
        """Return a run's own policy under its deadline, or raise PolicyError if it cannot be used."""
        if error := self._given_up.pop(run, None):
            raise PolicyError(error)
        if self._trace is None:
            with suppress(OSError):
                self._prepare_exit()
        error = f"The policy took over {LOADING_S:g} s to load."
        policy = self._call(run, LOADING_S, error, partial(_unpacked, pickled))
        error = (
            f"The policy {policy.name} took over {policy.deadline_s:g} s to decide. "
            "If it needs longer, give it an attribute deadline_s."
        )
        return _Limited(lambda view: self._call(run, policy.deadline_s, error, partial(policy.decide, view)))

    def _prepare_exit(self) -> None:
        self._trace = os.open(self._lab / TRACE, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        revive = [sys.executable, "-m", control.__name__, str(self._lab)]
        self._reviver = subprocess.Popen(
            ["/bin/sh", "-c", _REVIVE, self._lab / TRACE, *revive], stdin=subprocess.PIPE
        )

    def _call(self, run: int, seconds: float, error: str, work: Callable[[], Result]) -> Result:
        """Return the result of `work`, or raise a PolicyError that says `error` if it takes too long."""
        where: list[str] = []

        def interrupt(_: int, frame: FrameType | None) -> None:
            where.append(f" It was in {frame.f_code.co_name}, line {frame.f_lineno}." if frame else "")
            raise _Overrun

        self._heartbeat.beat(f"in the policy of run {run}, which has {seconds:g} s to answer")
        seconds = min(seconds, _LONGEST_S)
        if self._trace is not None:
            with suppress(OSError):
                os.ftruncate(self._trace, 0)
                os.write(self._trace, f"{run} {' '.join(error.split())}\n".encode())
                faulthandler.dump_traceback_later(seconds + GRACE_S, file=self._trace, exit=True)
        signal.signal(signal.SIGALRM, interrupt)
        try:
            try:
                signal.setitimer(signal.ITIMER_REAL, seconds)
                result = work()
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)
        except _Overrun:
            raise PolicyError(error + where[0]) from None
        finally:
            faulthandler.cancel_dump_traceback_later()
            self._heartbeat.beat()
        if where:  # The policy caught the interrupt, and would stall the lab again at every tick.
            raise PolicyError(error + where[0])
        return result


def _unpacked(pickled: bytes) -> Custom:
    try:
        return Custom(unpickle(pickled))
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise PolicyError(f"The supervisor cannot load the policy: {cause}") from error


@dataclass(frozen=True)
class _Limited:
    """A user's policy whose every decision has a deadline."""

    _decide: Callable[[ClusterView], Plan]

    def decide(self, view: ClusterView) -> Plan:
        """Return the policy's plan, or raise PolicyError if that takes too long."""
        return self._decide(view)
