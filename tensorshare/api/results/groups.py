"""How many of a run's jobs each device holds, and the sentences that say what stops one more."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate

from tensorshare.api.results.entries import Entry
from tensorshare.core.records import DeviceInfo, Refusal

MOST_SENTENCES, MOST_NAMES = 4, 3
OVERLAP_S = 0.05  # Two jobs whose times overlap by less than this only followed each other.


def sizes_of(devices: Sequence[DeviceInfo], entries: Sequence[Entry]) -> dict[str, tuple[int, int]]:
    """Return, by device name, how many of these jobs it holds now, and the most that it has held."""
    spans: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for entry in entries:
        for address, start_s, end_s in spans_of(entry):
            spans[address].append((start_s, end_s))
    running = (entry.status for entry in entries if entry.status.state == "running")
    now = Counter(address for status in running for address in status.addresses)
    return {d.name: (now[d.address], max(now[d.address], most_at_once(spans[d.address]))) for d in devices}


def spans_of(entry: Entry) -> Iterator[tuple[str, float, float]]:
    """Yield a job's segments, less the times for which it was put back."""
    holes = [(entry.submitted_s + start, entry.submitted_s + end) for start, end in entry.status.put_backs]
    for address, start_s, end_s in entry.segments():
        yield from ((address, *part) for part in without((start_s, end_s), holes))


def most_at_once(spans: Iterable[tuple[float, float]]) -> int:
    """Return the largest number of these spans of time that overlap."""
    changes = [change for start, end in spans for change in ((start, 1), (max(start, end - OVERLAP_S), -1))]
    return max(accumulate(step for _, step in sorted(changes)), default=0)


def without(span: tuple[float, float], holes: Iterable[tuple[float, float]]) -> list[tuple[float, float]]:
    """Return the parts of a span of time that lie outside these others, which are in order."""
    start, end, parts = *span, []
    for since, until in holes:
        parts.append((start, min(since, end)))
        start = max(start, until)
    return [
        (since, until) for since, until in (*parts, (start, end)) if since < until or (since, until) == span
    ]


def sentences(
    sizes: Mapping[str, tuple[int, int]], refusals: Mapping[str, Sequence[Refusal]], waiting: bool
) -> list[str]:
    """Describe each device that has shared, or has refused to. Devices that are alike share a sentence.

    Args:
        sizes: By device name, how many of the run's jobs it holds now, and the most that it has held.
        refusals: By device name, the latest lasting and passing refusals, with the later one last.
        waiting: Whether any of the run's jobs is still in the queue.
    """
    names: dict[str, list[str]] = defaultdict(list)
    for name, (now, most) in sizes.items():
        known = [each for each in refusals.get(name, ()) if waiting or bounds_size(each, most)]
        if known or most > 1:
            names[_size(now, most) + (_cause(known[-1], waiting) if known else "")].append(name)
    found = [f"{_listed(devices)}: {text}" for text, devices in names.items()]
    if len(found) > MOST_SENTENCES:
        rest = sum(map(len, list(names.values())[MOST_SENTENCES:]))
        found[MOST_SENTENCES:] = [f"{rest:,} more devices are in .groups()."]
    return found


def bounds_size(refusal: Refusal, most: int) -> bool:
    """Tell whether a refusal says what bounds a device's group, which has had up to `most` jobs."""
    return not refusal.passing and (refusal.cause != "other" or refusal.jobs >= most)


def _size(now: int, most: int) -> str:
    if now:
        return f"{_jobs(now)} now" + (f", and up to {most} so far." if most > now else ".")
    return f"up to {most} jobs at once." if most > 1 else "one job at a time."


def _cause(refusal: Refusal, waiting: bool) -> str:
    opening = "The next job waits" if waiting else f"At {_jobs(refusal.jobs)}, the next one waited"
    text = f" {opening}: {refusal.reason}."
    if refusal.looser_limit and refusal.looser_gain:
        saved = 1 - 1 / (1 + refusal.looser_gain)
        text += (
            f" max_slowdown={refusal.looser_limit:g} would let it in, "
            f"and is predicted to save {saved:.0%} of the time."
        )
    return text


def _jobs(count: int) -> str:
    return f"{count} job{'s' * (count != 1)}"


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - MOST_NAMES:,} more" * (len(names) > MOST_NAMES)
    return ", ".join(names[:MOST_NAMES]) + more
