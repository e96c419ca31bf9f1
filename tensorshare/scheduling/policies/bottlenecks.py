"""Says what keeps one more job off each device under the "tensorshare" policy."""

import math
from itertools import islice

from tensorshare.core.queue import Task
from tensorshare.core.records import Bottleneck
from tensorshare.core.scheduling import ClusterView, DeviceView
from tensorshare.scheduling.policies.admission import candidate
from tensorshare.scheduling.policies.joining import Member, Welcome, judge_joining, looser_limit
from tensorshare.scheduling.policies.trials import pair_estimates
from tensorshare.scheduling.selection import WORTHWHILE, judge

MOST_ASKED = 8  # The oldest job of only this many kinds is considered.
_TURN = "the next job waits its turn, as behind an older job or a trial on another device"


def bottlenecks(view: ClusterView) -> dict[tuple[int, str], Bottleneck]:
    """Return why each busy device takes no more, keyed by the id of a job that waits and by the address.

    Of several waiting jobs, the one that the least loosening of a limit would let in is described.
    """
    found = {}
    for device in (device for device in view.by_address.values() if device.jobs):
        heads = (task for task, _ in view.waiting.heads() if device.address in task.devices)
        refusals = [(task.id, _refusal(view, device, task)) for task in islice(heads, MOST_ASKED)]
        if refusals:
            job, why = min(refusals, key=lambda each: (not each[1].passing, each[1].looser_limit or math.inf))
            found[job, device.address] = why
    return found


def _refusal(view: ClusterView, device: DeviceView, task: Task) -> Bottleneck:
    group, newcomer = [Member.of(view, device, job) for job in device.jobs], Member.of(view, device, task)
    host = group[0]
    if len(group) == 1 and host.profile is None:
        return Bottleneck(1, f"{host.task.name} is being profiled", passing=True)
    if len(group) > 1 or newcomer.profile is None or not view.fit(device, host.task, task):
        why = judge_joining(view, device, group, newcomer)
        return Bottleneck(len(group), _TURN, passing=True) if isinstance(why, Welcome) else why
    running = candidate(view, device, host.task)._replace(budget=host.budget, stepping=host.stepping)
    estimates = pair_estimates(view, device, host.task, task)
    verdict = judge(running, candidate(view, device, task), *estimates, device.free)
    if verdict.allowed:
        return Bottleneck(1, _TURN, passing=True)
    upper = max(estimate.upper or math.inf for estimate in estimates)
    limit = looser_limit(upper) if upper < math.inf else 0.0
    if (verdict.throughput or 0.0) < WORTHWHILE or limit <= min(host.task.max_slowdown, task.max_slowdown):
        return Bottleneck(1, verdict.reason)
    return Bottleneck(1, verdict.reason, False, limit, (verdict.throughput or 1.0) - 1)
