"""Gathers one job's metrics from all that it has logged, returned or printed."""

import binascii
import os
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from tensorshare.api.metrics import patterns as by_pattern
from tensorshare.api.metrics import printed
from tensorshare.api.metrics.sources import Finder, Points, Source, Summary
from tensorshare.hook._tensorshare_files import JobFiles

_INDEX_VERSION = 1  # Raise this when lines are read in another way, so that earlier indexes are not used.
_MOST_ATTEMPTS = 100  # A curve goes back through so many attempts.


class Key(NamedTuple):
    """A metric's name, and the label of the lines that printed it, such as "test", or "" for none."""

    label: str
    name: str


class JobMetrics:
    """The metrics of a job's attempt.

    Where several sources have a name, it is taken from the first of: a pattern, `ts.log`, a logging library,
    and printed lines. What a function returns is its last value. An attempt that goes on where an earlier one
    left off has that one's values too.

    Args:
        patterns: By a metric's name, the regular expression that finds it in the log.
        only_end: Whether to read only the ends of the files, which is enough for the latest values.
        depth: The attempt's place, counted back from the latest one.

    Attributes:
        summaries: The summary of each metric.
        printed: The metrics that were found only in printed lines.
        is_missing: True if the job's folder was gone once its files had been read.
    """

    def __init__(
        self, files: JobFiles, patterns: Mapping[str, str], only_end: bool = False, depth: int = 1
    ) -> None:
        self._files, self.patterns, self._only_end, self._depth = files, patterns, only_end, depth
        self._is_complete = self.is_missing = False
        self.summaries: dict[Key, Summary] = {}
        self.printed: set[Key] = set()
        self._owners: dict[Key, tuple[Source, str]] = {}
        self._sources: list[tuple[str, Source]] = []  # Each is with the name of its pattern's metric, if any.
        self._earlier: _Earlier | None = None
        self._joined: dict[Key, Points] = {}  # This has the metrics that began in the earlier attempt.

    def update(self, has_ended: bool, was_cut: bool = False) -> None:
        """Read what is new. Once the job has ended and all is read, its files are never opened again.

        Args:
            was_cut: True if the job did not finish, so that a last line with no end may hold half a number.
        """
        if self._is_complete:
            return
        if not self._sources or has_ended:
            self._open(has_ended)
        self._joined = {}
        self._owners, returned = {}, dict[str, Any]()
        for metric, source in self._sources:
            source.update(has_ended, is_whole=has_ended and not was_cut)
            is_printed = source is self._sources[-1][1]
            for found in source.summaries:
                key = Key(*found.split("\t")) if is_printed else Key("", metric or found)
                self._owners.setdefault(key, (source, found))
            returned |= source.returned
        self.summaries = {key: source.summaries[found] for key, (source, found) in self._owners.items()}
        self.printed = {key for key, (source, _) in self._owners.items() if source is self._sources[-1][1]}
        if not self._only_end and self._depth < _MOST_ATTEMPTS and os.access(self._files.earlier, os.F_OK):
            self._join()
        for name, value in returned.items():
            key = Key("", name)
            self.summaries[key] = summary = replace(self.summaries.get(key) or Summary(step=-1))
            summary.add([summary.step + 1], [value])
            self.printed.discard(key)
        self._is_complete, self.is_missing = has_ended, not os.access(self._files.path, os.F_OK)
        if has_ended:  # Only the owners are needed now, and a large run's objects slow the garbage collector.
            self._sources = []

    def _join(self) -> None:
        """Put the earlier attempt's values before this one's."""
        self._earlier = earlier = self._earlier or _Earlier.of(self._files, self.patterns, self._depth + 1)
        own = self.points()
        for key, before in earlier.points.items():
            if joined := _joined(before, own.get(key, ([], [])), earlier.has_checkpoint):
                self.printed |= {key} & earlier.printed - own.keys()
                self._joined[key], self.summaries[key] = joined, Summary()
                self.summaries[key].add(*joined)

    def _open(self, has_ended: bool) -> None:
        """Open the sources, unless they are open and still hold. Scrubbing a secret changes the files."""
        files = self._files
        is_scrubbed = os.access(scrubbed := files.scrubbed_index, os.F_OK)
        if self._sources and not is_scrubbed:
            return
        index = scrubbed if is_scrubbed else files.index
        logged = {"logged": files.metrics, "libraries": files.library_metrics}

        def source(file: str, name: str, finder: Finder | None) -> Source:
            return Source(file, None if self._only_end else f"{index}/{_INDEX_VERSION}-{name}", finder)

        self._sources = [
            *(
                (name, source(files.log, _digest(text), partial(by_pattern.matches_in, text)))
                for name, text in self.patterns.items()
            ),
            *(
                ("", source(file, name, None))
                for name, file in logged.items()
                if not has_ended or os.access(file, os.F_OK)
            ),
            ("", source(files.log, "printed", printed.values_in)),
        ]

    def peak(self, key: Key, mode: str) -> tuple[float, float] | None:
        """Return a metric's best finite value and its step, or None if it has none."""
        summary = self.summaries[key]
        found = summary.high if mode == "max" else summary.low
        return (found[0], found[2 if self._is_numbered(key) else 1]) if found else None

    def _is_numbered(self, key: Key) -> bool:
        """Tell whether a metric's values are counted from 0, since the steps in its lines repeat."""
        return key in self.printed and not self.summaries[key].in_order

    def points(self) -> dict[Key, Points]:
        """Return every value with its step."""
        read = {source: source.points() for source in {source for source, _ in self._owners.values()}}
        whole: dict[Key, Points] = {}
        for key, (source, found) in self._owners.items():
            steps, values = read[source].get(found, ([], []))
            whole[key] = (list(range(len(values))) if self._is_numbered(key) else steps), values
        return whole | self._joined


class _Earlier(NamedTuple):
    """What an earlier attempt has left."""

    points: dict[Key, Points]
    printed: set[Key]
    has_checkpoint: bool

    @classmethod
    def of(cls, later: JobFiles, patterns: Mapping[str, str], depth: int) -> "_Earlier":
        reader = JobMetrics(JobFiles(os.path.realpath(later.earlier)), patterns, depth=depth)
        reader.update(has_ended=True, was_cut=True)
        return cls(reader.points(), reader.printed, os.access(later.resumes, os.F_OK))


def _joined(before: Points, own: Points, has_checkpoint: bool) -> Points | None:
    """Return one metric's points in two attempts as one curve, or None if the second has begun anew.

    The steps that are taken again replace the earlier ones. After a checkpoint, values that have no steps of
    their own are counted on.
    """
    (steps, values), (own_steps, own_values) = before, own
    if own_steps and (kept := [at for at, step in enumerate(steps) if step < own_steps[0]]):
        return [*steps[: kept[-1] + 1], *own_steps], [*values[: kept[-1] + 1], *own_values]
    if has_checkpoint and steps:
        return [*steps, *(steps[-1] + 1 + step - own_steps[0] for step in own_steps)], [*values, *own_values]
    return None


def _digest(pattern: str) -> str:
    return f"{binascii.crc32(pattern.encode(errors='replace')):08x}{len(pattern)}"
