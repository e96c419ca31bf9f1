"""The contention prior, which estimates a slowdown from two solo profiles with nothing measured together.

Processes take turns on a device. A job that is busy a share `a` of the time finds its partner busy a share
`b` of that time, and then runs at half speed, so it slows by `1 + a * b`. The delay `a * b` is multiplied by
`SWITCHING`, for the cost of taking turns.
"""

from tensorshare.core.budget import SWITCHING
from tensorshare.core.records import PRIOR, Estimate, Profile

# The bound is a stated margin, not a calibrated one: it adds MARGIN times the predicted delay, and at least
# LEAST_MARGIN. Noise in timing is not part of it, since each job's budget has a reserve for that.
MARGIN = 0.5
LEAST_MARGIN = 0.05
# Jobs with like step times, as in a sweep, keep their offset, so collisions do not average out. The delay is
# the smaller busy share less the offset, and nine offsets in ten are over a twentieth of a step.
LOCKSTEP_OFFSET = 0.05
LOCKSTEP_WITHIN = 0.05
NOT_PROFILED = "not profiled"  # This is the basis of an estimate that profiling would make known.


def contention_prior(job: Profile | None, partner: Profile | None) -> Estimate:
    """Estimate the slowdown of `job` beside `partner`, from their profiles alone.

    The estimate is "unknown" if either profile is missing, or lacks a step time or a busy share.
    """
    if job is None or partner is None:
        return Estimate(None, None, "unknown", NOT_PROFILED)
    if job.step_s is None or partner.step_s is None:
        return Estimate(None, None, "unknown", "shows no steps")
    if job.busy_share is None or partner.busy_share is None:
        return Estimate(None, None, "unknown", "busy share not measured")
    delay = max(device_delay(job.busy_share, partner.busy_share), host_delay(job, partner))
    upper = max(1 + delay + max(MARGIN * delay, LEAST_MARGIN), least_upper(job, partner))
    return Estimate(1 + delay, upper, "predicted", PRIOR)


def device_delay(busy_share: float, partner_busy_share: float) -> float:
    """Return the time that a job loses by taking turns on the device, as a share of its time alone."""
    return SWITCHING * busy_share * partner_busy_share


def host_delay(job: Profile, partner: Profile) -> float:
    """Return how far two jobs together overload the host's cores, as a share of those, or 0 if unknown.

    Two input-bound jobs can leave a GPU idle, and still compete for the cores that feed it.
    """
    if job.host_share is None or partner.host_share is None:
        return 0.0
    return max(0.0, job.host_share + partner.host_share - 1)


def least_upper(job: Profile | None, partner: Profile | None) -> float:
    """Return the lowest upper bound that allows for an overloaded host and for jobs that fall into step."""
    if job is None or partner is None:
        return 1.0
    worst = (1 + MARGIN) * host_delay(job, partner)
    if job.step_s and partner.step_s and abs(job.step_s / partner.step_s - 1) < LOCKSTEP_WITHIN:
        worst = max(worst, min(job.busy_share or 0.0, partner.busy_share or 0.0) - LOCKSTEP_OFFSET)
    return 1 + worst
