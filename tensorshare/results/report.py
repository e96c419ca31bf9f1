"""What `Run.wait` and `Run.status` return."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tensorshare.core.records import ENDED, CoRun, DeviceInfo, Status
from tensorshare.results.table import Table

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


@dataclass(frozen=True)
class Entry:
    name: str
    max_slowdown: float
    status: Status


class Report(Table):
    """A row for each job of a run."""

    def __init__(
        self,
        policy: str,
        devices: Sequence[DeviceInfo],
        entries: Sequence[Entry],
        coruns: Sequence[tuple[str, str, CoRun]],
    ) -> None:
        self._coruns = coruns
        labels: dict[str | None, str] = {
            device.address: f"{device.name}, {device.kind}" for device in devices
        }
        rows, notes = [], []
        for entry in entries:
            status = entry.status
            rows.append(
                {"name": entry.name, "max_slowdown": entry.max_slowdown, **vars(status)}
                | {"partners": list(status.partners), "device": labels.get(status.device, "")}
            )
            if status.error:
                notes.append(f"{entry.name} {status.error}")
            elif status.state == "done" and status.slowdown is None:
                notes.append(f"{entry.name}'s slowdown is unknown: its steps were never timed alone.")
            elif status.state in ENDED and (status.slowdown or 0) > entry.max_slowdown:
                notes.append(f"{entry.name} ended at {status.slowdown:.3f}x, over its limit.")
        states = Counter(entry.status.state for entry in entries)
        summary = ", ".join(f"{count} {state}" for state, count in states.items()) or "No jobs"
        kinds = " and ".join(dict.fromkeys(device.kind for device in devices))
        codes = {"exit_code": "int64"} if all(row["exit_code"] is not None for row in rows) else {}
        super().__init__(
            f'{summary} under "{policy}", measured on {kinds}', _COLUMNS | codes, rows, _SHOWN, notes
        )

    def coruns(self) -> "pandas.DataFrame":
        """Predicted against measured slowdown for each job and partner, while both ran freely."""
        rows = [
            vars(corun) | {"job": job, "partner": partner, "device": corun.device_kind}
            for job, partner, corun in self._coruns
        ]
        return Table("", _CORUN_COLUMNS, rows).to_frame()
