"""Two jobs on each device, in order of arrival, with no regard to limits: what `num_gpus=0.5` does."""

from tensorshare.core.scheduling import SLOTS, ClusterView, DeviceView, Placement, Plan, Task
from tensorshare.selection import reserved_mib


class Blind:
    def decide(self, view: ClusterView) -> Plan:
        plan: Plan = {}
        tenants = {device.info.address: [job.task for job in device.jobs] for device in view.devices}
        for slot in range(SLOTS):  # every device gets one job before any gets two
            for device in view.devices:
                address = device.info.address
                if len(tenants[address]) != slot or (slot and device.info.exclusive):
                    continue
                for task in view.waiting:
                    company = [*tenants[address], task]
                    if task.id not in plan and address in task.devices and _may_fit(view, device, company):
                        plan[task.id] = Placement(address)
                        tenants[address] = company
                        break
        return plan


def _may_fit(view: ClusterView, device: DeviceView, tasks: list[Task]) -> bool:
    """False only if profiles show that the jobs cannot fit."""
    profiles = [view.predictor.profile(device.info.kind, task.workload) for task in tasks]
    peaks_mib = [profile.peak_memory_mib for profile in profiles if profile and profile.peak_memory_mib]
    return len(tasks) == 1 or device.memory_mib is None or reserved_mib(*peaks_mib) <= device.memory_mib
