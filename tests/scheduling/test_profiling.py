"""The profiler, on made-up samples."""

import pytest

from tensorshare.core.device import JobSample, Usage
from tensorshare.scheduling.engine.profiler import Profiler


def test_figures_leave_warm_up_out_and_peak_memory_does_not():
    durations = [0.9] * 5 + [0.09, 0.11] * 50
    ends = [10 + sum(durations[:n]) for n in range(len(durations) + 1)]
    profiler = Profiler("w", "test", started_at=7, seconds=4)
    for second in range(7, 24):
        warm = second >= 14
        profiler.add(
            JobSample(usage=Usage(second, second + 1, 0.25 if warm else 1, None, 100 if warm else 900))
        )
    profiler.add(JobSample(len(ends), ends[0], ends[-1], workers=2, step_ends=ends))
    profile = profiler.profile()
    assert (profile.step_s, profile.step_std_s) == pytest.approx((0.1, 0.01), rel=0.01)
    assert (profile.busy_share, profile.peak_memory_mib, profile.workers, profile.startup_s) == (
        0.25,
        900,
        2,
        3,
    )
    assert profile.host_share is None
    assert profile.utilisation[0] == (1, 1)


def test_a_job_that_is_shorter_than_a_reading_gets_its_busy_share_from_that():
    profiler, ends = Profiler("w", "test", started_at=0, seconds=4), [5.0 + n / 100 for n in range(20)]
    profiler.add(JobSample(usage=Usage(0, 4, 1.0, None, 1)))
    profiler.add(JobSample(20, ends[0], ends[-1], step_ends=ends, usage=Usage(4, 9, 0.2, None, 1)))
    assert profiler.profile().busy_share == pytest.approx(0.2)
