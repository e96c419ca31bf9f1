"""Reads the reports of steps that the hook writes, one file for each of a job's processes."""

import os
from pathlib import Path
from typing import NamedTuple

from tensorshare.core.device import JobSample, RankSample
from tensorshare.hook._tensorshare_files import REPORT, STEP_END, TIMED_STEPS, TOTAL, TOTAL_AT

_MOST_READS = 5  # A busy service may never let two reads agree.


class _Report(NamedTuple):
    """One process's latest report, with its fields in the order of the hook's `REPORT`.

    `total` is the most steps that the process will take. It is 0 once withdrawn, and None if never known.
    """

    steps: int
    first_at: float
    step_at: float
    asleep: bool
    memory_mib: float
    rank: int
    ranks: int
    waited_s: float
    total: int | None

    def sample(self) -> RankSample:
        """Return the report as a rank's sample."""
        waited_s = None if self.waited_s < 0 else self.waited_s
        return RankSample(
            self.rank, self.ranks, self.steps, self.step_at - self.first_at, self.asleep, waited_s
        )


class StepReports:
    """Combines the reports of one job's processes into a sample of the job.

    Processes that step at the same time are ranks of the job, and the first speaks for all. The steps of
    those that step one after another, as in `python a.py && python b.py`, add up.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = str(folder)
        self._reports: dict[str, _Report] = {}
        self._finished: set[str] = set()
        self._ends_read = 0
        self._live: list[_Report] = []

    def gpu_memory_mib(self, rank: int | None = None) -> list[float]:
        """List the MiB that torch has reserved in each live process, or only in those of one rank."""
        return [r.memory_mib for r in self._live if r.memory_mib and rank in (None, r.rank)]

    def read(self, with_step_ends: bool) -> JobSample:
        """Return the job's sample. `with_step_ends` adds the ends of steps not yet returned."""
        for pid in self._unfinished():
            if not _exists(int(pid)):
                self._finished.add(pid)
            if report := self._read(pid):
                self._reports[pid] = report
        if not self._reports:
            return JobSample()
        ordered = sorted(self._reports.items(), key=lambda item: item[1].first_at)
        first_pid, lead = ordered[0]
        lead_pid, earlier_steps, passed = first_pid, 0, False
        for pid, report in ordered[1:]:
            if lead_pid in self._finished and report.first_at > lead.step_at:
                earlier_steps += lead.steps
                passed = passed or lead.total is not None  # That total was not the whole command's.
                lead_pid, lead = pid, report
        self._live = live = [report for pid, report in ordered if pid not in self._finished]
        # Often only one rank has a progress bar.
        total = lead.total or max((report.total or 0 for report in live if report.ranks > 1), default=0)
        return JobSample(
            steps=earlier_steps + lead.steps,
            first_step_at=ordered[0][1].first_at,
            step_at=lead.step_at,
            standing_still=bool(live) and all(report.asleep for report in live),
            workers=max(1, len(live)),
            step_ends=self._step_ends(first_pid) if with_step_ends else (),
            ranks=[report.sample() for report in live if report.ranks > 1],
            total_steps=earlier_steps + total if total >= lead.steps and not passed else None,
        )

    def _unfinished(self) -> set[str]:
        try:
            return set(os.listdir(self._folder)) - self._finished  # noqa: PTH208
        except (FileNotFoundError, NotADirectoryError):
            return set()

    def _read(self, pid: str) -> _Report | None:
        file = os.open(f"{self._folder}/{pid}", os.O_RDONLY)  # This costs far less than a file object.
        try:
            data, total = read_settled(file, REPORT.size, 0), read_settled(file, TOTAL.size, TOTAL_AT)
        finally:
            os.close(file)
        if len(data) < REPORT.size:
            return None
        report = _Report._make((*REPORT.unpack(data), TOTAL.unpack(total)[0] if total else None))
        return report if report.steps else None

    def _step_ends(self, pid: str) -> list[float]:
        count = min(self._reports[pid].steps, TIMED_STEPS) - self._ends_read
        with Path(self._folder, pid).open("rb") as file:
            file.seek(REPORT.size + STEP_END.size * self._ends_read)
            data = file.read(STEP_END.size * count)
        self._ends_read += count
        return [end for (end,) in STEP_END.iter_unpack(data)]


def read_settled(file: int, size: int, offset: int) -> bytes:
    """Read from a file that is being written. A read can overlap a write, but two that agree did not."""
    data = os.pread(file, size, offset)
    for _ in range(_MOST_READS if data else 0):
        if data == (data := os.pread(file, size, offset)):
            break
    return data


def _exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True
