"""What the engine keeps about a job's present partners, while it times the job beside them."""

from dataclasses import dataclass, field

from tensorshare.scheduling.budget.step_time import StepTime


@dataclass
class Company:
    """One job's partners since the last of them came or went.

    Attributes:
        workloads: The partners' workloads in sorted order, if the timing is that of a group of three or more.
        partner: The partner's name, if the timing is that of a pair.
        reported: The part of the timing that has been recorded already.
        earlier: For a pair that has met before, its slowdown then and the seconds for which that was timed.
    """

    workloads: tuple[str, ...] = ()
    partner: str = ""
    reported: StepTime = field(default_factory=StepTime)
    earlier: tuple[float, float] = (1.0, 0.0)
