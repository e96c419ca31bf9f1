"""Holds the limits of a running group: it puts a newcomer back, pauses jobs, or times one of them alone."""

import math
from collections.abc import Iterable

from tensorshare.core.budget import REACTION_S
from tensorshare.core.memory import HEADROOM, Memory
from tensorshare.core.phases import Phase
from tensorshare.core.queue import PAIR
from tensorshare.core.records import Refusal
from tensorshare.core.scheduling import Placement, Plan, PutBack
from tensorshare.scheduling.policies.default import filters
from tensorshare.scheduling.policies.default.filters import LEAST_GAIN, Trial
from tensorshare.scheduling.policies.default.forecast import best_plan, pauses_for
from tensorshare.scheduling.policies.default.group import Figure, Group
from tensorshare.scheduling.policies.default.member import Member

# A pressure may pass 1 by this much, out of the reserve, where the cure costs more than it gains: before a
# newcomer that was let in is put back, many jobs are paused for one, or an overdue check is put off again.
TOLERANCE = 0.01
DEBT = 1.6  # A trial or a check ends at once if it leaves a job in debt by this many times its `noise_s`.


def guard(group: Group) -> Plan:
    """Return what must be done now about one group. A job that the plan leaves out runs freely."""
    active = [m for m in group.members if m.job and m.job.phase in (Phase.RUNNING, Phase.PAUSED)]
    if len(active) < PAIR:
        return {}
    group = group.of(active)
    if plan := _room_for_peaks(group):
        return plan
    to_time = _job_to_time(group)
    if verdict := _newcomer_to_put_back(group, to_time):
        member, refusal = verdict
        group.view.refusals.setdefault(member.addresses[0], {})[member.task.id] = refusal
        return {member.task.id: PutBack(member.addresses[0], reason=refusal.reason)}
    if to_time:
        return _paused((m for m in group.members if m is not to_time), f"to time {to_time.task.name} alone")
    if group.on_trial and not group.timed:  # A pause would only keep the newcomer from being timed.
        return {}
    return _pauses(group.of([member for member in group.members if member.stepping]))


def _room_for_peaks(group: Group) -> Plan:
    """Take a job out of a group whose peaks have proved too high to fit together, before one runs out.

    The newest that can be suspended frees its memory. Failing that, a newcomer that has yet to reach its peak
    is put back, and so grows no further.
    """
    device = group.devices[0]
    if len(group.devices) > 1 or device.memory_mib in (None, math.inf):
        return {}
    jobs = [
        (member.job, Memory.needed_by(member.profile, member.job.memory_mib).device_mib or 0.0)
        for member in group.members
        if member.job
    ]
    needed_mib = sum(max(peak_mib, job.memory_mib or 0.0) for job, peak_mib in jobs)
    needed_mib += sum(job.memory_mib or 0.0 for job in device.put_back)
    growing = [job for job, peak_mib in jobs if peak_mib > (1 + HEADROOM) * (job.memory_mib or 0.0)]
    if needed_mib <= (device.memory_mib or 0.0) or not growing:
        return {}
    reason = (
        f"memory: the jobs' peaks have grown to {needed_mib:,.0f} MiB, with {device.memory_mib:,.0f} free"
    )
    for job, _ in reversed(jobs):
        if job.move_s is not None and not job.service:
            return {job.task.id: Placement(device.address, reason=reason, suspend=True)}
    for job in reversed(growing):
        if job.allowance_s and job is not jobs[0][0]:
            return {job.task.id: PutBack(device.address, reason=reason)}
    return {}


def _paused(members: Iterable[Member], reason: str) -> Plan:
    return {member.task.id: Placement(member.addresses[0], True, reason) for member in members}


def _newcomer_to_put_back(group: Group, to_time: Member | None) -> tuple[Member, Refusal] | None:
    """Return a job that does not fit, and why. The first job of a group is never put back."""
    newcomers = [member for member in group.members[1:] if member.job and member.job.allowance_s]
    if not newcomers:
        return None
    # One with no profile goes first, or else the busiest, or else the newest.
    member = max(reversed(newcomers), key=lambda m: (m.profile is None, group.timed and m.busy_share))
    refusal = _end_of_trial(_trial(group, member), to_time)
    if refusal is None and (closing := [each for each in newcomers if not each.reversible]):
        # A job is admitted for good only if it is sure to fit, with the newer ones or else without them.
        member = closing[-1]
        refusal = _misfit(_trial(group, member), "high")
        if refusal and len(closing) < len(newcomers):
            older = group.of([m for m in group.members if m is group.members[0] or not m.reversible])
            refusal = _misfit(_trial(older, member), "high")
    return (member, refusal) if refusal else None


def _trial(group: Group, newcomer: Member) -> Trial:
    others = [member for member in group.members if member.task is not newcomer.task]
    return Trial(group.of(others), group, newcomer)


