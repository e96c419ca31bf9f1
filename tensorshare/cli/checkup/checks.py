"""Checks of what tensorshare reported of each trial job against that job's own account. They run nothing."""

import json
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from tensorshare.cli.findings import Finding
from tensorshare.core.records import DeviceInfo, Status
from tensorshare.runtime.mps.attachment import UNATTACHED
from tensorshare.scheduling.engine.profiler import WARM_UP_S

TIME_TOLERANCE = 0.25  # A step time or a slowdown may be off by this part.
BUSY_TOLERANCE = 0.2
PAUSE_TOLERANCE_S = 1.5
LIMIT_TOLERANCE = 0.05
MOST_CONTEXT_MIB = 1500  # A CUDA context and its libraries take memory that torch does not count.
_MOST_NOISE = 0.45  # This keeps a step time that is off by a factor of two a fault.
_STILL_S = 0.25
_LEAST_SOLO_STEPS = 20
_NOISE = "Other work on the machine can cause this. Try again when it is quiet."

Row = Mapping[str, Any]


class Step(NamedTuple):
    """One training step, as the trial job timed it.

    Attributes:
        ended_at: When the step ended, on the machine's monotonic clock.
        busy_s: For how long the step kept the device busy.
    """

    ended_at: float
    busy_s: float
    epoch: int


@dataclass(frozen=True)
class Account:
    """A trial job's own figures, as `trial_script.py` writes them.

    Attributes:
        about: The job's versions of Python, torch and CUDA.
        cards: The UUID of each card that torch sees. It is empty in releases of torch that give none.
        unified: True if the card has no memory of its own, and uses the host's.
        load: The matrix width, and the number of matrix products in a step.
        pids: The ids of the main process, and then of each loader worker.
        resident_mib: The resident memory of each process in `pids`.
        reserved_mib: The peak of torch's CUDA allocator, or None on a CPU core.
        granted_mib: The size of the last allocation that succeeded.
        refused_mib: The size of the allocation that failed.
    """

    steps: Sequence[Step] = ()
    about: str = ""
    cores: Sequence[int] = ()
    cards: Sequence[str] = ()
    unified: bool = False
    load: Sequence[int] = ()
    validations: int = 0
    pids: Sequence[int] = ()
    resident_mib: Sequence[float] = ()
    reserved_mib: float | None = None
    granted_mib: int = 0
    refused_mib: int = 0

    @classmethod
    def read(cls, path: Path) -> "Account":
        """Read the account that a job has written so far. A missing file gives an empty account."""
        figures: dict[str, Any] = {}
        steps = []
        # The last line is dropped, because the job may not have finished writing it.
        for line in path.read_text().split("\n")[:-1] if path.exists() else ():
            figures |= json.loads(line)
            if "step" in figures:
                steps.append(Step(*figures.pop("step")))
        return cls(steps, **figures)

    @property
    def ends(self) -> list[float]:
        """The time at which each step ended."""
        return [step.ended_at for step in self.steps]

    @property
    def step_s(self) -> float:
        """The mean step time, without the breaks between epochs."""
        return statistics.fmean(
            b.ended_at - a.ended_at for a, b in pairwise(self.steps) if a.epoch == b.epoch
        )

    @property
    def pace_s(self) -> float:
        """The mean step time, including every break and pause."""
        return (self.steps[-1].ended_at - self.steps[0].ended_at) / (len(self.steps) - 1)

    def profiled(self, count: int | None) -> "Account":
        """Keep only the steps that a profile of `count` steps rests on, as the machine's speed may drift."""
        warm = [step for step in self.steps if step.ended_at >= self.steps[0].ended_at + WARM_UP_S]
        return replace(self, steps=warm[: count + 1]) if count and 2 < count < len(warm) else self

    def standstills(self, since: float, until: float) -> list[tuple[float, float]]:
        """Return the stretches of that period in which the job stood still for longer than a step takes."""
        inside = [at for at in self.ends if since < at < until]
        return [
            (began, ended) for began, ended in pairwise([since, *inside, until]) if ended - began > _STILL_S
        ]


class Outcome(NamedTuple):
    """What tensorshare reports of one job, and the job's own account."""

    name: str
    status: Status
    own: Account

    @property
    def ending(self) -> str:
        """The job's state, and the first and last lines of its error."""
        lines = self.status.error.strip().splitlines()
        error = " ".join([*lines[:1], *lines[1:][-1:]])
        return f"{self.name}: {self.status.state}" + (f", {error}" if error else "")


def _judged(check: str, passed: bool, detail: str) -> Finding:
    return Finding(check, "ok" if passed else "fault", detail)


