"""The contention prior: slowdown from two solo profiles, with nothing measured together.

Processes take turns on a device. A job that is busy a share `a` of the time finds its partner busy
a share `b` of that time, and then runs at half speed, so it slows by `1 + a * b`.
"""

from tensorshare.core.records import Estimate, Profile

BASIS = "contention prior"
# Switching and cold caches: two jobs that never wait slow each other by about 2.3x, not 2x.
SWITCHING = 1.3
# The bound is a stated margin, not a calibrated one: half as much delay again, and never next to none.
# Noise in timing is not part of it, since each job's budget has a reserve for that.
MARGIN = 0.5
LEAST_MARGIN = 0.05
# Jobs with like step times, as in a sweep, keep their offset, so collisions do not average out. The delay is
# the smaller busy share less the offset, and nine offsets in ten are over a twentieth of a step.
LOCKSTEP_OFFSET = 0.05
LOCKSTEP_WITHIN = 0.05


def contention_prior(job: Profile | None, partner: Profile | None) -> Estimate:
    if job is None or partner is None:
        return Estimate(None, None, "unknown", "not profiled")
    if job.step_s is None or partner.step_s is None:
        return Estimate(None, None, "unknown", "shows no steps")
    if job.busy_share is None or partner.busy_share is None:
        return Estimate(None, None, "unknown", "busy share not measured")
    delay = SWITCHING * job.busy_share * partner.busy_share
    if job.host_share is not None and partner.host_share is not None:
        # Two input-bound jobs can leave a GPU idle, and still compete for the cores that feed it.
        delay = max(delay, job.host_share + partner.host_share - 1)
    worst = delay + max(MARGIN * delay, LEAST_MARGIN)
    if abs(job.step_s / partner.step_s - 1) < LOCKSTEP_WITHIN:
        worst = max(worst, min(job.busy_share, partner.busy_share) - LOCKSTEP_OFFSET)
    return Estimate(1 + delay, 1 + worst, "predicted", BASIS)
