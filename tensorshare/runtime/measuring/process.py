"""The meter as a process. It reads its series from stdin, and stores each timing as it comes.

It runs as a job, so it outlives a notebook or a supervisor, and cancelling it ends all that it started.
"""

import json
import os
import sys
import time
from dataclasses import asdict, dataclass
from itertools import count
from pathlib import Path
from typing import Any

from tensorshare.core.records import DeviceInfo
from tensorshare.hook._tensorshare_files import FOLDER_VARIABLE
from tensorshare.runtime.hardware.discovery import open_device
from tensorshare.runtime.keeper.folder import JobFolder, Launch
from tensorshare.runtime.measuring.meter import Failure, Meter, Subject
from tensorshare.runtime.store import Store

POLL_S = 0.05
FAILURES = "failures.jsonl"  # This file is in the meter's job folder, and has one failure on each line.


@dataclass(frozen=True)
class Series:
    """The pairs of workloads to time, and all that it takes to run them.

    Attributes:
        devices: The devices of which the supervisor picks one.
        cores: The CPU cores that the user may use.
        launches: By workload, what starts a job of it.
        seconds: For how long each pair is timed together.
        timeout_s: For how long a job may take no step before it counts as failed.
        budget_s: How long the whole series may take.
    """

    lab: str
    devices: list[DeviceInfo]
    cores: list[int]
    launches: dict[str, Launch]
    subjects: dict[str, Subject]
    pairs: list[tuple[str, str]]
    seconds: float
    timeout_s: float
    budget_s: float

    @classmethod
    def parse(cls, values: dict[str, Any]) -> "Series":
        """Make a series from its decoded JSON. This changes `values` in place."""
        values["devices"] = [DeviceInfo(**device) for device in values["devices"]]
        values["launches"] = {key: Launch(**launch) for key, launch in values["launches"].items()}
        values["subjects"] = {key: Subject(**subject) for key, subject in values["subjects"].items()}
        return cls(**values)


def main() -> None:
    """Time the series given on stdin. Timings go to the store, and failures to the file `FAILURES`."""
    series, folder = Series.parse(json.load(sys.stdin)), JobFolder(Path(os.environ[FOLDER_VARIABLE]))
    [info] = [device for device in series.devices if device.address == folder.device.read_text()]
    # Keep off the core that is being timed, if there is another.
    os.sched_setaffinity(0, set(series.cores) - {info.core} or series.cores)
    store, numbers = Store(Path(series.lab)), count()

    def prepare(workload: str) -> int:
        JobFolder.of(folder.path, job := next(numbers)).prepare(series.launches[workload])
        return job

    def tick() -> float:
        time.sleep(POLL_S)
        return time.monotonic()

    device = open_device(info, folder.path)
    meter = Meter(device, series.subjects, prepare, tick, series.seconds, series.timeout_s)
    for outcome in meter.measure(series.pairs, series.budget_s):
        if isinstance(outcome, Failure):
            with (folder.path / FAILURES).open("a") as file:
                print(json.dumps(asdict(outcome)), file=file)
            continue
        with store.transaction():
            for timing in outcome:
                store.measurements.add_timing(timing, int(folder.path.name))


if __name__ == "__main__":
    main()
