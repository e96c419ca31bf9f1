"""The "dedicated" policy, under which no two jobs share a device."""

from tensorshare.core.scheduling import ClusterView, Plan
from tensorshare.scheduling.policies.placing import fill_idle


class Dedicated:
    """Puts one job on each device, in order of arrival."""

    def decide(self, view: ClusterView) -> Plan:
        """Start the oldest waiting jobs on the idle devices."""
        return fill_idle(view)
