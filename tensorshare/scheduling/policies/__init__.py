"""A policy turns a view of the cluster into a plan. To add one, add a file and list it here."""

from collections.abc import Callable

from tensorshare.core.scheduling import Policy
from tensorshare.scheduling.policies.blind import Blind
from tensorshare.scheduling.policies.dedicated import Dedicated
from tensorshare.scheduling.policies.default.controller import Controller
from tensorshare.scheduling.policies.fine_grained import FineGrained
from tensorshare.scheduling.policies.lucid import Lucid
from tensorshare.scheduling.policies.paper import Paper
from tensorshare.scheduling.policies.preemptive import LeastAttained, ShortestRemaining
from tensorshare.scheduling.policies.reactive import Reactive
from tensorshare.scheduling.policies.shortest_first import ShortestFirst
from tensorshare.scheduling.policies.themis import Themis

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
