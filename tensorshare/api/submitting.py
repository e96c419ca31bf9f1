"""Writing a new run, or more jobs of one, to the store and to the jobs' folders."""

import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from tensorshare.core.batch_checks import check_queue_size
from tensorshare.core.errors import TensorShareError
from tensorshare.core.job import Job
from tensorshare.core.pairing import NO_RULES, Pairing
from tensorshare.core.queue import DryRun
from tensorshare.core.records import DeviceInfo, Estimate
from tensorshare.prediction.predictor import PairKey
from tensorshare.runtime import control, takeover
from tensorshare.runtime.finisher import OnFinish
from tensorshare.runtime.keeper.folder import JobFolder, Launch
from tensorshare.runtime.launches import check_mps_agrees
from tensorshare.runtime.store import Store


@dataclass(frozen=True)
class RunOptions:
    """The settings that hold for a whole run.

    Attributes:
        dry_run: The settings of a run that only measures, or None for a real run.
        own_policy: The user's own policy, pickled, or None if `policy` names a built-in one.
    """

    policy: str
    devices: Sequence[DeviceInfo]
    dry_run: DryRun | None = None
    own_policy: bytes | None = None
    max_jobs_per_device: int | None = None
    fail_fast: bool = False
    on_finish: OnFinish | None = None


def submit(
    store: Store,
    jobs: Sequence[tuple[Job, Launch]],
    options: RunOptions,
    estimates: Mapping[PairKey, Estimate],
    pairing: Pairing = NO_RULES,
) -> int:
    """Store a new run and all of its jobs, make sure that a supervisor is running, and return its number."""
    with queueing(store, len(jobs), estimates) as queue:
        check_mps_agrees(store, options.devices)
        at = time.time()
        settings = (options.dry_run, options.own_policy, options.max_jobs_per_device, options.fail_fast)
        number = store.add_run(at, options.policy, options.devices, *settings)
        for job, launch in jobs:
            rules = pairing.pinned.get(job.name), pairing.apart.get(job.name, ())
            queue(store.add_job(number, job, at, *rules), launch)
        if options.on_finish:
            options.on_finish.register(store, number)
    if options.on_finish and not jobs:
        control.ensure_running(store.folder)
    return number


@contextmanager
def queueing(
    store: Store, count: int, estimates: Mapping[PairKey, Estimate]
) -> Iterator[Callable[[int, Launch], None]]:
    """Yield a function that queues a job. All jobs are queued or none, and a supervisor is then started."""
    if sys.platform != "linux":
        raise TensorShareError("Jobs can be profiled and run on Linux only.")
    takeover.replace_outdated(store.folder)
    folders: list[JobFolder] = []

    def queue(job: int, launch: Launch) -> None:
        folders.append(JobFolder.of(store.folder, job))
        folders[-1].prepare(launch)

    with store.transaction():
        check_queue_size(count, store.open_count())
        store.set_estimates(estimates)
        try:
            yield queue
        except BaseException:  # Clean up before the rollback, after which other jobs may get these ids.
            for folder in folders:
                folder.discard_launch()
            raise
    if count:
        control.ensure_running(store.folder)
