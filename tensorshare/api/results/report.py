"""The report of a run, which `Run.wait` and `Run.status` return."""

import os
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from tensorshare.api.handle import RunHandle
from tensorshare.api.results import groups, notes, phases, services
from tensorshare.api.results.entries import Entry, entries_of, likely_left_s, run_left_s
from tensorshare.core.arguments import as_list
from tensorshare.core.errors import InputError
from tensorshare.core.files import replace_files
from tensorshare.core.records import CoRun, DeviceInfo, Refusal, Status
from tensorshare.core.spreadsheets import text_of
from tensorshare.core.table import Row, Table, frame
from tensorshare.runtime import finisher, heartbeat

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
    "priority": "int64",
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


def report_of(handle: RunHandle, notes: Sequence[str] = ()) -> "Report":
    """Return the report of a run as it stands now, with these further notes."""
    store, number = handle.store, handle.id
    stall = heartbeat.stall(store.folder) if handle.open_ids() else ""
    run, rows = store.run(number), handle.rows()
    entries, run_notes = entries_of(store, run, rows), [*notes, *finisher.notes(store, number)]
    coruns, refusals = store.measurements.coruns(number), store.waits.refusals(number)
    holds, former = store.waits.holds(), run.former_devices
    report = Report(run.policy, run.devices, entries, coruns, holds, refusals, stall, run_notes, former)
    report._run, report._made_s = (store.folder, number), time.time() - run.submitted_at
    return report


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

    _run: tuple[Path, int] | None = None  # These are the lab's folder and the run's number.
    _made_s = 0.0  # This is when the report was made, in seconds since the run was submitted.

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
        former_devices: Sequence[DeviceInfo] = (),
    ) -> None:
        self._coruns, self._entries = coruns, {entry.name: entry for entry in entries}
        self._labels = {each.address: f"{each.name}, {each.kind}" for each in (*former_devices, *devices)}
        self._services = [(entry, entry.objective) for entry in entries if entry.objective]
        self._sizes = groups.sizes_of(devices, entries)
        self._refusals = {device.name: (refusals or {}).get(device.address, ()) for device in devices}
        states = Counter(entry.status.state for entry in entries)
        held = {device.name: holds[device.address] for device in devices if device.address in holds}

        self.stalled, self.left_s = bool(stall), run_left_s(entries, devices)
        self.holds = [stall] if stall else []
        if states["queued"] or states["suspended"]:
            self.holds += [f"No job starts on {name} for now: {why}." for name, why in held.items()]
        self.group_notes = groups.sentences(self._sizes, self._refusals, states["queued"] > 0)
        self.service_notes = [
            note for e, objective in self._services for note in services.notes(e.name, objective, e.status)
        ]

        reasons = notes.reasons(entries, next(iter(held.values())) if len(held) == len(devices) else "")
        rows = list(map(self._row, entries, reasons))
        codes = {"exit_code": "int64"} if all(row["exit_code"] is not None for row in rows) else {}
        summary = ", ".join(f"{count} {state}" for state, count in states.items()) or "No jobs"
        summary += f" ({pruned} pruned)" if (pruned := sum(entry.is_pruned for entry in entries)) else ""
        kinds = " and ".join(dict.fromkeys(device.kind for device in (*former_devices, *devices)))
        job_notes = [*notes.of_remarks(entries), *(note for entry in entries for note in notes.of_job(entry))]
        said = [*self.holds, *run_notes, *job_notes, *self.service_notes, *notes.of_energy(entries)]
        heading = f'{summary} under "{policy}", measured on {kinds}'
        super().__init__(heading, _COLUMNS | codes, rows, _shown(rows), said)

    def _row(self, entry: Entry, reason: str) -> Row:
        status = entry.status
        return {
            **vars(status),
            **entry.times(),
            "name": entry.name,
            "max_slowdown": entry.max_slowdown,
            "partners": list(status.partners),
            "device": self._label(status),
            "workers": entry.workers,
            "steps": entry.expected_steps,
            "left_s": entry.left_s,
            "left_error_s": entry.left_error_s,
            "attempt": entry.attempt,
            "edits": [f"{path} of {time.strftime('%F %T', time.localtime(at))}" for path, at in status.edits],
            "reason": reason,
            "priority": entry.priority,
        }

    def _footnotes(self) -> list[str]:
        return [*self.group_notes, *super()._footnotes()]

    @cached_property
    def _now_s(self) -> float:
        """The time of the running jobs' latest figures or, if none runs, that of the report."""
        running = (entry for entry in self._entries.values() if entry.status.state == "running")
        return max((entry.times()["end_s"] or 0.0 for entry in running), default=self._made_s)

    def _phases(self, names: Iterable[str], most_pauses: int) -> dict[str, list[phases.Span]]:
        """Return what each of these jobs did when. Its pauses are gathered into so many at most."""
        crowds = phases.crowds_of(stay for entry in self._entries.values() for stay in groups.spans_of(entry))
        return {
            name: phases.spans_of(self._entries, name, crowds, self._now_s, most_pauses) for name in names
        }

    def _lost_s(self, name: str) -> dict[str, float]:
        """Return the seconds that a job has spent in each phase in which it does no work."""
        return phases.lost_s(self._entries[name], self._now_s)

    def _likely_left_s(self) -> float | None:
        """Return a rough `left_s` for jobs of unknown length, once one is done."""
        return likely_left_s(list(self._entries.values()))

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
        replace_files([(path, self._csv())])

    def _csv(self) -> bytes:
        header, rows = self.cells()
        cells = ([", ".join(v) if isinstance(v, list) else v for v in row] for row in rows)
        return text_of(header, cells).encode("utf-8-sig")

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
        for name in self._entries if names is None else as_list(names):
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
            for name, entry in self._entries.items()
            for address, start_s, end_s in entry.segments()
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


def _shown(rows: Sequence[Row]) -> list[str]:
    """Return the columns to show. Some are shown only if a job has something to say in them."""
    telling = {
        "left_s": any(row["left_s"] for row in rows),
        "priority": any(row["priority"] for row in rows),
        "suspended_s": any(row["suspensions"] for row in rows),
        "put_back_s": any(row["put_back_s"] for row in rows),
        "reason": any(row["state"] == "queued" for row in rows),
        "workers": any(row["workers"] > 1 for row in rows),
    }
    return [*_SHOWN, *filter(telling.get, telling)]
