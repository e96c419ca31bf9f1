"""The policies of 04-writing-a-policy.ipynb with its exercises solved, to compare a student's with.

A function that has no docstring is also in the notebook, word for word.
"""

import tensorshare as ts


def oldest_first(view):
    idle = [device for device in view.devices if not device.jobs]
    return {job.id: ts.Placement(device.address) for job, device in zip(view.waiting, idle, strict=False)}


def shortest_first(view):
    idle = [device for device in view.devices if not device.jobs]
    queue = sorted(view.waiting, key=lambda job: view.length_s(view.devices[0], job))
    return {job.id: ts.Placement(device.address) for job, device in zip(queue, idle, strict=False)}


def sharing(accepts):
    def policy(view):
        plan = oldest_first(view)
        for device in view.devices:
            for job in view.waiting if len(device.jobs) == 1 else ():
                host = device.jobs[0].task
                if job.id not in plan and view.fit(device, host, job) and accepts(view, device, host, job):
                    plan[job.id] = ts.Placement(device.address)
                    break
        return plan

    policy.__name__ = accepts.__name__
    return policy


def within_bounds(view, device, host, job):
    both = zip(view.estimates(device, host, job), (host, job), strict=True)
    return all(estimate.upper and estimate.upper <= task.max_slowdown for estimate, task in both)


def one_can_wait(view, device, host, job):
    """Accept a pair if either job could stand still for twice as long as the other takes."""
    budget, length_s = device.jobs[0].budget, view.length_s(device, job)
    if budget.remaining_s is None or length_s is None:
        return False
    return budget.slack_s() > 2 * length_s or (job.max_slowdown - 1) * length_s > 2 * budget.remaining_s


def bold(view, device, host, job):
    """Accept a pair that is within its bounds, or that a guard can keep within its limits."""
    return within_bounds(view, device, host, job) or one_can_wait(view, device, host, job)


def guard(view):
    plan = {}
    for device in view.devices:
        if len(device.jobs) == 2:
            poorer, richer = sorted(device.jobs, key=lambda job: job.budget.slack_s())
            if poorer.budget.slack_s() <= 0:
                plan[richer.task.id] = ts.Placement(device.address, paused=True)
    return plan


def guarded(view):
    """Share boldly, and guard each pair."""
    return sharing(bold)(view) | guard(view)
