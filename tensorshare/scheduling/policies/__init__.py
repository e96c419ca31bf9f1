"""A policy turns a view of the cluster into a plan. To add one, add a file and list it here."""

from collections.abc import Callable

from tensorshare.core.scheduling import Policy
from tensorshare.scheduling.policies.baselines.blind import Blind
from tensorshare.scheduling.policies.baselines.dedicated import Dedicated
from tensorshare.scheduling.policies.baselines.fine_grained import FineGrained
from tensorshare.scheduling.policies.baselines.lucid import Lucid
from tensorshare.scheduling.policies.baselines.paper import Paper
from tensorshare.scheduling.policies.baselines.preemptive import LeastAttained, ShortestRemaining
from tensorshare.scheduling.policies.baselines.reactive import Reactive
from tensorshare.scheduling.policies.baselines.shortest_first import ShortestFirst
from tensorshare.scheduling.policies.baselines.themis import Themis
from tensorshare.scheduling.policies.default.controller import Controller

# The sharing policies are for comparing ways to share a device. The preemptive policies give each job devices
# of its own, and ignore its slowdown limit.
SHARING_POLICIES: dict[str, Callable[[], Policy]] = {
    "tensorshare": Controller,
    "dedicated": Dedicated,
    "blind": Blind,
    "shortest-first": ShortestFirst,
    "reactive": Reactive,
    "paper": Paper,
    "lucid": Lucid,
}
PREEMPTIVE_POLICIES: dict[str, Callable[[], Policy]] = {
    "fine-grained": FineGrained,
    "themis": Themis,
    "least-attained": LeastAttained,
    "shortest-remaining": ShortestRemaining,
}
POLICIES = SHARING_POLICIES | PREEMPTIVE_POLICIES
WITHOUT_PREDICTIONS = ("dedicated", "blind", "shortest-first", "reactive", *PREEMPTIVE_POLICIES)
