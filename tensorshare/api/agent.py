"""A run's agent, which the supervisor starts with the arguments LAB and RUN. See runtime/agents.py."""

import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from tensorshare.api import parents
from tensorshare.api.handle import RunHandle
from tensorshare.api.metrics.results import Results
from tensorshare.api.metrics.tables import RunMetrics
from tensorshare.api.tuning.plan import SearchPlan
from tensorshare.core.errors import InputError, TensorShareError
from tensorshare.core.job import Job
from tensorshare.core.records import ENDED
from tensorshare.hook._tensorshare_files import BEST_MARK, PARENT_MARK
from tensorshare.runtime import agents, protocol
from tensorshare.runtime.isolation.claims import set_parents, versions_of
from tensorshare.runtime.keeper.folder import JobFolder
from tensorshare.runtime.keeper.room import lacks_room
from tensorshare.runtime.launches import with_command
from tensorshare.runtime.store import JobRow, Store
from tensorshare.runtime.store.agents import TRIAL

if TYPE_CHECKING:
    from tensorshare.api.tuning.sampling import Sampler

_POLL_S = 0.2
_MOST_BUSY = 0.1  # An agent works for at most about this share of its time.


class Agent:
    """Releases a run's pending jobs as their turns come."""

    def __init__(self, run: RunHandle) -> None:
        self._run, self._store = run, run.store
        self._sampler: Sampler | None = None
        if plan := SearchPlan.of_run(run.store.folder, run.id):
            from tensorshare.api.tuning import sampling

            self._sampler = sampling.Sampler(run, plan)

    def step(self) -> None:
        """Release each pending job that is ready, and refuse each that never will be."""
        store, run, room = self._store, self._run.id, 0
        if self._sampler:
            self._sampler.observe()
        rows, refusals = self._run.rows(), store.agents.pending()
        if self._sampler:
            room = self._sampler.room(rows, len(store.run(run).devices))
        own, earlier = {row.name: row for row in rows}, dict[tuple[object, ...], list[JobRow]]()
        pending = [row for row in rows if row.id in refusals and not (refusals[row.id] or row.cancel)]
        for row in sorted(pending, key=lambda row: -row.options.get("priority", 0)):
            if row.pending == TRIAL and (room <= 0 or row.hold):
                continue
            try:
                if (key := (row.submitted_at, *(after := row.options.get("after", ())))) not in earlier:
                    earlier[key] = list(parents.parent_rows(store, run, after, own, row.submitted_at))
                if self._release(row, earlier[key]):
                    room -= row.pending == TRIAL
            except InputError as error:
                store.agents.refuse(run, str(error), row.id)

    def _release(self, row: JobRow, earlier: Sequence[JobRow]) -> bool:
        """Release a job if all that it comes after have ended, and tell whether they have.

        Raises:
            InputError: The job can never start.
        """
        store, ended = self._store, [each for each in earlier if each.status.state in ENDED]
        unfinished = [each for each in ended if each.status.state != "done"]
        if len(ended) < len(earlier) and not unfinished:
            return False
        job, folder = store.described(row.id)[0], JobFolder.of(store.folder, row.id)
        with suppress(FileNotFoundError):  # The job has just been cancelled.
            launch = folder.read_launch()
            slots = parents.slots_of(job)
            best = next((slot for key, slot in slots.items() if key.startswith("best")), None)
            if unfinished and not best:  # The best job is the best of those that are done.
                raise InputError(
                    f"it comes after {unfinished[0].name}, which ended as {unfinished[0].status.state}"
                )
            if len(ended) < len(earlier):
                return False
            chosen = {PARENT_MARK: earlier[0]} if "parent" in slots else {}
            chosen |= {BEST_MARK: self._best(earlier, best["metric"], best["mode"])} if best else {}
            sampled = self._sampler.sample(row, launch) if self._sampler and row.pending == TRIAL else None
            self._store_release(row, sampled, chosen, earlier)
        return True

    def _best(self, earlier: Sequence[JobRow], metric: str | None, mode: str | None) -> JobRow:
        """Return the best of these jobs, by the search's own metric if none is given."""
        runs, ids = list(dict.fromkeys(row.run for row in earlier)), {row.id for row in earlier}
        read = RunMetrics([RunHandle(self._store, run) for run in runs]).read()
        results, at = Results([job for job in read.jobs if job.row.id in ids]), "last"
        if metric is None and (plan := SearchPlan.of_run(self._store.folder, runs[-1])):
            metric, mode, at = plan.metric, plan.mode, plan.at
        ranked = results.ranked(metric, mode, None, at)
        if ranked.flaws[0]:
            raise InputError(f"no job that it comes after has finished soundly with a number for {metric!r}")
        return results.jobs[ranked.jobs[0][0]].row

    def _store_release(
        self, row: JobRow, sampled: Job | None, chosen: Mapping[str, JobRow], earlier: Sequence[JobRow]
    ) -> None:
        """Complete a job's launch and let it into the queue, unless it has been cancelled meanwhile."""
        store, lab = self._store, self._store.folder
        folder = JobFolder.of(lab, row.id)
        with store.transaction():
            if store.job_with_id(row.id).cancel:
                return
            launch = folder.read_launch()
            if sampled:
                launch = with_command(launch, parents.with_marks(sampled))
                store.set_command(row.id, sampled)
            if earlier:
                set_parents(folder, [versions_of(JobFolder.of(lab, each.id)) for each in earlier])
            folder.link_folders({mark: str(JobFolder.of(lab, each.id).out) for mark, each in chosen.items()})
            folder.write_launch(launch)
            store.agents.set_pending(row.id, "")
            if BEST_MARK in chosen:
                store.add_event(row.id, time.time(), "released", f"the best is {chosen[BEST_MARK].name}")


def main(lab: Path, number: int) -> None:
    """Serve a run until it needs no agent."""
    store = Store(lab)
    run = RunHandle(store, number)
    if (study := agents.folder_of(lab, number) / agents.STUDY).exists():
        from tensorshare.api.tuning.optimizing import take_over

        take_over(store, number, study)
    agent = Agent(run)
    while not protocol.is_superseded():
        began = time.process_time()
        try:
            run.open_ids()
            agent.step()
            if not store.agents.is_needed(number):
                with store.transaction():
                    if not store.agents.is_needed(number):
                        return store.agents.remove(number)
        except (TensorShareError, OSError) as error:  # The store may be busy, or its disk full.
            if not (isinstance(error, TensorShareError) or lacks_room(error, lab)):
                raise
        time.sleep(min(2.0, max(_POLL_S, (time.process_time() - began) / _MOST_BUSY)))
    return None


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
