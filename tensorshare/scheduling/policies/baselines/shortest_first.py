"""The "shortest-first" policy, which neither shares devices nor suspends jobs."""

import math

from tensorshare.core.scheduling import ClusterView, Plan
from tensorshare.scheduling.policies.placing import cheapest_devices, idle_devices, placed_in


class ShortestFirst:
    """Puts one job on each device, the shortest first. Jobs of unknown length come last, oldest first."""

    def decide(self, view: ClusterView) -> Plan:
        """Start the shortest waiting jobs that fit on the idle devices."""
        plan: Plan = {}
        idle = {device.address: 0.0 for device in idle_devices(view)}
        while idle:
            first = view.by_address[next(iter(idle))]
            tasks = [task for _, task in view.waiting.heads(plan) if task.workers <= len(idle)]
            tasks.sort(key=lambda task: (view.length_s(first, task) or math.inf, task.id))
            task, addresses = next(
                ((t, found) for t in tasks if (found := cheapest_devices(view, t, idle))), (None, ())
            )
            if task is None:
                break
            plan[task.id] = placed_in(addresses)
            idle = {address: 0.0 for address in idle if address not in addresses}
        return plan