def loaders(job: Outcome, epochs: int) -> Finding:
    """Check that the job ended well, with loader workers and a validation pass in every epoch."""
    workers = max(0, len(job.own.pids) - 1)
    detail = f"{job.own.validations} of {epochs} epochs were validated, with {workers} loader workers"
    if job.status.state != "done":
        fix = "If the workers lack shared memory, make room in /dev/shm. In Docker, raise --shm-size."
        return Finding("loaders", "fault", f"{detail}; {job.ending}", fix)
    return _judged("loaders", job.own.validations == epochs and workers > 0, detail)


def placement(own: Account, booked: DeviceInfo) -> Finding:
    """Check that the job saw the core or card that was booked for it, and no other."""
    if booked.core is not None:
        detail = f"core {booked.core} was booked, and the job had cores {list(own.cores)}"
        detail += f" and {len(own.cards)} GPUs" if own.cards else ""
        return _judged("placement", list(own.cores) == [booked.core] and not own.cards, detail)
    if len(own.cards) != 1:
        return _judged("placement", False, f"one card was booked, and the job saw {len(own.cards)}")
    if not own.cards[0] or booked.address.startswith("MIG-"):
        return Finding("placement", "warning", "the job saw one card, but torch cannot tell which it is")
    seen = f"GPU-{own.cards[0].removeprefix('GPU-')}"
    return _judged(
        "placement", seen == booked.address, f"{booked.address} was booked, and the job had {seen}"
    )


def step_count(job: Outcome) -> Finding:
    """Check that tensorshare counted exactly as many steps as the job took."""
    counted, taken = job.status.steps_done, len(job.own.steps)
    return _judged("step count", counted == taken > 0, f"{counted} reported, {taken} by the job's own count")


def step_time(profile: Row, own: Account) -> Finding:
    """Check the profile's step time against the job's own clock.

    A profile leaves out the break between two epochs only if it is long, so the job's step time is
    accepted with or without the breaks.
    """
    reported_s = profile.get("step_s")
    if not reported_s:
        return Finding(
            "step time", "fault", f"none reported, {1000 * own.step_s:.1f} ms by the job's own clock"
        )
    own_s = min(own.step_s, own.pace_s, key=lambda seconds: abs(seconds - reported_s))
    detail = f"{1000 * reported_s:.1f} ms reported, {1000 * own_s:.1f} ms by the job's own clock"
    error = abs(reported_s / own_s - 1)
    if TIME_TOLERANCE < error < _MOST_NOISE:
        return Finding("step time", "warning", detail, _NOISE)
    return _judged("step time", error <= TIME_TOLERANCE, detail)


def attachment(job: Outcome) -> Finding:
    """Check that a job under MPS was found among the daemon's clients."""
    if job.status.doubt == UNATTACHED.reason:
        return Finding("MPS", "fault", "the job was not found among the daemon's clients", "Leave mps out.")
    return Finding("MPS", "ok", "the job was a client of the private daemon")


def busy_share(profile: Row, own: Account, under_mps: bool) -> Finding:
    """Check the profile's busy share against the job's own timing.

    A wrong share only misleads the first prediction for a pair, so it is a warning and not a fault.
    """
    share = statistics.median(step.busy_s for step in own.steps) / own.step_s
    reported, by_job = profile.get("busy_share"), f"{share:.0%} by the job's own timing"
    if reported is None:
        return Finding("busy share", "warning", f"none reported, {by_job}")
    detail = f"{reported:.0%} reported, {by_job}"
    # Under MPS the figure may be the SMs' activity, which is rightly far lower for a job that fills few.
    if (reported - share if under_mps else abs(reported - share)) > BUSY_TOLERANCE:
        return Finding("busy share", "warning", detail, _NOISE)
    return Finding("busy share", "ok", detail)


def memory(profile: Row, own: Account) -> Finding:
    """Check that the profile's peak memory lies in the range that the job's own figures allow."""
    reported, resident = profile.get("peak_memory_mib"), sum(own.resident_mib)
    if own.reserved_mib is None:  # Workers share pages with the main process, so the sum is an upper bound.
        least, most = 0.8 * own.resident_mib[0], 1.25 * resident
        by_job = f"{own.resident_mib[0]:,.0f} MiB resident in the job, and {resident:,.0f} with its workers"
    else:
        least, most = own.reserved_mib, own.reserved_mib + MOST_CONTEXT_MIB + 1.25 * resident * own.unified
        by_job = f"{own.reserved_mib:,.0f} MiB by torch's count, which leaves out the CUDA context"
    if reported is None:
        return Finding("memory", "fault", f"none reported, {by_job}")
    return _judged("memory", least <= reported <= most, f"{reported:,.0f} MiB reported, {by_job}")


