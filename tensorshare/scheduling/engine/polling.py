"""Polls devices, and books the time that each of their jobs has spent since the last poll."""

from collections.abc import Mapping, Sequence
from typing import cast

from tensorshare.core.device import DeviceSample, JobSample, RankedDevice
from tensorshare.scheduling.engine.groups import Groups
from tensorshare.scheduling.engine.host_cores import HostCores
from tensorshare.scheduling.engine.lengths import Lengths
from tensorshare.scheduling.engine.modes import mode_of
from tensorshare.scheduling.engine.multi_worker import all_asleep
from tensorshare.scheduling.engine.tracker import Tracker

# This is a job, and the other jobs that had processes on its devices before a poll.
Polled = tuple[Tracker, list[Tracker]]


class Poller:
    """Brings each job's sample from its devices to its tracker."""

    def __init__(self, groups: Groups, lengths: Lengths) -> None:
        self._groups, self._lengths = groups, lengths
        self._cores: HostCores | None = None

    def begin_step(self) -> None:
        """Have the use of the host's cores worked out afresh. That is done at most once in a step."""
        self._cores = None

    def poll(self, addresses: Sequence[str], now: float) -> tuple[list[DeviceSample], list[Polled]]:
        """Poll linked devices and book their jobs' time. Return the devices' samples, and their jobs."""
        trackers = self._groups.on_any(addresses)
        detailed = [tracker.task.id for tracker in trackers if tracker.profiler]
        samples = [self._groups.devices[address].poll(now, detailed) for address in addresses]
        by_address = dict(zip(addresses, samples, strict=True))
        disturbed = any(sample.disturbed for sample in samples)
        jobs = {tracker.task.id: self._sample_of(tracker, by_address, now) for tracker in trackers}
        polled = [(tracker, self._groups.beside(tracker)) for tracker in trackers]
        # These compare each new sample with the ones before, so they come before any tracker moves on.
        spent = [
            (mode_of(tracker, others, jobs, now), self._core_wait_s(tracker, jobs[tracker.task.id]))
            for tracker, others in polled
        ]
        for (tracker, others), (mode, core_wait_s) in zip(polled, spent, strict=True):
            tracker.ledger.disturbed = disturbed
            tracker.company.neighbours = [other.task.name for other in others]
            tracker.advance(now, jobs[tracker.task.id], mode, core_wait_s)
            self._lengths.on_poll(tracker)
        return samples, polled

    def _sample_of(self, tracker: Tracker, samples: Mapping[str, DeviceSample], now: float) -> JobSample:
        """Return one sample for a job, though it may have several devices, and keep its ranks in step."""
        job = tracker.task.id
        parts = {address: each.jobs[job] for address, each in samples.items() if job in each.jobs}
        sample = (
            tracker.ranks.merged(tracker.addresses, parts)
            if len(tracker.addresses) > 1
            else parts.popitem()[1]
        )
        if not sample.ranks:
            return sample
        if tracker.paused and not sample.exit:
            step = tracker.ranks.hold_from(sample, now)
            for device in self._groups.devices_of(tracker):
                cast(RankedDevice, device).hold_from(job, step, now)
        return sample._replace(standing_still=sample.standing_still and all_asleep(sample))

    def _core_wait_s(self, tracker: Tracker, sample: JobSample) -> float:
        if sample.core_use is None:
            return 0.0
        devices, running = self._groups.devices, self._groups.running.values()
        self._cores = self._cores or HostCores(
            (devices[each.addresses[0]].info, each.sample) for each in running
        )
        return self._cores.wait_s(devices[tracker.addresses[0]].info, tracker.sample, sample)
