"""The loop of the "tensorshare" policy, which is the same for two jobs or forty.

1. Observe: `group.py` gives each job's account, and its slowdown as measured or else as predicted.
2. Forecast: `forecast.py` plays a group forward, and gives each job's final slowdown.
3. Filter and score: `filters.py` passes a waiting job or says why not, and `admit.py` tries the best.
4. Act: `guard.py` keeps a newcomer, puts it back or pauses jobs, and `move.py` suspends them.
"""

from tensorshare.core.scheduling import ClusterView, Plan
from tensorshare.scheduling.policies.default.admit import Admission
from tensorshare.scheduling.policies.default.group import Group, groups_on
from tensorshare.scheduling.policies.default.guard import guard
from tensorshare.scheduling.policies.default.move import Moves


class Controller:
    """Moves jobs, guards each group, and then tries more jobs wherever nothing else is going on."""

    def __init__(self) -> None:
        self._moves = Moves()
        self._admission = Admission(self._moves.away)
        self.reclaim = self._moves.reclaim  # `ByRun` calls this before it serves any priority.
        # `ByRun` asks once for each priority. These say which devices have been seen at this very moment,
        # and on which of them something was done.
        self._now: float | None = None
        self._seen: set[str] = set()
        self._changed: set[str] = set()

    def decide(self, view: ClusterView) -> Plan:
        """Return the plan for this moment."""
        if view.now != self._now:
            self._now, self._seen, self._changed = view.now, set(), set()
        starts, plan, kept = self._moves.decide(view)
        self._changed.update(placement.device for placement in plan.values())
        open_groups: list[Group] = []
        for group in groups_on(view, view.polled):
            address = group.addresses[0]
            if address not in self._seen:
                actions = guard(group)
                plan = actions | plan
                if any(not placement.paused for placement in actions.values()):
                    self._changed.add(address)
            if self._changed.isdisjoint(group.addresses) and address not in kept:
                open_groups.append(group.without_offers() if address in self._seen else group)
            self._seen.add(address)
        closed = kept | self._changed
        joins = self._admission.decide(view, open_groups, starts, closed)
        self._changed.update(address for placement in joins.values() for address in placement.addresses)
        return joins | plan
