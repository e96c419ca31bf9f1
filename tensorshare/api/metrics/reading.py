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


class Key(NamedTuple):
    """A metric's name, and the label of the lines that printed it, such as "test", or "" for none."""

    label: str
    name: str


class JobMetrics:
    """The metrics of one attempt of a job.

    Where several sources have a name, it is taken from the first of: a pattern, `ts.log`, a logging library,
    and printed lines. What a function returns is its last value.

    Args:
        patterns: By a metric's name, the regular expression that finds it in the log.
        only_end: Whether to read only the ends of the files, which is enough for the latest values.

    Attributes:
        summaries: The summary of each metric.
        printed: The metrics that were found only in printed lines.
        is_missing: True if the job's folder was gone once its files had been read.
    """

    def __init__(self, files: JobFiles, patterns: Mapping[str, str], only_end: bool = False) -> None:
        self._files, self.patterns, self._only_end = files, patterns, only_end
        self._is_complete = self.is_missing = False
        self.summaries: dict[Key, Summary] = {}
        self.printed: set[Key] = set()
        self._owners: dict[Key, tuple[Source, str]] = {}
        self._sources: list[tuple[str, Source]] = []  # Each is with the name of its pattern's metric, if any.

    def update(self, has_ended: bool, was_cut: bool = False) -> None:
        """Read what is new. Once the job has ended and all is read, its files are never opened again.

        Args:
            was_cut: True if the job did not finish, so that a last line with no end may hold half a number.
        """
        if self._is_complete:
            return
        if not self._sources or has_ended:
            self._open()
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
        for name, value in returned.items():
            key = Key("", name)
            self.summaries[key] = summary = replace(self.summaries.get(key) or Summary(step=-1))
            summary.add([summary.step + 1], [value])
            self.printed.discard(key)
        self._is_complete, self.is_missing = has_ended, not os.access(self._files.path, os.F_OK)

    def _open(self) -> None:
        """Open the sources, unless they are open and still hold. Scrubbing a secret changes the files."""
        files = self._files
        index = files.scrubbed_index if os.access(files.scrubbed_index, os.F_OK) else files.index
        if self._sources and index == files.index:
            return

        def source(file: str, name: str, finder: Finder | None) -> Source:
            return Source(file, None if self._only_end else f"{index}/{_INDEX_VERSION}-{name}", finder)

        self._sources = [
            *(
                (name, source(files.log, _digest(text), partial(by_pattern.matches_in, text)))
                for name, text in self.patterns.items()
            ),
            ("", source(files.metrics, "logged", None)),
            ("", source(files.library_metrics, "libraries", None)),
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
        return whole


def _digest(pattern: str) -> str:
    return f"{binascii.crc32(pattern.encode(errors='replace')):08x}{len(pattern)}"
