"""A local device's dealings with the service on it, and with that service's trainer."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

from tensorshare.core.latencies import Throttle, Traffic
from tensorshare.core.objective import Objective
from tensorshare.runtime.devices import requests
from tensorshare.runtime.devices.folder import JobFolder

SCRAPES, QUICKEST_SCRAPE_S = 16, 0.1  # in a window


class ServiceLink:
    def __init__(self, lab: Path, job: int, objective: Objective, now: float) -> None:
        self.job, self.folder, self._lab, self._mps = job, JobFolder.of(lab, job), lab, objective.mps
        self._reports, self._scraper = requests.RequestReports(self.folder.path, now), None
        self._thread_pct = 100
        if objective.metrics_url and objective.metric:
            from tensorshare.runtime.devices.prometheus import Scraper  # few supervisors need HTTP

            every_s = max(QUICKEST_SCRAPE_S, objective.window_s / SCRAPES)
            self._scraper = Scraper(objective.metrics_url, objective.metric, every_s)

    def prepare(self, folder: JobFolder) -> int | None:
        """For the service or a trainer that is about to start. Returns its MPS percentage, if it has one."""
        if folder.path == self.folder.path:
            requests.make_service(folder.path)
        else:
            requests.set_beside(folder.path, self.folder.path)
        return self._thread_pct if self._mps else None

    def traffic(self, jobs: Iterable[int], now: float) -> Traffic:
        traffic = self._reports.read(now)
        if self._scraper:
            traffic = self._scraper.read(now)._replace(in_flight_s=traffic.in_flight_s)
        attached = (job for job in jobs if self._mps and JobFolder.of(self._lab, job).read_mps_server())
        return traffic._replace(under_mps=frozenset(attached))

    def steer(self, jobs: Iterable[int], throttle: Throttle, thread_pct: int, until: float) -> None:
        self._thread_pct = thread_pct
        for job in jobs:
            if job != self.job:
                with contextlib.suppress(OSError):  # then the lease lapses, and the job runs on
                    requests.write_throttle(JobFolder.of(self._lab, job).path, throttle, until)

    def close(self) -> None:
        if self._scraper:
            self._scraper.close()
