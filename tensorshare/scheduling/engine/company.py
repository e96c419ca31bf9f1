"""What the engine keeps about the other jobs on a job's devices."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from tensorshare.core.records import CoRun
from tensorshare.scheduling.budget.ledger import Rivalry
from tensorshare.scheduling.budget.step_time import StepTime


@dataclass
class Meeting:
    """What a job's pace is a record of, since the last of its partners came or went.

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


@dataclass
class Company:
    """A job's partners, past and present.

    Attributes:
        partners: The names of all jobs that have been in a group with it.
        corun: The record of its time in the latest pair that it was in.
        neighbours: The names of the other jobs that held memory on its devices at the latest poll. Once
            it has run out of memory, they are those of all jobs that may have taken that.
        rivalry: How the lab's other jobs held it up before that poll.
    """

    partners: list[str] = field(default_factory=list)
    corun: CoRun | None = None
    meeting: Meeting = field(default_factory=Meeting)
    neighbours: Sequence[str] = ()
    rivalry: Rivalry = field(default_factory=Rivalry)
