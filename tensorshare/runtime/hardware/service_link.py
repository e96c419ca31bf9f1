"""A local device's dealings with the service on it, and with that service's trainer."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

from tensorshare.core.latencies import Throttle, Traffic
from tensorshare.core.objective import Objective
from tensorshare.runtime.keeper import requests
from tensorshare.runtime.keeper.folder import JobFolder

# A Prometheus page is read `SCRAPES` times in an objective's window, unless that would be too often.
SCRAPES, QUICKEST_SCRAPE_S = 16, 0.1


class ServiceLink:
    """Reads one service's traffic, and passes throttles on to the jobs that share its device."""

    def __init__(self, lab: Path, job: int, objective: Objective, now: float) -> None:
        self.job, self.folder, self._lab, self._mps = job, JobFolder.of(lab, job), lab, objective.mps
        self._reports, self._scraper = requests.RequestReports(self.folder, now), None
        self._thread_pct = 100
        if objective.metrics_url and objective.metric:
            # This is imported late because few supervisors need HTTP.
            from tensorshare.runtime.hardware.prometheus import Scraper

            every_s = max(QUICKEST_SCRAPE_S, objective.window_s / SCRAPES)
            self._scraper = Scraper(objective.metrics_url, objective.metric, every_s)

    def prepare(self, folder: JobFolder) -> int | None:
        """Set up the folder of the service or a trainer before it starts, and return any MPS percentage."""
        if folder.path == self.folder.path:
            requests.make_service(folder)
        else:
            requests.set_beside(folder, self.folder)
        return self._thread_pct if self._mps else None

    def traffic(self, jobs: Iterable[int], now: float) -> Traffic:
        """Return the service's traffic since the last call, with those of `jobs` that are under MPS."""
        traffic = self._reports.read(now)
        if self._scraper:
            traffic = self._scraper.read(now)._replace(in_flight_s=traffic.in_flight_s)
        attached = (job for job in jobs if self._mps and JobFolder.of(self._lab, job).read_mps_server())
        return traffic._replace(under_mps=frozenset(attached))

    def steer(self, jobs: Iterable[int], throttle: Throttle, thread_pct: int, until: float) -> None:
        """Throttle all of `jobs` but the service until `until`, and keep `thread_pct` for later starts."""
        self._thread_pct = thread_pct
        for job in jobs:
            if job != self.job:
                # If the write fails, the lease lapses and the job runs on.
                with contextlib.suppress(OSError):
                    requests.write_throttle(JobFolder.of(self._lab, job), throttle, until)

    def close(self) -> None:
        """Stop reading the service's Prometheus page, if it has one."""
        if self._scraper:
            self._scraper.close()
