"""The "blind" policy, which ignores limits, as `xargs -P` or Ray's `num_gpus=0.5` does."""

from itertools import islice

from tensorshare.core.queue import PAIR, Task
from tensorshare.core.scheduling import ClusterView, Placement, Plan
from tensorshare.scheduling.policies.baselines.pairs import in_pairs
from tensorshare.scheduling.policies.placing import MOST_KINDS


class Blind:
    """Fills each device up to `max_jobs_per_device`, which is two by default, in order of arrival."""

    def decide(self, view: ClusterView) -> Plan:
        """Give every device a job, then a second, and so on."""
        plan = in_pairs(view)
        if len(plan) == len(view.waiting) or next(iter(view.waiting)).max_jobs_per_device <= PAIR:
            return plan
        groups = {address: [job.task for job in device.jobs] for address, device in view.by_address.items()}
        for job, placement in plan.items():
            groups[placement.device] += filter(None, [view.waiting.get(job)])
        groups = {
            a: tasks
            for a, tasks in groups.items()
            if len(tasks) >= PAIR and all(t.workers == 1 for t in tasks)
        }
        while groups:
            address = min(groups, key=lambda each: len(groups[each]))
            if task := _oldest_that_fits(view, address, groups[address], plan):
                plan[task.id] = Placement(address)
                groups[address].append(task)
            else:
                del groups[address]
        return plan


def _oldest_that_fits(view: ClusterView, address: str, group: list[Task], taken: Plan) -> Task | None:
    """Return the next job for a group. No job overtakes a multi-worker job."""
    for task in sorted(
        (oldest for oldest, _ in islice(view.waiting.heads(taken), MOST_KINDS)), key=lambda t: t.id
    ):
        if task.workers > 1:
            break
        if view.fit(view.by_address[address], *group, task):
            return task
    return None
