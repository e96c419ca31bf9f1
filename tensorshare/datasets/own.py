"""The pair tables that ship with the package. `benchmarks/pair_table.py` makes each one's folder."""

import functools
import json
from pathlib import Path

from tensorshare.core.errors import InputError
from tensorshare.core.records import DeviceInfo
from tensorshare.datasets.tables.measurements import Measurements
from tensorshare.datasets.tables.reading import read_measurements
from tensorshare.workloads import LLMS

TABLES = Path(__file__).parent / "measured"


def bundled(device: str = "cpu", *, llms: bool = False) -> Measurements:
    """Return this project's measurements of every pair of the bundled workloads. It needs no network.

    Args:
        device: The name of the bundled table.
        llms: Include the GPT and LoRA jobs, which are otherwise kept out so that they can test a model.

    Raises:
        InputError: No table is bundled for `device`.

    Example:
        >>> table = ts.datasets.bundled()
        >>> table.solo_frame()
    """
    if device not in _devices():
        raise InputError(f"No table is bundled for {device!r}. Choose from: {', '.join(_devices())}.")
    table = read_measurements(TABLES / device / "solo.csv", TABLES / device / "pairs.csv")
    table.credit = "Measured by this project, on its bundled workloads. MIT licence."
    return table.only(job for job, family in table.families.items() if llms or family not in LLMS)


@functools.cache
def bundled_for(device: DeviceInfo) -> Measurements | None:
    """Return the bundled table that applies to a device, or None if there is none.

    CPU cores share by taking turns whatever their model, so one table serves all. A GPU needs its own.
    """
    if device.core is not None:
        return bundled("cpu")
    return next((bundled(name) for name, kind in _devices().items() if kind == device.kind), None)


def _devices() -> dict[str, str]:
    """Return the kind of device that each bundled table was measured on, by the table's name."""
    return {
        about.parent.name: json.loads(about.read_text(encoding="utf-8"))["device"]
        for about in sorted(TABLES.glob("*/about.json"))
    }
