"""The report of a run, which `Run.wait` and `Run.status` return."""

import heapq
import os
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tensorshare.api.results import edits, groups, services, time_left
from tensorshare.core.errors import InputError
from tensorshare.core.files import replace_files
from tensorshare.core.history import History
from tensorshare.core.lengths import Drift, Pace
from tensorshare.core.objective import Objective
from tensorshare.core.records import ENDED, CoRun, DeviceInfo, Refusal, Status
from tensorshare.core.spreadsheets import text_of
from tensorshare.core.table import Table, frame

if TYPE_CHECKING:
    import pandas

_COLUMNS = {
    "name": "str",
    "state": "str",
    "exit_code": "float64",
    "slowdown": "float64",
    "max_slowdown": "float64",
    "partners": "object",
    "wait_s": "float64",
    "run_s": "float64",
    "paused_s": "float64",
    "steps_done": "int64",
    "device": "str",
    "error": "str",
    "steps": "Int64",
    "left_s": "float64",
    "projected_slowdown": "float64",
    "launch_s": "float64",
    "end_s": "float64",
    "attempt": "int64",
    "left_error_s": "float64",
    "suspends_by": "str",
    "suspensions": "int64",
    "suspended_s": "float64",
    "energy_j": "float64",
    "workers": "int64",
    "edits": "object",
    "put_back_s": "float64",
    "reason": "str",
}
_HISTORY_COLUMNS = {
    "name": "str",
    "time_s": "float64",
    "projected_slowdown": "float64",
    "paused_s": "float64",
}
_SEGMENT_COLUMNS = {"name": "str", "device": "str", "start_s": "float64", "end_s": "float64"}
_GROUP_COLUMNS = {
    "device": "str",
    "jobs": "int64",
    "most_jobs": "int64",
    "reason": "str",
    "looser_limit": "float64",
    "looser_gain": "float64",
}
_RAN_OUT = "may have run out a timeout of its own. With alone=True, no built-in policy pauses it"
_SHOWN = ("name", "state", "steps_done", "slowdown", "max_slowdown", "partners", "wait_s", "paused_s")
_CORUN_COLUMNS = {
    "job": "str",
    "partner": "str",
    "predicted": "float64",
    "upper": "float64",
    "slowdown": "float64",
    "seconds": "float64",
    "device": "str",
}
_UNLEARNED = Drift()


@dataclass(frozen=True)
class Entry:
    """What a report needs to know about one job.

    Attributes:
        submitted_s: When this attempt was queued, in seconds since the run was submitted.
        pace: How long the job's workload takes alone, if it has a profile.
        history: A function that returns the job's history, which is read only when it is wanted.
        objective: The job's latency objective, if it is a service.
        siblings_steps: The steps that the job's siblings have taken or shown, if any has.
        drift: How far earlier runs on this kind of device have strayed from their own estimates.
        reason: Why the job waits, if it is queued and the scheduler has judged it.
    """

    name: str
    max_slowdown: float
    steps: int | None
    attempt: int
    submitted_s: float
    pace: Pace | None
    status: Status
    history: Callable[[], History]
    objective: Objective | None = None
    workers: int = 1
    workload: str = ""
    siblings_steps: int | None = None
    drift: Drift = _UNLEARNED
    reason: str = ""

    @property
    def expected_steps(self) -> int | None:
        """The job's declared or learned steps or, while it is on its way, the total that it shows."""
        return self.steps if self.status.state in ENDED else self.status.steps or self.steps

    @property
    def left_s(self) -> float | None:
        """The job's remaining time in seconds, or None if that is unknown.

        A queued job's is counted from its launch. Once a job has taken steps, it follows the job's pace
        so far, leaving suspensions out.
        """
        left = self._time_left()
        return left.seconds if left else None

    @property
    def left_error_s(self) -> float | None:
        """The error of `left_s` in either direction, which is meant to hold for nine runs in ten.

        It does not cover a new partner, or a job that stops early.
        """
        left = self._time_left() if self.status.steps_done else None
        return left.error_s if left else None

    def _time_left(self) -> time_left.TimeLeft | None:
        status = self.status
        if status.state in ENDED:
            return time_left.TimeLeft(0.0, None if status.remaining_error is None else 0.0)
        steps = self.expected_steps or self.siblings_steps
        if status.steps_done:
            return time_left.under_way(status, steps, self.pace, self.drift, self.max_slowdown)
        return time_left.before_first_step(status, steps, self.pace)

    def times(self) -> dict[str, float | None]:
        """Return `launch_s` and `end_s`, in seconds since the run was submitted.

        Both are None before the job's launch. For a running job, `end_s` is now.
        """
        status = self.status
        if status.queued_s is None:
            return {"launch_s": None, "end_s": None}
        end_s = self.submitted_s + (status.wait_s or 0.0) + (status.run_s or 0.0)
        return {"launch_s": self.submitted_s + status.queued_s, "end_s": end_s}


