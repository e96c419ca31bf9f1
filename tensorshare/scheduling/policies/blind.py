"""Two jobs on each device, in order of arrival, with no regard to limits: what `num_gpus=0.5` does."""

from tensorshare.core.scheduling import ClusterView, Plan
from tensorshare.scheduling.policies.placing import fill_idle, hosts, pair_up


class Blind:
    def decide(self, view: ClusterView) -> Plan:
        plan = fill_idle(view)  # every device gets one job before any gets two
        pair_up(view, plan, hosts(view, plan), lambda host, task: 0.0)
        return plan
