"""Checks of a batch's dependencies and of its size, made before it joins the queue."""

from collections import defaultdict
from collections.abc import Container, Hashable, Sequence
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise

from tensorshare.core.errors import InputError
from tensorshare.core.job import Job

MOST_QUEUED = 100_000  # A lab holds at most this many jobs that have not ended.


def check_queue_size(count: int, queued: int = 0) -> None:
    """Raise `InputError` if adding `count` jobs to those already `queued` would pass the limit."""
    if count + queued > MOST_QUEUED:
        raise InputError(
            f"That would make {count + queued:,} jobs in the queue; the limit is {MOST_QUEUED:,}."
        )


def check_order(batch: Sequence[Job], earlier: Container[str] = ()) -> None:
    """Check the `after` dependencies and the barriers of a batch.

    Args:
        batch: The jobs to be submitted.
        earlier: The names of the jobs that were submitted to the same run before.

    Raises:
        InputError: A job comes after one that is in neither, or the dependencies form a cycle.
    """
    names = {job.name for job in batch}
    for job in batch:
        for name in job.after:
            if name not in names and name not in earlier:
                raise InputError(f"Job {job.name!r} comes after {name!r}, which is not a job of this run.")
    try:
        TopologicalSorter(_graph(batch)).prepare()
    except CycleError as error:
        cycle = (node for node in error.args[1] if isinstance(node, str))
        raise InputError(f"These jobs wait for each other: {' -> '.join(cycle)}.") from error


def _graph(batch: Sequence[Job]) -> dict[Hashable, list[Hashable]]:
    """Return what each job waits for. A barrier is a node too, so that the edges are as few as the jobs."""
    graph = defaultdict[Hashable, list[Hashable]](list)
    for job in (job for job in batch if job.after or job.stage):
        graph[job.name] += job.after
        if job.stage:
            graph[job.name].append((job.stage.source, job.stage.number))
            graph.setdefault((job.stage.source, job.stage.number), [])
            if job.stage.until is not None:
                graph[job.stage.source, job.stage.until].append(job.name)
    for earlier, later in pairwise(sorted(node for node in graph if isinstance(node, tuple))):
        if earlier[0] == later[0]:
            graph[later].append(earlier)
    return graph


def ancestors(batch: Sequence[Job]) -> dict[str, set[str]]:
    """Return, by job name, the names of all jobs that it comes `after`, directly or through others."""
    check_order(batch, {name for job in batch for name in job.after})
    parents, found = {job.name: job.after for job in batch}, dict[str, set[str]]()
    for name in TopologicalSorter(parents).static_order():
        found[name] = {older for parent in parents.get(name, ()) for older in (parent, *found[parent])}
    return found
