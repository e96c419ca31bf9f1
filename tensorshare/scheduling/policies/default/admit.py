"""Chooses which jobs to try: it fills the idle devices, then adds the best job that passes the filters."""

import math
from collections.abc import Container, Sequence
from typing import NamedTuple

from tensorshare.core.queue import Task
from tensorshare.core.records import Refusal
from tensorshare.core.scheduling import ClusterView, Plan
from tensorshare.scheduling.policies.default import candidates, filters
from tensorshare.scheduling.policies.default.filters import Filter, Trial
from tensorshare.scheduling.policies.default.group import Group
from tensorshare.scheduling.policies.default.looks import Looks, StaleTimings
from tensorshare.scheduling.policies.default.member import Member
from tensorshare.scheduling.policies.default.turns import Turns
from tensorshare.scheduling.policies.placing import fill_idle, placed_in

MOST_LONG_SHOTS = 2  # For one place, only so many jobs are judged whose pairs say that they will not fit.


class _Offer(NamedTuple):
    """A job that has passed the filters for a group. `retakes` is True if it overrules a stale timing."""

    score: tuple[float, ...]
    trial: Trial
    retakes: bool = False


# This is a group, and the jobs to consider for it. None stands for the whole queue.
_Place = tuple[Group, Sequence[Task] | None]


class Admission:
    """Starts waiting jobs, and lets put-back jobs go on. Each refusal goes into the view's `refusals`.

    Args:
        away: The suspended jobs for which a device is being kept, so that they join no other.
    """

    def __init__(self, away: Container[int]) -> None:
        self._away, self._turns, self._looks, self._stale = away, Turns(), Looks(), StaleTimings()
        self._plan: Plan = {}  # This is the plan that is being made.

    def decide(self, view: ClusterView, polled: Sequence[Group], placed: Plan, closed: set[str]) -> Plan:
        """Return the jobs to start or let go on now, including those that `placed` already starts.

        Args:
            polled: The groups that have just been polled, and may be joined.
            closed: The devices on which nothing may start.
        """
        if not (view.waiting or any(group.offered for group in polled)):
            return placed
        usable = {a: d for a, d in view.by_address.items() if a not in closed} if closed else view.by_address
        self._plan = plan = fill_idle(view._replace(by_address=usable), "alone", placed)
        groups = [group for group in polled if self._looks.is_due(group)]
        for job, placement in plan.items() if len(plan) < len(view.waiting) else ():
            if (task := view.waiting.get(job)) and job not in placed:
                empty = Group(view, [view.by_address[address] for address in placement.addresses])
                groups.append(empty.joined_by(empty.candidate(task, placement.addresses)))
        places: list[_Place] = [(group, None) for group in groups]
        if arrived := [task for task in view.arrived if task.id not in plan]:
            seen = {address for group in groups for address in group.addresses}
            others = [device for address, device in usable.items() if device.jobs and address not in seen]
            places += candidates.places_for(view, arrived, others)
        while places:
            self._turns.look(view, plan)
            if len(places) > 1 and len(view.waiting) - len(plan) < 2 * len(places):
                places = self._best_first(places)
            places = [(grown, tasks) for group, tasks in places if (grown := self._grow(group, tasks))]
        for group in groups:
            if not filters.unsettled(group):
                self._looks.note(group)
        return plan

    def _best_first(self, places: Sequence[_Place]) -> list[_Place]:
        """Order the places by their best offers, so that a few jobs go where they gain most."""
        scores = {at: offer.score for at, place in enumerate(places) if (offer := self._best(*place))}
        return [places[at] for at in sorted(scores, key=scores.__getitem__, reverse=True)]

    def _grow(self, group: Group, tasks: Sequence[Task] | None) -> Group | None:
        """Add the best job for a group to the plan. Return the group with it, or None if there is none."""
        if (offer := self._best(group, tasks)) is None:
            return None
        trial = offer.trial
        if offer.retakes:
            self._stale.on_retaken(trial.after)
        self._plan[trial.newcomer.task.id] = placed_in(trial.newcomer.addresses, _reason(offer))
        if trial.newcomer.job is None:
            self._turns.on_start(trial)
            self._turns.look(group.view, self._plan)
        return trial.after

    def _best(self, group: Group, tasks: Sequence[Task] | None) -> _Offer | None:
        """Return the best offer for a group. A job that is put back there goes first, at its priority."""
        view = group.view
        first = next((task for task in view.waiting if task.id not in self._plan), None)
        if refusal := filters.unsettled(group):
            if first:
                view.refusals.setdefault(group.addresses[0], {}).setdefault(first.id, refusal)
            return None
        put_back = sorted(group.offered, key=lambda member: (-member.task.priority, member.task.id))
        for member in put_back:
            if (first is None or member.task.priority >= first.priority) and (
                offer := self._judge(group, member)
            ):
                return offer
        best, long_shots = None, 0
        for promise, task, addresses in candidates.promising(group, tasks, self._plan, self._away):
            long_shots += not (promise.precedes or promise.fits)
            if long_shots > MOST_LONG_SHOTS or (best and best.score >= promise):
                break
            offer = self._judge(group, group.candidate(task, addresses))
            if offer and (best is None or offer.score > best.score):
                best = offer
        return best or (self._judge(group, put_back[0]) if put_back and not group.members else None)

    def _judge(self, group: Group, newcomer: Member) -> _Offer | None:
        """Put a job through the filters, and return its offer. If it is refused, record why."""
        trial, retakes = Trial(group, group.joined_by(newcomer), newcomer), False
        refusal = self._refusal(trial)
        if refusal and self._stale.is_due(trial, refusal):
            trial = Trial(group, trial.after.doubted(), newcomer)
            retakes = not self._refusal(trial)
        if refusal and not retakes:
            group.view.refusals.setdefault(newcomer.addresses[0], {})[newcomer.task.id] = refusal
            return None
        if not group.members:
            return _Offer((math.inf,), trial)
        fits = trial.fits("likely")
        gain = trial.plan("likely").throughput - trial.rate_before if fits else trial.gain("likely")
        return _Offer((candidates.precedes(group, newcomer.task), fits, round(gain, 2)), trial, retakes)

    def _refusal(self, trial: Trial) -> Refusal | None:
        """Return the first filter's refusal. Reasons that last come first, since a user can act on those."""
        chosen: list[Filter] = [filters.open_device, filters.rules, filters.memory]
        if trial.before.members:
            chosen += [filters.steps, self._host_cores, filters.pays, filters.limit]
            chosen += [filters.room_to_put_back, filters.measurable]
            if not trial.pinned:  # The user has asked for a pinned pair to start together.
                chosen += [
                    filters.slack,
                    self._turns.overtaking,
                    self._turns.spreading,
                    self._turns.stranding,
                ]
        return next(filter(None, (each(trial) for each in chosen)), None)

    def _host_cores(self, trial: Trial) -> Refusal | None:
        return filters.host_cores(trial, self._plan)


def _reason(offer: _Offer) -> str:
    trial, partners = offer.trial, offer.trial.before.members
    if not partners:
        return "alone"
    if trial.pinned:
        why = "pinned"
    elif offer.retakes:
        why = "a trial, to take an old timing again"
    elif not trial.sure:
        why = "a trial, to be put back if it does not fit"
    elif trial.plan("likely").helpers:
        why = "one job can afford to wait for the other"
    else:
        why = "all should keep their limits"
    return f"beside {partners[0].task.name if len(partners) == 1 else f'{len(partners)} jobs'}: {why}"
