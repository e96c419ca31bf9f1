"""The table of the devices' utilisation and memory that `Lab.usage` returns."""

import time
from collections.abc import Sequence

from tensorshare.core.records import DeviceInfo, Occupancy
from tensorshare.core.table import Table

_COLUMNS = {
    "device": "str",
    "jobs": "object",
    "busy_share": "float64",
    "our_busy_share": "float64",
    "memory_mib": "float64",
    "our_memory_mib": "float64",
    "total_memory_mib": "float64",
    "kind": "str",
    "note": "str",
    "at": "float64",
}


class DeviceUsage(Table):
    """A table with a row for each device, which gives its utilisation and memory.

    The `our_` columns are the part that belongs to this lab's jobs. The rest belongs to other programs.

    Example:
        >>> lab.usage().to_frame()[["device", "memory_mib", "our_memory_mib"]]
    """

    def __init__(self, readings: Sequence[tuple[DeviceInfo, list[str], Occupancy]]) -> None:
        at = time.time()
        rows = [
            vars(found) | {"device": info.name, "kind": info.kind, "jobs": jobs, "at": at}
            for info, jobs, found in readings
        ]
        kinds = " and ".join(dict.fromkeys(info.kind for info, _, _ in readings))
        notes = [f"{info.name}: {found.note}." for info, _, found in readings if found.note]
        super().__init__(f"In use now, measured on {kinds}", _COLUMNS, rows, list(_COLUMNS)[:7], notes)