class Report(Table):
    """A table with a row for each job of a run, as the run stood when the report was made.

    Attributes:
        left_s: The seconds until the run ends, or None if a job's length is unknown. A sweep is taken to go
            on sharing as it does now. Other queued jobs are taken to run alone.
        group_notes: Sentences that say how many jobs each device holds, and what stops one more.
        holds: Sentences that say why a device takes no queued job, unless it is just full. If the supervisor
            has stalled, that comes first.
        stalled: True if the supervisor has stopped answering, so that the rows are out of date.
        service_notes: Sentences that say how each service stands against its objective.

    Example:
        >>> report = run.wait()
        >>> report.to_frame()[["name", "state", "slowdown", "max_slowdown", "partners"]]
    """

    def __init__(
        self,
        policy: str,
        devices: Sequence[DeviceInfo],
        entries: Sequence[Entry],
        coruns: Sequence[tuple[str, str, CoRun]],
        holds: Mapping[str, str],
        refusals: Mapping[str, Sequence[Refusal]] | None = None,
        stall: str = "",
        run_notes: Sequence[str] = (),
    ) -> None:
        self.stalled = bool(stall)
        self._coruns, self._entries = coruns, {entry.name: entry for entry in entries}
        self.left_s = _left_s(entries, devices)
        self._labels: dict[str | None, str] = {
            device.address: f"{device.name}, {device.kind}" for device in devices
        }
        rows, notes = [], list(run_notes)
        held = [holds[device.address] for device in devices if device.address in holds]
        for entry, reason in zip(
            entries, _reasons(entries, held[0] if len(held) == len(devices) else ""), strict=True
        ):
            status = entry.status
            rows.append(
                {"name": entry.name, "max_slowdown": entry.max_slowdown, **vars(status)}
                | {"partners": list(status.partners), "device": self._label(status), "workers": entry.workers}
                | {"steps": entry.expected_steps, "left_s": entry.left_s, "attempt": entry.attempt}
                | {"left_error_s": entry.left_error_s, **entry.times()}
                | {"edits": [edits.label(*edit) for edit in status.edits], "reason": reason}
            )
            notes += [f"{entry.name} {note}." for note in (status.note, *status.notes) if note]
            if status.doubt:
                notes.append(f"{entry.name} {status.doubt}.")
            if status.state == "failed" and (held_s := _held_s(status)) >= 1 and _timed_out(status):
                notes.append(f"{entry.name} had been paused for {held_s:.0f} s, which {_RAN_OUT}.")
            if status.error:
                notes.append(f"{entry.name} {status.error}")
            elif status.state == "done" and status.slowdown is None and not (entry.objective or status.doubt):
                notes.append(f"{entry.name}'s slowdown is unknown: its steps were never timed alone.")
            elif status.state in ENDED and (status.slowdown or 0) > entry.max_slowdown:
                notes.append(f"{entry.name} ended at {status.slowdown:.3f}x, over its limit.")
        self._services = [(entry, entry.objective) for entry in entries if entry.objective]
        self.service_notes = [
            note for e, objective in self._services for note in services.notes(e.name, objective, e.status)
        ]
        notes += self.service_notes
        if metered := [entry.status.energy_j for entry in entries if entry.status.energy_j is not None]:
            notes.append(
                f"The GPUs drew {sum(metered) / 3600:,.2f} Wh while these jobs were on them, by NVML."
            )
        states = Counter(entry.status.state for entry in entries)
        self.holds = notes[:0] = [stall] * self.stalled + [
            f"No job starts on {device.name} for now: {holds[device.address]}."
            for device in devices
            if device.address in holds and states["queued"] + states["suspended"]
        ]
        self._sizes, by_address = self._group_sizes(devices), refusals or {}
        self._refusals = {device.name: by_address.get(device.address, ()) for device in devices}
        self.group_notes = groups.sentences(self._sizes, self._refusals, states["queued"] > 0)
        summary = ", ".join(f"{count} {state}" for state, count in states.items()) or "No jobs"
        kinds = " and ".join(dict.fromkeys(device.kind for device in devices))
        codes = {"exit_code": "int64"} if all(row["exit_code"] is not None for row in rows) else {}
        heading = f'{summary} under "{policy}", measured on {kinds}'
        shown = [*_SHOWN, *["suspended_s"] * any(row["suspensions"] for row in rows)]
        shown += ["put_back_s"] * any(row["put_back_s"] for row in rows) + ["reason"] * bool(states["queued"])
        shown += ["workers"] * any(entry.workers > 1 for entry in entries)
        super().__init__(heading, _COLUMNS | codes, rows, shown, notes)

    def _footnotes(self) -> list[str]:
        return [*self.group_notes, *super()._footnotes()]

    def _segments(self) -> Iterator[tuple[str, str, float, float]]:
        """Yield the job's name, the address, the start and the end of each segment on each device."""
        for name, entry in self._entries.items():
            since_s, status = entry.submitted_s, entry.status
            for address, start_s, end_s in status.segments:
                yield name, address, since_s + start_s, since_s + end_s
            launch_s, last_s = entry.times().values() if status.addresses else (None, None)
            if not status.segments and launch_s is not None and last_s is not None:
                yield from ((name, address, launch_s, last_s) for address in status.addresses)

    def _in_groups(self) -> Iterator[tuple[str, str, float, float]]:
        """Yield the same as `_segments`, less the times for which a job was put back."""
        for name, address, *span in self._segments():
            since_s, status = self._entries[name].submitted_s, self._entries[name].status
            holes = [(since_s + start_s, since_s + end_s) for start_s, end_s in status.put_backs]
            yield from ((name, address, *part) for part in groups.without((span[0], span[1]), holes))

    def _group_sizes(self, devices: Sequence[DeviceInfo]) -> dict[str, tuple[int, int]]:
        """Return, by device name, how many of the run's jobs it holds now, and the most that it has held."""
        spans: dict[str, list[tuple[float, float]]] = defaultdict(list)
        for _, address, start_s, end_s in self._in_groups():
            spans[address].append((start_s, end_s))
        running = (entry.status for entry in self._entries.values() if entry.status.state == "running")
        now = Counter(address for status in running for address in status.addresses)
        return {
            d.name: (now[d.address], max(now[d.address], groups.most_at_once(spans[d.address])))
            for d in devices
        }

    def groups(self) -> "pandas.DataFrame":
        """Return, for each device, how many of the run's jobs it holds and what last stopped one more.

        If a limit was the reason, `looser_limit` is one that would let the next job in, and `looser_gain`
        is the share by which the device is then predicted to get more work done.

        Example:
            >>> run.status().groups()[["device", "jobs", "most_jobs", "reason"]]
        """
        rows = []
        for name, (now, most) in self._sizes.items():
            latest = max(self._refusals[name], key=lambda each: not each.passing, default=Refusal(0, ""))
            rows.append(vars(latest) | {"device": name, "jobs": now, "most_jobs": most})
        return Table("", _GROUP_COLUMNS, rows).to_frame()

    def _label(self, status: Status) -> str:
        """Return the names of a job's devices, followed by the kind of the last one."""
        labels = [self._labels[address] for address in status.addresses if address in self._labels]
        return " ".join([label.partition(", ")[0] for label in labels[:-1]] + labels[-1:])

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """Write `to_frame()` as CSV. Text that a spreadsheet would take for a formula gets an apostrophe.

        Example:
            >>> run.wait().to_csv("report.csv")
        """
        table = self.to_frame().astype(object)
        rows = table.where(table.notna(), None).to_numpy().tolist()
        cells = ([", ".join(v) if isinstance(v, list) else v for v in row] for row in rows)
        replace_files([(path, text_of(list(table.columns), cells).encode("utf-8-sig"))])

    def history(self, names: str | Iterable[str] | None = None) -> "pandas.DataFrame":
        """Return `projected_slowdown` and `paused_s` over time, for jobs that have shared or been suspended.

        A job has up to 128 points, each of which is the peak since the one before. The column `time_s`
        counts seconds since the run was submitted.

        Args:
            names: The name of one job, or of several. The default is all jobs.

        Example:
            >>> run.status().history("cnn")
        """
        rows = []
        for name in self._entries if names is None else [names] if isinstance(names, str) else names:
            since_s, points = self._points(name)
            rows += [(name, since_s + at_s, *rest) for at_s, *rest in points]
        return frame(
            _HISTORY_COLUMNS, {c: [row[at] for row in rows] for at, c in enumerate(_HISTORY_COLUMNS)}
        )

    def _points(self, name: str) -> tuple[float, Sequence[Sequence[float]]]:
        """Return when a job was queued, and the points of its history, whose times count from then."""
        if (entry := self._entries.get(name)) is None:
            raise InputError(f"This run has no job named {name!r}.")
        return entry.submitted_s, entry.history().points

    def stays(self) -> "pandas.DataFrame":
        """Return where each job has been: a row for each device of each of its segments.

        A segment lasts from a start or a resumption until the job is suspended or ends. Times are in
        seconds since the run was submitted. There are up to 100 rows for each worker.

        Example:
            >>> run.status().stays().query("name == 'cnn'")
        """
        rows = [
            {"name": name, "device": self._labels[address], "start_s": start_s, "end_s": end_s}
            for name, address, start_s, end_s in self._segments()
        ]
        return Table("", _SEGMENT_COLUMNS, rows).to_frame()

    def services(self) -> "pandas.DataFrame":
        """Return each service's latency against its objective, and in how many windows that was met.

        Example:
            >>> run.status().services()[["name", "latency_s", "objective_s", "windows", "windows_met"]]
        """
        rows = [services.summary(entry.name, objective, entry.status) for entry, objective in self._services]
        return Table("", services.COLUMNS, rows).to_frame()

    def latencies(self) -> "pandas.DataFrame":
        """Return each service's latency in each window of time, with the speed of the trainer beside it.

        Once a service has had over 256 windows, a row stands for several and has their worst latency.

        Example:
            >>> run.status().latencies()[["name", "time_s", "latency_s", "trainer_share"]]
        """
        rows = [
            row
            for entry, objective in self._services
            for row in services.windows(entry.name, objective, entry.status, entry.submitted_s)
        ]
        return Table("", services.WINDOW_COLUMNS, rows).to_frame()

    def coruns(self) -> "pandas.DataFrame":
        """Return the predicted and the measured slowdown of each job beside each partner, while both ran.

        Time in which either job was paused is left out.

        Example:
            >>> run.wait().coruns()[["job", "partner", "predicted", "slowdown"]]
        """
        rows = [
            vars(corun) | {"job": job, "partner": partner, "device": corun.device_kind}
            for job, partner, corun in self._coruns
        ]
        return Table("", _CORUN_COLUMNS, rows).to_frame()


