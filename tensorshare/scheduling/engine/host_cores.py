"""Works out how much of a job's wait for a CPU core the lab's other jobs caused, on whichever devices."""

from collections import defaultdict
from collections.abc import Iterable

from tensorshare.core.device import JobSample
from tensorshare.core.records import DeviceInfo


class HostCores:
    """The lab's present use of each pool of cores. A machine's GPUs share a pool, and a CPU device is one.

    Args:
        jobs: The device and the latest sample of each running job.
    """

    def __init__(self, jobs: Iterable[tuple[DeviceInfo, JobSample]]) -> None:
        self._used: dict[str, float] = defaultdict(float)
        self._active: dict[str, float] = defaultdict(float)  # This leaves out the jobs that stand still.
        for info, sample in jobs:
            if sample.core_use:
                self._used[_pool(info)] += sample.core_use.cores
                self._active[_pool(info)] += sample.core_use.cores * (not sample.standing_still)

    def wait_s(self, info: DeviceInfo, before: JobSample, sample: JobSample) -> float:
        """Return the time that a job lost to the lab's other jobs between two samples.

        Its own threads and other programs delay it when it is alone too, so their part is left out.
        """
        if not (before.core_use and sample.core_use):
            return 0.0
        use, pool = before.core_use, _pool(info)
        rivals = self._active[pool] - use.cores * (not before.standing_still)
        if rivals < 1e-6:
            return 0.0
        foreign = max(0.0, use.all_cores - self._used[pool])
        return (
            max(0.0, sample.core_use.waited_s - use.waited_s) * rivals / (rivals + use.own_rivals + foreign)
        )


def _pool(info: DeviceInfo) -> str:
    return info.machine if info.core is None else info.address
