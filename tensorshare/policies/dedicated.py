"""One job on each device, in order of arrival."""

from tensorshare.core.scheduling import ClusterView, Placement, Plan


class Dedicated:
    def decide(self, view: ClusterView) -> Plan:
        plan: Plan = {}
        for address in (device.info.address for device in view.devices if not device.jobs):
            for task in view.waiting:
                if task.id not in plan and address in task.devices:
                    plan[task.id] = Placement(address)
                    break
        return plan
