"""Splits a job's time into what it was doing, so that a timeline adds up to the figures in its report.

Launches, ends, suspensions and the latest put-backs are stored with their times. Of the rest only the amounts
are, so each amount is placed as near as is known.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from tensorshare.api.results import groups
from tensorshare.api.results.entries import Entry
from tensorshare.core.records import ENDED

WAITING, PUT_BACK, PAUSED, SUSPENDED = LOST = ("waiting", "put back", "paused", "suspended")
ALONE, SHARED = "alone", "shared"
_LEAST_S = 0.005

Times = tuple[float, float]
Crowds = Mapping[str, Sequence[Times]]  # By address, these are the times at which a device had several jobs.


class Span(NamedTuple):
    """A stretch of a job's time in one phase, in seconds since the run was submitted."""

    start_s: float
    end_s: float
    phase: str
    address: str = ""


def lost_s(entry: Entry, now_s: float) -> dict[str, float]:
    """Return the seconds that a job has spent in each of the phases in `LOST`."""
    status = entry.status
    waited_s = (status.wait_s or 0.0) - status.put_back_s
    if status.queued_s is None and status.state not in ENDED:
        waited_s = max(0.0, now_s - entry.submitted_s)
    return dict(zip(LOST, (waited_s, status.put_back_s, status.paused_s, status.suspended_s), strict=True))


def crowds_of(stays: Iterable[tuple[str, float, float]]) -> Crowds:
    """Return when each device had several jobs, given the address, the start and the end of each stay."""
    changes, crowds = defaultdict[str, list[tuple[float, int]]](list), defaultdict[str, list[Times]](list)
    for address, start_s, end_s in stays:
        changes[address] += [(start_s, 1), (end_s, -1)]
    for address, moments in changes.items():
        count, since_s = 0, 0.0
        for at_s, step in sorted(moments):
            count += step
            if (count, step) == (2, 1):
                since_s = at_s
            elif (count, step) == (1, -1) and at_s - since_s > groups.OVERLAP_S:
                crowds[address].append((since_s, at_s))
    return crowds


def spans_of(
    entries: Mapping[str, Entry], name: str, crowds: Crowds, now_s: float, most_pauses: int
) -> list[Span]:
    """Return the named job's spans, in order. Its pauses are gathered into `most_pauses` at most."""
    entry = entries[name]
    owed, since_s, (launch_s, end_s) = lost_s(entry, now_s), entry.submitted_s, entry.times().values()
    if launch_s is None or end_s is None:
        return [Span(since_s, since_s + owed[WAITING], WAITING)] if owed[WAITING] else []
    # The stays of a multi-worker job are at the same times on each device, so one device stands for all.
    stays = sorted({(start, end): address for address, start, end in reversed([*entry.segments()])}.items())
    spans = [Span(since_s, launch_s, WAITING)]
    for start, end in entry.status.put_backs:
        spans.append(Span(since_s + start, since_s + end, PUT_BACK, entry.status.device or ""))
    holes = [span[:2] for span in spans[1:]]
    free = [Span(*part, "", address) for stay, address in stays for part in groups.without(stay, holes)]
    for span in spans:
        owed[span.phase] -= span.end_s - span.start_s
    gaps = [(a[1], b[0]) for a, b in pairwise([*(stay for stay, _ in stays), (end_s, end_s)]) if b[0] > a[1]]
    for start, end in gaps:  # A job that was put back may have left its device in order to move.
        phase = max((SUSPENDED, PUT_BACK), key=owed.__getitem__)
        spans.append(Span(start, end, phase))
        owed[phase] -= end - start
    amounts = [(launch_s, owed[WAITING], WAITING), (launch_s, owed[PUT_BACK], PUT_BACK)]
    amounts += [(end, owed[SUSPENDED] / len(gaps), SUSPENDED) for _, end in gaps]
    for at_s, seconds, phase in [*amounts, *_pauses(entry, end_s, most_pauses)]:
        spans += _take(free, at_s, seconds, phase)
    spans += _by_company(free, entry.status.partners, entries, crowds)
    return sorted(span for span in spans if span.end_s - span.start_s > _LEAST_S)


def _pauses(entry: Entry, end_s: float, most: int) -> Iterator[tuple[float, float, str]]:
    """Yield about when each pause began, and its length."""
    if not entry.status.paused_s:
        return
    points = [(entry.submitted_s + at_s, paused_s) for at_s, _, paused_s in entry.history().points]
    totals = [(0.0, 0.0), *points, (end_s, entry.status.paused_s)]
    pauses = [(at_s, now - before) for (_, before), (at_s, now) in pairwise(totals) if now > before]
    size = 1 + (len(pauses) - 1) // most
    for some in (pauses[at : at + size] for at in range(0, len(pauses), size or 1)):
        seconds = sum(seconds for _, seconds in some)
        yield some[-1][0] - seconds, seconds, PAUSED


def _take(free: list[Span], at_s: float, seconds: float, phase: str) -> list[Span]:
    """Move so many seconds out of the free spans into a phase: from `at_s` on, and then from before it."""
    taken = []
    while seconds > _LEAST_S and free:
        at = next((at for at, span in enumerate(free) if span.end_s > at_s), len(free) - 1)
        start_s, end_s, _, address = free[at]
        since_s = max(start_s, min(at_s, end_s - seconds))
        until_s = min(end_s, since_s + seconds)
        taken.append(Span(since_s, until_s, phase, address))
        rest = ((start_s, since_s), (until_s, end_s))
        free[at : at + 1] = [Span(*part, "", address) for part in rest if part[1] > part[0]]
        seconds -= until_s - since_s
    return taken


def split_by(crowds: Crowds, working: Span) -> list[Span]:
    """Split a span in which a job works into the parts in which it shares, and those in which it is alone."""
    start_s, end_s, _, address = working
    near = [crowd for crowd in crowds.get(address, ()) if crowd[1] > start_s and crowd[0] < end_s]
    shared = [Span(max(since, start_s), min(until, end_s), SHARED, address) for since, until in near]
    return shared + [Span(*part, ALONE, address) for part in groups.without((start_s, end_s), near)]


def _by_company(
    working: Sequence[Span], partners: Sequence[str], entries: Mapping[str, Entry], crowds: Crowds
) -> list[Span]:
    """Split a job's working time into alone and shared. Beside another run's jobs, all counts as shared."""
    if not partners:
        return [span._replace(phase=ALONE) for span in working]
    spans = [part for span in working for part in split_by(crowds, span)]
    if all(name in entries for name in partners) and any(span.phase == SHARED for span in spans):
        return spans
    return [span._replace(phase=SHARED) for span in working]
