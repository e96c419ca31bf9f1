"""The filters through which a job must pass to be tried in a group. Each passes it, or says why not."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import combinations

from tensorshare.core.budget import BASELINE_ERROR, REACTION_S, TIMED_S
from tensorshare.core.memory import Memory, check_memory
from tensorshare.core.phases import Phase
from tensorshare.core.queue import MOST_JOBS_PER_DEVICE, PAIR
from tensorshare.core.records import Cause, Refusal
from tensorshare.core.scheduling import DeviceView, Plan
from tensorshare.scheduling.engine.profiler import IN_COMPANY_S
from tensorshare.scheduling.policies.default.forecast import Forecast, best_plan
from tensorshare.scheduling.policies.default.group import Figure, Group
from tensorshare.scheduling.policies.default.member import SILENT_S, Member

LEAST_GAIN = 0.05  # One more job is worth trying only if it adds this many solo seconds of work a second.
# So many jobs at most are put back on a device, or are being tried at a size that has never been timed. The
# last place is kept for a job that is sure to fit.
MOST_PUT_BACK = 4
TRIAL_STEPS = 8  # A trial takes this many steps, if they last longer than it otherwise would.
STRANGER_MEMORY_SHARE = 0.2  # A job of unknown size joins only jobs that use this little of the memory.
# A job's peak memory may lie ahead, as in its first validation. Three jobs or more leave room for this many
# times each peak, until the job's length is known because a sibling has run to its end.
UNFINISHED_PEAK = 1.5
CORE_WAIT = 0.02  # A job is short of cores once it loses this share of its time in waiting for one.


class Trial:
    """A group as it would be with one more job, or as it is with its newest."""

    def __init__(self, before: Group, after: Group, newcomer: Member) -> None:
        self.before, self.after, self.newcomer, self.view = before, after, newcomer, after.view
        self._plans: dict[Figure, Forecast] = {}

    def plan(self, figure: Figure) -> Forecast:
        """Return the best plan for the group, with each slowdown at this figure."""
        if figure not in self._plans:
            same = figure != "likely" and all(getattr(s, figure) == s.likely for s in self.after.slowdowns)
            self._plans[figure] = self.plan("likely") if same else best_plan(self.after.entries(figure))
        return self._plans[figure]

    def gain(self, figure: Figure) -> float:
        """Return the solo seconds of work that the newcomer adds in each second, while all run."""
        return (self.after.rate(figure) - self.rate_before) / self.newcomer.task.workers

    @cached_property
    def rate_before(self) -> float:
        """The throughput of the group without the newcomer."""
        return self.before.rate("likely")

    def fits(self, figure: Figure) -> bool:
        """Tell whether the newcomer would be kept, were each slowdown at this figure."""
        return self.gain(figure) >= LEAST_GAIN and self.plan(figure).keeps()

    @cached_property
    def sure(self) -> bool:
        """Whether the newcomer is all but certain to be kept."""
        return self.newcomer.profile is not None and self.fits("likely") and self.plan("high").keeps()

    @property
    def repeats(self) -> bool:
        """Whether the newcomer has run before, and such a group has been timed."""
        has_run = self.newcomer.stepping or self.newcomer.task.resume_state is not None
        return has_run and all(each.measured for each in self.after.slowdowns)

    @property
    def pinned(self) -> bool:
        """Whether the user has pinned the newcomer to a job of the group."""
        return any(member.task.pinned == self.newcomer.task.id for member in self.before.members)

    def refusal(self, reason: str, cause: Cause = "other", passing: bool = False) -> Refusal:
        """Return the refusal of the newcomer for this reason."""
        return Refusal(len(self.before.members), reason, cause, passing)


Filter = Callable[[Trial], Refusal | None]


def open_device(trial: Trial) -> Refusal | None:
    """Refuse a device that is drained, faulty or in other hands. A put-back job may go on there alone."""
    if trial.newcomer.job and not trial.before.members:
        return None
    reason = next(filter(None, map(trial.view.closed.get, trial.newcomer.addresses)), "")
    return trial.refusal(reason) if reason else None


def rules(trial: Trial) -> Refusal | None:
    """Refuse a job that the user, the driver or its own nature keeps from these partners."""
    newcomer, name = trial.newcomer, trial.newcomer.task.name
    for device, group in _by_device(trial):
        if len(group) > (most := min(member.task.max_jobs_per_device for member in group)):
            return trial.refusal(f"max_jobs_per_device is {most}")
        if len(group) + len(device.put_back) > MOST_JOBS_PER_DEVICE + (newcomer.job is not None):
            return trial.refusal(f"a device holds at most {MOST_JOBS_PER_DEVICE} jobs")
        if device.info.exclusive:
            return trial.refusal(f"{device.info.name} is in exclusive compute mode")
        for member in group:
            task, profile = member.task, member.profile
            if task.alone or task.max_slowdown == 1:
                return trial.refusal(f"{task.name} runs alone")
            if profile and profile.own_clock:
                return trial.refusal(
                    f"{task.name} runs alone, since such a job has stopped by its own wall clock"
                )
            if name in task.apart or task.name in newcomer.task.apart:
                return trial.refusal(f"{name} is forbidden to share with {task.name}")
            partner = None if task.pinned is None else trial.view.waiting.get(task.pinned)
            if partner and (len(group) > PAIR or all(each.task.id != partner.id for each in group)):
                return trial.refusal(
                    f"{task.name} is pinned to {partner.name}, so it shares with no other job"
                )
    return None


def steps(trial: Trial) -> Refusal | None:
    """Refuse to hold a limit where a job shows no steps, or several processes that step by themselves."""
    members = trial.after.members
    if any(member.task.max_slowdown < math.inf for member in members):
        for member in members:
            if member.stepless:
                why = "shows no steps, so no limit can be held. With max_slowdown=math.inf, such jobs share"
                return trial.refusal(f"{member.task.name} {why}")
        counts = {
            m.profile.workers for m in members if m.task.workers == 1 and m.profile and m.profile.workers
        }
        if len(counts) > 1:
            return trial.refusal(f"worker counts differ: {min(counts)} and {max(counts)}")
    return None


def memory(trial: Trial) -> Refusal | None:
    """Refuse a job whose memory does not fit beside that of the group, and of the jobs that are put back."""
    view, newcomer = trial.view, trial.newcomer
    for device in (device for device in trial.after.devices if device.address in newcomer.addresses):
        holders = [m for m in (*trial.after.members, *trial.after.put_back) if device.address in m.addresses]
        if newcomer.job and not any(device.address in member.addresses for member in trial.before.members):
            continue  # It holds its memory already, and nothing else would ever free the device.
        if any(view.overflows(device, a.task, b.task) for a, b in combinations(holders, 2)) or (
            len(holders) > PAIR
            and view.predictor.ran_out(device.info.kind, [m.task.workload for m in holders])
        ):
            return trial.refusal("memory: a job has run out of it in such a group", "memory")
        if newcomer.job is None and (reason := view.host_lacks(newcomer.task, device.address)):
            return trial.refusal(reason, "memory")
        if device.memory_mib == math.inf:
            continue
        needs, unknown = [], newcomer.profile is None and not newcomer.stepping
        for member in holders:
            seen_mib = member.job.memory_mib if member.job else None
            need = Memory.needed_by(member.profile, seen_mib) if member.profile else Memory(seen_mib)
            if unknown:
                need = need.times(1 / STRANGER_MEMORY_SHARE) if member is not newcomer else Memory(0.0)
            elif (len(holders) > PAIR or member.stepless) and member.task.steps is None:
                need = need.times(UNFINISHED_PEAK)
            needs.append(need)
        fit = check_memory(needs, device.free)
        if fit.fits is False and unknown:
            return trial.refusal(
                f"memory: that of {newcomer.task.name} is unknown, and the device is not nearly empty",
                "memory",
            )
        if not fit.fits:
            return trial.refusal(fit.reason, "memory", passing=fit.fits is None)
    return None


def host_cores(trial: Trial, planned: Plan) -> Refusal | None:
    """Refuse a job if the machine's cores are taken, by the jobs of this device and of its neighbours.

    Args:
        planned: The jobs that are about to start or go on, on any device.
    """
    view, group = trial.view, trial.after
    wanted = sum(member.profile.host_share or 0.0 for member in group.members if member.profile)
    for address, device in view.by_address.items() if wanted else ():
        if device.info.machine != group.devices[0].info.machine or address in group.addresses:
            continue
        for job in device.jobs:
            if job.core_wait > CORE_WAIT and job.budget.slack_s() < -REACTION_S:
                reason = f"host cores: {job.task.name} on {device.info.name} is short of them"
                return trial.refusal(reason, "host cores", passing=True)
        tasks = [
            job.task for job in (*device.jobs, *(job for job in device.put_back if job.task.id in planned))
        ]
        tasks += filter(
            None, (view.waiting.get(job) for job, to in planned.items() if address in to.addresses)
        )
        profiles = (view.predictor.profile(device.info.kind, task.workload) for task in tasks)
        wanted += sum(profile.host_share or 0.0 for profile in profiles if profile)
    if wanted > 1:
        return trial.refusal(f"host cores: the jobs would want {wanted:.0%} of them", "host cores")
    return None


def pays(trial: Trial) -> Refusal | None:
    """Refuse a job with which the device would get little more done."""
    doubtful = len(trial.after.members) <= PAIR or any(each.guess for each in trial.after.slowdowns)
    figure: Figure = "low" if doubtful and trial.newcomer.triable and not trial.repeats else "likely"
    return full(trial) if trial.gain(figure) < LEAST_GAIN else None


def full(trial: Trial) -> Refusal:
    """Return the refusal of a job that does not pay."""
    if len(trial.after.members) > PAIR:
        return trial.refusal("the device is full: one more would get little more done", "full")
    a, b = (each.likely for each in trial.after.slowdowns)
    return trial.refusal(
        f"sharing does not pay here: slowdowns of {a:.2f}x and {b:.2f}x, {_source(trial)}", "full"
    )


def limit(trial: Trial) -> Refusal | None:
    """Refuse a job with which no plan keeps every limit. One that cannot be put back must be sure to fit."""
    figure: Figure = "low" if trial.newcomer.triable else "high"
    # A job has the benefit of the doubt once. The wait of a suspended job counts, so waiting is no safer.
    if trial.repeats and (trial.newcomer.triable or trial.newcomer.task.resume_state):
        figure = "likely"
    if figure == "low" and trial.plan("likely").keeps():
        return None
    return None if trial.plan(figure).keeps() else over_limit(trial, trial.plan(figure))


def over_limit(trial: Trial, plan: Forecast) -> Refusal:
    """Return the refusal of a job with which a limit would be missed, and the limit that would let it in."""
    at = max(range(len(plan.pressures)), key=plan.pressures.__getitem__)
    task, slowdown = trial.after.members[at].task, trial.after.slowdowns[at]
    if slowdown.guess:
        return trial.refusal(
            f"the slowdown of {task.name} is unknown, and it has no slack for a trial", "limit"
        )
    if slowdown.high + BASELINE_ERROR <= task.max_slowdown:
        return trial.refusal(f"{task.name} has no slack left", "limit", passing=True)
    how = "over" if slowdown.likely > task.max_slowdown else "too near"
    reason = f"{task.name} would slow by {slowdown.likely:.2f}x, {_source(trial)}, {how} its limit"
    reason += f" of {task.max_slowdown:g}"
    looser = math.ceil(20 * (max(each.high for each in trial.after.slowdowns) + BASELINE_ERROR) + 1e-6) / 20
    gain = trial.gain("likely") * trial.newcomer.task.workers / trial.rate_before
    return Refusal(len(trial.before.members), reason, "limit", False, *((looser, gain) if gain > 0 else ()))


def _source(trial: Trial) -> str:
    return "as measured" if all(each.measured for each in trial.after.slowdowns) else "as predicted"


def unsettled(group: Group) -> Refusal | None:
    """Say why no job at all may join a group for the moment."""
    for member in group.members:
        job, name = member.job, member.task.name
        if job and job.phase not in (Phase.RUNNING, Phase.PUT_BACK):
            return Refusal(len(group.members), f"{name} is {job.phase.value}")
        if not member.stepless and (
            member.profile is None or (job and (job.profiling or job.baseline_overdue))
        ):
            why = "must first be timed alone" if member.stepping else "has yet to take a step"
            return Refusal(len(group.members), f"{name} {why}", passing=member.stepping)
    return None


def room_to_put_back(trial: Trial) -> Refusal | None:
    """Try a few jobs at a time, and one that may well not fit by itself, so that each can be put back."""
    group, size = trial.before, len(trial.after.members)
    waiting = len(trial.after.put_back)
    if trial.newcomer.job is None and (
        waiting >= MOST_PUT_BACK or (waiting == MOST_PUT_BACK - 1 and not trial.sure)
    ):
        return trial.refusal(f"{waiting} jobs are put back on the device already")
    untimed = sum(_is_untimed(member) for member in group.members[1:])
    if not untimed and (not group.on_trial or group.fits):
        return None
    timed_size = max(
        trial.view.predictor.timed_size(group.kind, member.task.workload) for member in group.members
    )
    if (
        untimed
        and trial.newcomer.profile
        and trial.fits("likely")
        and (size <= timed_size or untimed + waiting < MOST_PUT_BACK)
    ):
        return None
    return trial.refusal("the group grows in steps, and its newest jobs must first be timed", passing=True)


def _is_untimed(member: Member) -> bool:
    job = member.job
    if job and member.stepless:
        return job.segment_s < SILENT_S
    return job is None or (member.reversible and not job.slowdown_now)


def measurable(trial: Trial) -> Refusal | None:
    """Try a job that may not fit only while the group can be timed, so that its allowance is not wasted."""
    silent = [member for member in trial.before.members if member.job and member.job.in_gap]
    if any(device.disturbed for device in trial.after.devices):
        why = "another program uses the device, so nothing can be timed"
    elif 2 * len(silent) > len(trial.before.members):
        why = f"{silent[0].task.name} is taking no steps just now"
    else:
        return None
    return None if trial.sure else trial.refusal(why, passing=True)


def slack(trial: Trial) -> Refusal | None:
    """Refuse a trial that the running jobs cannot pay for out of the slack that they have."""
    newcomer, job = trial.newcomer, trial.newcomer.job
    profile = newcomer.profile or next((m.profile for m in trial.before.members), None)
    startup_s = 0.0 if newcomer.stepping else (profile and profile.startup_s) or 0.0
    if newcomer.reversible and newcomer.task.workers == 1:
        startup_s = min(startup_s, 1.0)  # Such a start-up can be put back at any moment.
    trial_s = max(2 * TIMED_S, TRIAL_STEPS * newcomer.step_s)
    alone_s = job.check_s if job and job.profiling else IN_COMPANY_S * (newcomer.profile is None)
    pause_s = alone_s and max(IN_COMPANY_S, alone_s) + REACTION_S
    # A trial that keeps being cut short teaches nothing, so each further one waits for more slack.
    margin_s = min(trial_s, 2 * REACTION_S * (job.put_backs - 1)) if job and not trial.repeats else 0.0
    for at, (member, slowdown) in enumerate(zip(trial.after.members, trial.after.slowdowns, strict=True)):
        known = member.budget.remaining_s is not None
        if member.budget.limit == math.inf or not (known if member is newcomer else member.stepping):
            continue
        earns = 1.0 if known else member.budget.limit - BASELINE_ERROR
        # A trial that goes worse than expected is ended early, if the newcomer can be put back.
        spans, cost_s = [(trial_s, slowdown.likely if newcomer.reversible else slowdown.high)], 0.0
        if member is not newcomer:  # At worst a start-up wants the whole device.
            spans.append((startup_s, trial.before.slowdowns[at].likely + member.busy_share))
            cost_s = pause_s + margin_s
        cost_s += sum(seconds * max(0.0, 1 - earns / slowed) for seconds, slowed in spans)
        if member.spare_s < cost_s - member.noise_s * (cost_s <= REACTION_S):
            reason = f"{member.task.name} has too little slack for a trial"
            return trial.refusal(reason + " so far" * (not known), "limit", passing=not known)
    return None


def _by_device(trial: Trial) -> list[tuple[DeviceView, Sequence[Member]]]:
    """List each device on which the newcomer would have company, with all jobs that would run there."""
    found = [
        (device, [member for member in trial.after.members if device.address in member.addresses])
        for device in trial.after.devices
        if device.address in trial.newcomer.addresses
    ]
    return [(device, group) for device, group in found if len(group) > 1]