def sharing(first: Outcome, second: Outcome) -> Finding:
    """Check that two jobs overlapped, were reported as partners, and had their steps counted exactly."""
    pair = (first, second)
    if failed := [job.ending for job in pair if job.status.state != "done" or not job.own.steps]:
        return Finding("sharing", "fault", "; ".join(failed))
    overlap_s = min(job.own.ends[-1] for job in pair) - max(job.own.ends[0] for job in pair)
    counted, taken = [job.status.steps_done for job in pair], [len(job.own.steps) for job in pair]
    partners = all(b.name in a.status.partners for a, b in (pair, pair[::-1]))
    detail = (
        f"two jobs overlapped for {max(0.0, overlap_s):.1f} s; {counted[0]} and {counted[1]} steps reported, "
        f"{taken[0]} and {taken[1]} by their own counts"
    )
    detail += "" if partners else "; they were not reported as partners"
    return _judged("sharing", overlap_s > 0 and counted == taken and partners, detail)


def pause(job: Outcome, partner: Outcome, since: float, until: float) -> Finding:
    """Check that a job that was paused from `since` to `until` stood still, while its partner went on."""
    asked_s, reported_s, ends = until - since, job.status.paused_s, job.own.ends
    still_s = max((b - a for a, b in pairwise(ends) if a < until and b > since), default=0.0)
    detail = f"{asked_s:.1f} s asked for, {reported_s:.1f} s reported"
    if not ends or ends[-1] < until:
        return Finding("pause", "fault", f"{detail}, and the job took no step afterwards")
    detail += f", {still_s:.1f} s by the job's own clock"
    if any(ended - began > asked_s / 2 for began, ended in partner.own.standstills(since, until)):
        return Finding("pause", "fault", f"{detail}; its partner stood still too")
    agreed = all(abs(still_s - seconds) <= PAUSE_TOLERANCE_S for seconds in (asked_s, reported_s))
    return _judged("pause", agreed, detail)


def throttling(job: Outcome, partner: Outcome, limit: float, solo_step_s: float) -> Finding:
    """Check that the guard held `job` to its limit by pausing `partner`.

    Args:
        solo_step_s: The step time in the first trial, where a job ran alone.
    """
    if job.status.state != "done" or len(job.own.steps) < 2:
        return Finding("throttling", "fault", job.ending)
    since, *_, until = job.own.ends
    if not any(at < until for at in partner.own.ends):
        return Finding("throttling", "warning", "not tried: the two jobs never took steps together", _NOISE)
    standstills = partner.own.standstills(max(since, partner.own.ends[0]), until)
    still_s = sum(ended - began for began, ended in standstills)
    # Steps that the job took while its partner stood still are a fresher measure of its speed alone.
    solo = [b - a for a, b in pairwise(job.own.ends) if any(x <= a and b <= y for x, y in standstills)]
    slowdown = job.own.pace_s / (statistics.fmean(solo) if len(solo) >= _LEAST_SOLO_STEPS else solo_step_s)
    reported = job.status.slowdown
    detail = (
        f"under a limit of {limit:.2f}x, {f'{reported:.2f}x' if reported else 'no slowdown'} reported, "
        f"{slowdown:.2f}x by the job's own clock; its partner stood still for {still_s:.1f} s"
    )
    over = slowdown > limit + LIMIT_TOLERANCE
    if not reported or (over and not still_s):
        return Finding("throttling", "fault", detail)
    if over or abs(reported / slowdown - 1) > TIME_TOLERANCE:
        return Finding("throttling", "warning", detail, _NOISE)
    return Finding("throttling", "ok", detail)


def cancel(job: Outcome, left: int, seconds: float) -> Finding:
    """Check that cancelling a running job ended all of its processes.

    Args:
        left: How many of the job's processes were still alive when the cancel returned.
        seconds: How long the cancel took.
    """
    if job.status.state != "cancelled" or not job.own.pids:
        return Finding("cancel", "fault", f"a running job was to be cancelled; {job.ending}")
    return _judged(
        "cancel", not left, f"{left} of its {len(job.own.pids)} processes left after {seconds:.1f} s"
    )


def out_of_memory(job: Outcome, recognised: bool, fitting_mib: int, cap_mib: int | None) -> Finding:
    """Check that the job got `fitting_mib`, was refused more, and was `recognised` as out of memory."""
    own, under = job.own, f"under a cap of {cap_mib:,} MiB, " if cap_mib else ""
    if not own.refused_mib or own.granted_mib != fitting_mib:
        detail = f"{under}the job got {own.granted_mib:,} MiB, and was to get {fitting_mib:,}; {job.ending}"
        return Finding("out of memory", "fault", detail)
    cause = "out of memory" if recognised else "no lack of memory was seen"
    detail = f"{under}the job was refused {own.refused_mib:,} MiB; reported as {job.status.state}: {cause}"
    return _judged("out of memory", job.status.state == "failed" and recognised, detail)
