"""The "paper" policy, which is TensorShare as published (Shin et al., 2026)."""

from tensorshare.core.queue import Task
from tensorshare.core.scheduling import ClusterView, Plan
from tensorshare.scheduling.budget.feasibility import throughput
from tensorshare.scheduling.policies.placing import Host, fill_idle, hosts, pair_up


class Paper:
    """Predicts slowdowns, filters pairs on both limits, and selects. No guard acts once the jobs run."""

    def decide(self, view: ClusterView) -> Plan:
        """Fill the idle devices, and then add the partners with the highest predicted throughput."""

        def score(host: Host, task: Task) -> float | None:
            mine, theirs = (estimate.slowdown for estimate in view.estimates(host.device, host.task, task))
            if not (mine and theirs) or mine > host.task.max_slowdown or theirs > task.max_slowdown:
                return None
            return rate if (rate := throughput(mine, theirs)) > 1 else None

        plan = fill_idle(view)
        pair_up(view, plan, hosts(view, plan), score)
        return plan