def _reasons(entries: Sequence[Entry], hold: str) -> Iterator[str]:
    """Yield why each job waits, or "". The scheduler judges only the first of a line of like jobs.

    Args:
        hold: Why the run's devices take no job, if none of them does.
    """
    ahead: dict[str, str] = {}
    for entry in entries:
        if entry.status.state != "queued":
            yield ""
        elif entry.reason:
            ahead.setdefault(entry.workload, f"it is in line behind {entry.name}")
            yield entry.reason
        else:
            yield hold or ahead.get(entry.workload, "it waits its turn for a device")


def _held_s(status: Status) -> float:
    """Return for how long a job has been paused, whether before its first step or after."""
    return status.paused_s + (status.wait_s or 0.0) - (status.queued_s or status.wait_s or 0.0)


def _timed_out(status: Status) -> bool:
    """Tell whether a job seems to have failed by a timeout of its own. `timeout` exits with code 124."""
    said = re.search(r"(?i)timed?[ _]?out|deadline|SIGALRM", status.error)
    return not status.stopped and bool(said or status.exit_code == 124)


def _left_s(entries: Sequence[Entry], devices: Sequence[DeviceInfo]) -> float | None:
    """Return the seconds until all jobs end, if the waiting ones take the places that come free in turn.

    The result is None if any job's remaining time is unknown.
    """
    busy: dict[str | None, list[float]] = {device.address: [] for device in devices}
    queued = []
    for entry in entries:
        if (left_s := entry.left_s) is None:
            return None
        if entry.status.state in ("queued", "suspended"):
            queued.append((left_s, entry.workers))
        elif entry.status.state == "running":
            for address in entry.status.addresses:
                busy.setdefault(address, []).append(left_s)
    running = [entry for entry in entries if entry.status.state == "running"]
    kinds = {(entry.workload, entry.workers) for entry in entries if entry.status.state not in ENDED}
    if running and kinds == {(running[0].workload, 1)}:  # In a sweep, each job takes a sibling's place.
        pace = statistics.fmean(entry.status.slowdown or 1.0 for entry in running)
        free_at = sorted(left_s for group in busy.values() for left_s in group or [0.0])
    else:
        pace, free_at = 1.0, sorted(max(group, default=0.0) for group in busy.values())
    for length_s, workers in queued:
        taken = [heapq.heappop(free_at) for _ in free_at[:workers]]
        for _ in taken:
            heapq.heappush(free_at, taken[-1] + pace * length_s)
    return max(free_at)
