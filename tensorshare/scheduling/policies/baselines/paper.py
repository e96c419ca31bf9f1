"""The "paper" policy, which is TensorShare as published (Shin et al., 2026), by its authors' summary."""

from tensorshare.core.queue import Task
from tensorshare.core.scheduling import ClusterView, DeviceView, Plan
from tensorshare.scheduling.budget.feasibility import throughput
from tensorshare.scheduling.policies.baselines.pairs import in_pairs


class Paper:
    """Predicts slowdowns, filters pairs on both limits, and selects. No guard acts once the jobs run."""

    def decide(self, view: ClusterView) -> Plan:
        """Fill the idle devices, and then add the partners with the highest predicted throughput."""

        def score(device: DeviceView, host: Task, task: Task) -> float | None:
            mine, theirs = (estimate.slowdown for estimate in view.estimates(device, host, task))
            if not (mine and theirs) or mine > host.max_slowdown or theirs > task.max_slowdown:
                return None
            return rate if (rate := throughput(mine, theirs)) > 1 else None

        return in_pairs(view, score)
