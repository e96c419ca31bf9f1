"""The true course of one simulated job, from a launch until it ends or is suspended."""

import math
from collections.abc import Sequence

from tensorshare.core.budget import ALLOWANCE_S, ALLOWANCE_STEPS
from tensorshare.scheduling.budget.ledger import WARM_UP_S, WARM_UP_STEPS
from tensorshare.simulation.latency import Colocation
from tensorshare.simulation.world import WARM_UP_SLOWER, SimulatedJob, World


class Process:
    """What really happens to one job in one segment, from a launch until it ends or is suspended.

    Attributes:
        slots: The job's slot on each of its devices, by the device's index.
        length: The steps that the job still had to take when the segment began.
        suspending: True once it is to be suspended. It saves when it next stands still, and then ends.
        done: The steps done in this segment, with fractions. It is negative during start-up.
        slowdown: The job's slowdown while its latest partner takes steps.
        beside: That slowdown for each partner that it has had.
        pause_from: The value of `done` at which a pause takes effect, or None if the job is not paused.
        resume_at: When a job that is standing still carries on, or finishes saving if it is suspending.
        solo_s: The work done since the first step, in solo seconds.
        paused_s: The time for which it has stood still since the first step, less `put_back_s`.
        put_back: True while it is put back, within the work for which the rules allow that.
        met: The jobs that have been in a group with it.
        gap_left_s: The solo seconds that are left of the phase without steps that it is in.
        core_wait_s: The time for which it has waited for the host's cores.
        steps: The whole steps done in this segment.
        step_at: When the latest of those steps ended.
        reported: The values of `steps` and `step_at` at the last poll.
        stepped: The steps done since the last poll, with fractions.
        slowed: Its slowdown now, beside the partners that are running.
        on_device: The part of that which the device causes.
        guests: For a service, its partners after each join, and what they did to its latency.
        awake_share: The share of the time for which it may run beside a service.
    """

    def __init__(
        self, job: SimulatedJob, world: World, slots: dict[int, int], now: float, steps_before: int
    ) -> None:
        self.task, self.suspendable, self.service = job
        self.world, self.launched_at, self.slots = world, now, slots
        self.length = (job.task.steps or 0) - steps_before
        self.suspending = False
        workload, flaws = world.workloads[job.task.workload], world.imperfections
        self.workload, self.step_s, self.busy_share = workload, workload.step_s, workload.busy_share
        self.done = -(workload.startup_s + (flaws.restore_s if steps_before else 0.0)) / self.step_s
        self._flaws, self._warm_from = flaws, 1 + math.ceil(flaws.warm_up_s / (WARM_UP_SLOWER * self.step_s))
        self._gap_every = max(1, round(flaws.gap_every_s / self.step_s)) if flaws.gap_s else math.inf
        self._gap_after, self.gap_left_s, self.core_wait_s = self._gap_every, 0.0, 0.0
        self.put_back, self.put_back_s, self.met = False, 0.0, dict[Process, None]()
        self.slowdown = 1.0
        self.beside: dict[Process, float] = {}
        self.pause_from: float | None = None
        self.standing_still, self.resume_at = False, math.inf
        self.first_step_at: float | None = None
        self.ended_at: float | None = None
        self.solo_s = self.paused_s = 0.0
        self.steps, self.step_at = 0, now
        self.reported = (0, now)
        self.stepped = 0.0
        self.slowed = self.on_device = 1.0
        self.guests: list[tuple[Sequence[Process], Colocation]] = []
        self.awake_share = 1.0
        self.out_of_memory = False

    @property
    def runs(self) -> bool:
        """Whether the job is neither standing still nor ended."""
        return not self.standing_still and self.ended_at is None

    @property
    def warm_up_s(self) -> float:
        """The time from the job's first step until the engine can time it."""
        return WARM_UP_S + (WARM_UP_STEPS + 1) * self.step_s * max(2.0, self.slowdown)

    @property
    def beside_start_up(self) -> float:
        """The slowdown of this job and of a partner that starts up.

        Start-up wants the whole device, so it takes turns with whatever share this job wants.
        """
        return 2.0 if self.first_step_at is None or self.busy_share is None else 1 + self.busy_share

    @property
    def suspended(self) -> bool:
        """Whether the segment ended in a suspension, with steps still to take."""
        return (
            self.ended_at is not None
            and self.suspending
            and not self.out_of_memory
            and self.steps < self.length
        )

    @property
    def goal(self) -> float:
        """The next value of `done` at which the job's state changes: its first step, a pause or its end."""
        if self.first_step_at is None:
            goal: float = 1
        else:
            goal = min(
                self.length, self._gap_after, self._warm_from if self.steps < self._warm_from else math.inf
            )
        return goal if self.pause_from is None else min(goal, self.pause_from)

    @property
    def leaving_s(self) -> float:
        """For a segment that has ended in a suspension, the time that went into leaving."""
        return self._flaws.save_s if self.put_back else (self.ended_at or 0.0) - self.step_at

    @property
    def present_step_s(self) -> float:
        """The time that the step under way takes alone."""
        return self.step_s * WARM_UP_SLOWER if 1 <= self.steps < self._warm_from else self.step_s

    @property
    def change_in_s(self) -> float:
        """The solo seconds until the job's state changes."""
        if self.gap_left_s:
            return self.gap_left_s if self.pause_from is None else 0.0
        return (self.goal - self.done) * self.present_step_s

    @property
    def load(self) -> float:
        """How much the job uses the device now, as a share of what its steps do."""
        return self._flaws.gap_load if self.gap_left_s else 1.0

    @property
    def within_allowance(self) -> bool:
        """Whether the job has done so little, give or take a step, that time put back is no slowdown."""
        steady_s = self.solo_s - self._flaws.warm_up_s - self.step_s
        return steady_s <= 1.1 * ALLOWANCE_S or self.steps <= ALLOWANCE_STEPS + 1

    def work(self, seconds: float) -> None:
        """Run for this long at the present slowdown, in which the job's state does not change."""
        solo_s, stepping = seconds / self.slowed, self.first_step_at is not None
        self.solo_s += solo_s * stepping
        self.core_wait_s += seconds * (1 - self.on_device / self.slowed)
        if self.gap_left_s:
            self.gap_left_s = max(1e-9, self.gap_left_s - solo_s)
        else:
            self.done += (steps := solo_s / self.present_step_s)
            self.stepped += steps * stepping

    def set_paused(self, paused: bool, now: float) -> None:
        """Pause the job, or let it carry on. A job that has stood still loses `pause_s` as it resumes."""
        if not paused:
            self.pause_from = None
            self.resume_at = now + self._flaws.pause_s if self.standing_still else math.inf
        elif not self.standing_still or self.pause_from is None:
            # A pause takes effect at the end of the step. It does so at once if the job is starting up and
            # has no other ranks that would wait for it.
            self.resume_at, at_once = math.inf, self.first_step_at is None and self.task.workers == 1
            self.pause_from = self.done if at_once else max(1, math.ceil(self.done))

    def suspend(self, now: float) -> None:
        """Pause the job, which then saves for `save_s` and exits as suspended."""
        self.set_paused(True, now)
        self.suspending = True
        if self.standing_still:
            self._stand_still(now)

    def change(self, now: float) -> None:
        """Apply the change of state that is due: a first step, a gap, a pause, a resumption or an exit."""
        if self.standing_still:
            self.standing_still, self.resume_at = False, math.inf
            self.ended_at = now if self.suspending else None
        elif not self.gap_left_s:
            self._reach_goal(now)
        elif self.pause_from is None:
            self.gap_left_s = 0.0
        else:  # A job in a gap is paused at once, as if by a signal.
            self._stand_still(now)

    def _reach_goal(self, now: float) -> None:
        self.done = self.goal
        if self.done >= 1:
            if self.first_step_at is None:
                if self._lacks_memory():
                    self.ended_at, self.out_of_memory = now, True
                    return
                self.first_step_at = now
            self.steps, self.step_at = int(self.done), now
        if self.done >= self.length:
            self.ended_at = now
            return
        if self.done >= self._gap_after:
            self._gap_after, self.gap_left_s = self._gap_after + self._gap_every, self._flaws.gap_s
        if self.done == self.pause_from:
            self._stand_still(now)

    def _stand_still(self, now: float) -> None:
        self.standing_still = True
        if self.suspending:
            self.resume_at = now + self._flaws.save_s

    def _lacks_memory(self) -> bool:
        """Tell whether the first step fails, because a partner already holds the memory that it needs."""
        holders = (
            other for other in self.beside if other.first_step_at is not None and other.ended_at is None
        )
        return any((self.task.workload, other.task.workload) in self.world.unfit for other in holders)
