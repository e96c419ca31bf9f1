"""One job on each device, the shortest first. Jobs of unknown length come last, in order of arrival."""

import math

from tensorshare.core.scheduling import ClusterView, Placement, Plan
from tensorshare.policies.placing import idle_devices


class ShortestFirst:
    def decide(self, view: ClusterView) -> Plan:
        plan: Plan = {}
        for device in idle_devices(view):
            tasks = [task for _, task in view.waiting.heads(plan) if device.address in task.devices]
            if tasks:
                task = min(tasks, key=lambda task: (view.length_s(device, task) or math.inf, task.id))
                plan[task.id] = Placement(device.address)
        return plan
