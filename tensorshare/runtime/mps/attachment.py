"""Makes sure that what is learned under MPS comes only from jobs that have really attached to the daemon."""

from tensorshare.core.device import Doubt, JobSample
from tensorshare.runtime.keeper.folder import JobFolder

PATIENCE_S = 5.0  # A job must be found among the clients within this long of its first step.
UNATTACHED = Doubt(
    "unattached",
    "was not found among the clients of MPS, so it takes no new partner, and no speed is learned from it. "
    "It may not have used the GPU, or may have lost CUDA_MPS_PIPE_DIRECTORY from its environment",
)


class Attachment:
    """Follows whether one job has attached to MPS. A process that cannot reach the daemon runs on silently.

    The job's steps are held back until that is known, so that no measurement can be made of them before.
    """

    def __init__(self, folder: JobFolder) -> None:
        self._folder = folder
        self._attached: bool | None = None
        self._step_ends: list[float] = []

    def applied_to(self, sample: JobSample, now: float) -> JobSample:
        """Return the job's sample, with no steps until the answer is known and with a doubt if it is no."""
        if self._attached is None:
            self._attached = self._verdict(sample, now)
            self._step_ends += sample.step_ends
            if self._attached is None:
                return sample._replace(steps=0, first_step_at=None, step_at=None, step_ends=())
            sample = sample._replace(step_ends=self._step_ends)
        # A job that has left its booked card has a doubt that says more.
        if self._attached or (sample.doubt and sample.doubt.kind == "strayed"):
            return sample
        return sample._replace(doubt=UNATTACHED)

    def _verdict(self, sample: JobSample, now: float) -> bool | None:
        """Tell whether the job has attached, or return None while it has had no reason or no time to."""
        if self._folder.read_mps_server():
            return True
        if sample.first_step_at is None:
            return False if sample.exit and sample.exit.code == 0 else None
        return False if sample.exit or now > sample.first_step_at + PATIENCE_S else None
