"""One job on each device, in order of arrival."""

from tensorshare.core.scheduling import ClusterView, Plan
from tensorshare.scheduling.policies.placing import fill_idle


class Dedicated:
    def decide(self, view: ClusterView) -> Plan:
        return fill_idle(view)
