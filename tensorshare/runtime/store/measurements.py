"""The part of the store that keeps profiles, pair measurements and estimates."""

import json
import statistics
import time
from collections.abc import Mapping

from tensorshare.core.lengths import RECENT_RUNS, Drift, Pace, WholeRun
from tensorshare.core.records import CoRun, Estimate, GroupRun, OomPair, Peak, Profile, Timing
from tensorshare.prediction.predictor import PairKey, SlowdownPredictor
from tensorshare.runtime.store.codec import FIELDS, columns, decode, from_row, to_json, to_row
from tensorshare.runtime.store.database import Database
from tensorshare.runtime.store.schema import OPEN

_CORUN, _TIMING = columns(CoRun), columns(Timing)
_PACED_BY = 3  # A workload's pace is the median of this many of its latest whole runs.


class MeasurementRecords:
    """Reads and writes what has been measured or estimated of workloads, for each kind of device."""

    def __init__(self, database: Database) -> None:
        self._db = database

    def add_profile(self, profile: Profile) -> None:
        """Store a profile. If it replaces another, stop using what is known of the workload's pairs."""
        key = (profile.device_kind, profile.workload)
        about_it = "WHERE device_kind = ? AND ? IN (workload, partner_workload)"
        if self._db.rows("SELECT 1 FROM profiles WHERE device_kind = ? AND workload = ?", *key):
            for table in ("coruns", "timings"):
                self._db.rows(f"UPDATE {table} SET outdated = 1 {about_it}", *key)
            for table in ("estimates", "clashes"):
                self._db.rows(f"DELETE FROM {table} {about_it}", *key)
            self._db.rows(
                "UPDATE group_runs SET outdated = 1 WHERE device_kind = ?1 "
                "AND (workload = ?2 OR ?2 IN (SELECT value FROM json_each(partner_workloads)))",
                *key,
            )
            self._db.rows(
                "UPDATE whole_runs SET workload = NULL WHERE device_kind = ? AND workload = ?", *key
            )
        self._db.rows("REPLACE INTO profiles VALUES (?, ?, ?, ?, 0)", *key, time.time(), to_json(profile))

    def raise_peak(self, peak: Peak) -> None:
        """Set the peaks in a workload's profile to the higher ones that a real run has reached."""
        of_host = {"host_memory_mib": peak.host_memory_mib, "shm_mib": peak.shm_mib}
        peaks = {"peak_memory_mib": peak.memory_mib} | {key: mib for key, mib in of_host.items() if mib}
        self._db.rows(
            "UPDATE profiles SET profile = json_patch(profile, ?) WHERE device_kind = ? AND workload = ?",
            *(json.dumps(peaks), peak.device_kind, peak.workload),
        )

    def add_oom_pair(self, oom_pair: OomPair) -> None:
        """Record that one of two workloads ran out of memory beside the other."""
        self._db.rows("REPLACE INTO clashes VALUES (?, ?, ?)", *to_row(oom_pair))

    def note_driver(self, device_kind: str, driver: str) -> None:
        """Record the driver of a kind of device.

        What this lab measured under another driver is kept, but marked as outdated and no longer used.
        """
        known = self._db.rows("SELECT driver FROM drivers WHERE device_kind = ?", device_kind)
        if known == [(driver,)]:
            return
        with self._db.transaction():
            self._db.rows("REPLACE INTO drivers VALUES (?, ?)", device_kind, driver)
            tables = {"profiles": "", "coruns": "", "group_runs": "", "timings": "AND job"}
            for table, own in tables.items() if known else ():
                self._db.rows(f"UPDATE {table} SET outdated = 1 WHERE device_kind = ? {own}", device_kind)

    def add_whole_run(self, run: WholeRun) -> None:
        """Store the timing of a finished run, and delete those that no pace or drift rests on any more."""
        key = (run.device_kind, run.workload)
        self._db.rows(
            "INSERT INTO whole_runs VALUES (NULL, ?, ?, ?, ?)", *key, bool(run.misses), to_json(run)
        )
        latest = "SELECT id FROM whole_runs WHERE device_kind = ?1 AND {} ORDER BY id DESC LIMIT {}"
        self._db.rows(
            "DELETE FROM whole_runs WHERE device_kind = ?1 AND (workload = ?2 OR workload IS NULL) "
            f"AND id NOT IN ({latest.format('workload = ?2', _PACED_BY)}) "
            f"AND id NOT IN ({latest.format('scored', RECENT_RUNS)})",
            *key,
        )

    def drift(self, device_kind: str) -> Drift:
        """Return how far the latest runs on a kind of device have strayed from their own estimates."""
        sql = "SELECT run FROM whole_runs WHERE device_kind = ? AND scored ORDER BY id DESC LIMIT ?"
        rows = self._db.rows(sql, device_kind, RECENT_RUNS)
        return Drift.learned([decode(WholeRun, json.loads(text)) for (text,) in rows])

    def paces(self, device_kind: str) -> dict[str, Pace]:
        """Return the pace of each workload that has a timed profile: by its whole runs, if it has any."""
        whole: dict[str, list[list[float]]] = {}
        for workload, *figures in self._db.rows(
            "SELECT workload, json_extract(run, '$.step_s'), json_extract(run, '$.tail_s') FROM whole_runs "
            "WHERE device_kind = ? ORDER BY id",
            device_kind,
        ):
            whole.setdefault(workload, []).append(figures)
        paces = {}
        for workload, step_s, gap_share, startup_s in self._db.rows(
            "SELECT workload, json_extract(profile, '$.step_s'), json_extract(profile, '$.gap_share'), "
            "json_extract(profile, '$.startup_s') FROM profiles WHERE device_kind = ? AND NOT outdated",
            device_kind,
        ):
            if step_s and workload in whole:
                mean_s, tail_s = map(statistics.median, zip(*whole[workload][-_PACED_BY:], strict=True))
                paces[workload] = Pace(mean_s, startup_s or 0.0, tail_s)
            elif step_s:
                paces[workload] = Pace(step_s / (1 - (gap_share or 0.0)), startup_s or 0.0)
        return paces

    def add_corun(self, corun: CoRun) -> None:
        """Store a job's slowdown beside a partner, in place of any earlier record of the same two jobs."""
        self._db.rows(f"REPLACE INTO coruns ({_CORUN}) VALUES (?,?,?,?,?,?,?,?,?)", *to_row(corun))

    def set_group_run(self, run: GroupRun) -> None:
        """Store all that is known of a workload's slowdown in one group, in place of any earlier record."""
        key = (run.device_kind, run.workload, json.dumps(run.partner_workloads))
        self._db.rows("REPLACE INTO group_runs VALUES (?, ?, ?, ?, ?, 0)", *key, run.slowdown, run.seconds)

    def coruns(self, run: int) -> list[tuple[str, str, CoRun]]:
        """Return a run's co-runs, each after the names of its job and of the partner."""
        qualified = ", ".join(f"coruns.{column}" for column in FIELDS[CoRun])
        rows = self._db.rows(
            f"SELECT a.name, coalesce(b.name, '(deleted)'), {qualified} FROM coruns "
            "JOIN jobs a ON a.id = job LEFT JOIN jobs b ON b.id = partner "
            "WHERE a.run = ? ORDER BY job, partner",
            run,
        )
        return [(name, partner, from_row(CoRun, rest)) for name, partner, *rest in rows]

    def add_timing(self, timing: Timing, meter: int | None = None) -> None:
        """Store a pair's timing. `meter` is the id of the job that measured it.

        An imported timing has no meter, and replaces any earlier import of its pair.
        """
        self._db.rows(f"REPLACE INTO timings (job, {_TIMING}) VALUES (?,?,?,?,?,?)", meter, *to_row(timing))

    def timings(self, meter: int | None = None) -> list[Timing]:
        """Return the timings that are not outdated. With `meter`, return only those that this job took."""
        sql = f"SELECT {_TIMING} FROM timings WHERE NOT outdated AND (? IS NULL OR job = ?) ORDER BY id"
        return [from_row(Timing, row) for row in self._db.rows(sql, meter, meter)]

    def name_workload(self, workload: str, name: str, family: str) -> None:
        """Record the name and the family of the latest job that has this workload."""
        self._db.rows("REPLACE INTO workloads VALUES (?, ?, ?)", workload, name, family)

    def workloads(self) -> dict[str, tuple[str, str]]:
        """Return each workload's name and family, with the most recently used workload last."""
        return {
            key: (name, family)
            for key, name, family in self._db.rows("SELECT * FROM workloads ORDER BY rowid")
        }

    def add_imported(
        self, device_kind: str, workload: str, origin: str, figures: Mapping[str, float]
    ) -> None:
        """Store a workload's row of an imported solo table. `origin` is the device that the table named."""
        self._db.rows(
            "REPLACE INTO imported VALUES (?, ?, ?, ?)", device_kind, workload, origin, json.dumps(figures)
        )

    def imported(self, device_kind: str) -> dict[str, tuple[str, dict[str, float]]]:
        """Return each imported workload's origin and solo figures."""
        rows = self._db.rows(
            "SELECT workload, origin, figures FROM imported WHERE device_kind = ?", device_kind
        )
        return {workload: (origin, json.loads(figures)) for workload, origin, figures in rows}

    def predictor(self) -> SlowdownPredictor:
        """Build a predictor from the OOM pairs and from every measurement that is not outdated."""
        texts = self._db.rows("SELECT profile FROM profiles WHERE NOT outdated")
        profiles = [decode(Profile, json.loads(text)) for (text,) in texts]
        coruns = [
            from_row(CoRun, row) for row in self._db.rows(f"SELECT {_CORUN} FROM coruns WHERE NOT outdated")
        ]
        predictor = SlowdownPredictor(profiles, coruns, self.timings())
        for row in self._db.rows("SELECT * FROM clashes"):
            predictor.add(from_row(OomPair, row))
        for kind, workload, partners, slowdown, seconds in self._db.rows(
            "SELECT device_kind, workload, partner_workloads, slowdown, seconds FROM group_runs "
            "WHERE NOT outdated ORDER BY rowid"
        ):
            predictor.add_group_run(GroupRun(kind, workload, tuple(json.loads(partners)), slowdown, seconds))
        return predictor

    def set_estimates(self, estimates: Mapping[PairKey, Estimate]) -> None:
        """Cache a model's estimates for the supervisor. Earlier ones are dropped only if no job is open."""
        if not self._db.rows(f"SELECT 1 FROM jobs WHERE {OPEN} LIMIT 1"):
            self._db.rows("DELETE FROM estimates")
        for key, estimate in estimates.items():
            self._db.rows("REPLACE INTO estimates VALUES (?,?,?,?,?,?,?)", *key, *to_row(estimate))

    def estimates(self) -> dict[PairKey, Estimate]:
        """Return the cached estimates, by kind of device, workload and partner's workload."""
        return {
            (kind, a, b): from_row(Estimate, rest)
            for kind, a, b, *rest in self._db.rows("SELECT * FROM estimates")
        }
