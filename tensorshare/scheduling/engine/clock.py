"""Where a job's time has gone since it was submitted."""

from dataclasses import dataclass, field

from tensorshare.scheduling.engine.put_backs import PutBacks

UNTIMED_STARTUP_S = 10.0  # This start-up time is assumed of a job that has shown no step.


@dataclass
class Clock:
    """A job's times. Each second since its submission is in one of the first four.

    Attributes:
        queued_s: The time from the job's submission until its first launch.
        held_s: For how long it was paused before its first step, which counts as waiting.
        put_backs: The record of the times for which it was put back, which count as waiting too.
        run_s: All other time, including that for which it was paused or suspended.
        paused_s: The part of `run_s` for which it was paused.
        segment_s: How long the present segment has lasted.
        startup_s: The time from its latest launch to a step.
        save_s: How long it last took to save its state.
    """

    queued_s: float
    held_s: float = 0.0
    put_backs: PutBacks = field(default_factory=PutBacks)
    run_s: float = 0.0
    paused_s: float = 0.0
    segment_s: float = 0.0
    startup_s: float | None = None
    save_s: float | None = None

    @property
    def age_s(self) -> float:
        """The time from the job's submission until the latest poll."""
        return self.queued_s + self.held_s + self.put_backs.seconds + self.run_s

    @property
    def move_s(self) -> float:
        """The cost of a suspension. Until a save has been timed, it is taken to be as long as a start-up."""
        startup_s = UNTIMED_STARTUP_S if self.startup_s is None else self.startup_s
        return startup_s + (startup_s if self.save_s is None else self.save_s)