def _end_of_trial(trial: Trial, to_time: Member | None) -> Refusal | None:
    """Say why a trial must end now. A newcomer has the benefit of the doubt while it is being timed."""
    group, job, name = trial.after, trial.newcomer.job, trial.newcomer.task.name
    if any(member.task.alone for member in group.members):
        return filters.rules(trial)
    if refusal := filters.host_cores(trial, {}):
        return refusal
    if to_time is None and job and job.profiling and job.steady:
        return trial.refusal(
            f"its partners have yet to earn the slack for timing {name} alone", "limit", True
        )
    if group.timed:
        return None if to_time else _misfit(trial, "low")
    paying = [member for member in trial.before.members if member.stepping]
    # A newcomer of unknown length starts with no slack, and makes up for its trial later.
    sized = [trial.newcomer] * (trial.newcomer.budget.remaining_s is not None)
    short = next((member for member in (*paying, *sized) if _in_debt(member)), None)
    if job and trial.newcomer.overspent and (job.slowdown_now or 1.0) > job.budget.limit:
        short = trial.newcomer
    if short is None and len(paying) > 1:  # They may need all of their slack for each other.
        plan = best_plan(group.of(paying).entries("low"), TOLERANCE)
        short = None if plan.keeps(TOLERANCE) else paying[plan.pressures.index(plan.worst)]
    if short:
        what = "trial" if trial.newcomer.stepping else "start-up"
        whose = f"its {what}" if short is trial.newcomer else f"the {what} of {name}"
        return trial.refusal(f"{short.task.name} has no slack left for {whose}", "limit", True)
    return filters.measurable(trial) if trial.newcomer.stepping else None


def _in_debt(member: Member, after_pause_s: float = 0.0) -> bool:
    return member.spare_s - after_pause_s < -DEBT * member.noise_s


def _misfit(trial: Trial, figure: Figure) -> Refusal | None:
    """Say why a newcomer is not to be kept, were each slowdown at this figure."""
    if trial.gain("low" if figure == "low" else "likely") < LEAST_GAIN / 2:
        return filters.full(trial)
    # Jobs of unknown length may share for days, and none will leave and so make room for an error.
    lasting = figure == "high" and all(member.budget.remaining_s is None for member in trial.after.members)
    tolerance = TOLERANCE / 5 if lasting else TOLERANCE
    plan = best_plan(trial.after.entries(figure), tolerance)
    return None if plan.keeps(tolerance) else filters.over_limit(trial, plan)


def _pauses(group: Group) -> Plan:
    """Return the pauses that keep every limit, or else that leave the worst-off job nearest to its own."""
    members = group.members
    paused = frozenset(at for at, member in enumerate(members) if member.job and member.job.paused)
    rate = sum(1 / ((member.job and member.job.slowdown_now) or 1.0) for member in members)
    if len(members) < PAIR or (not paused and rate >= 1 and all(m.budget.slack_s() > 0 for m in members)):
        return {}  # No plan pauses a job while sharing pays and all have slack.
    # No job is paused on a guess, or for a newcomer that may yet be put back.
    entries = [
        entry._replace(slowdown=slowdown.low) if group.on_trial or slowdown.guess else entry
        for entry, slowdown in zip(group.entries("likely"), group.slowdowns, strict=True)
    ]
    plan = pauses_for(entries, paused, TOLERANCE * (len(members) > PAIR))
    helped = max(set(range(len(members))) - plan.paused, key=plan.pressures.__getitem__)
    return _paused(
        (members[at] for at in plan.paused), f"to keep the limits beside {members[helped].task.name}"
    )


def _job_to_time(group: Group) -> Member | None:
    """Return a job that needs a profile or a check, if all of the others can afford to stand still for it."""
    due = [
        (m, m.job)
        for m in group.members
        if m.job and m.job.steady and (m.job.profiling or m.job.baseline_due)
    ]
    if not due or any(device.disturbed for device in group.devices):
        return None
    running = [member.task.id for member in group.members if member.job and not member.job.paused]
    member, job = min(due, key=lambda each: (running != [each[0].task.id], not each[1].profiling))
    others = [other for other in group.members if other is not member and other.stepping]
    if running == [member.task.id]:  # It is under way.
        return None if any(map(_in_debt, others)) else member
    pause_s = job.check_s + REACTION_S
    # No forecast can be trusted without a profile, or if only a wrong baseline may speak against the group.
    if job.profiling or (job.allowance_s and group.timed and not group.fits):
        return member if all(other.spare_s > pause_s - other.noise_s for other in others) else None
    if not group.timed or any(_in_debt(other, job.check_s) for other in others):
        return None
    entries = [
        entry._replace(
            budget=entry.budget.after(pause_s) if each is member else entry.budget.after_pause(pause_s)
        )
        for each, entry in zip(group.members, group.entries("likely"), strict=True)
    ]
    tolerance = 2 * TOLERANCE if job.baseline_overdue else 0.0
    return member if best_plan(entries, tolerance).keeps(tolerance) else None
