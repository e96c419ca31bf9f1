"""The "blind" policy, which shares devices with no regard to limits, as Ray's `num_gpus=0.5` does."""

from tensorshare.core.scheduling import ClusterView, Plan
from tensorshare.scheduling.policies.placing import fill_idle, hosts, pair_up


class Blind:
    """Puts two jobs on each device, in order of arrival."""

    def decide(self, view: ClusterView) -> Plan:
        """Fill the idle devices, and then give each job that runs alone the oldest partner that fits."""
        plan = fill_idle(view)  # Every device gets one job before any gets two.
        pair_up(view, plan, hosts(view, plan), lambda host, task: 0.0)
        return plan
