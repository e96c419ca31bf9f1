"""A policy turns a view of the cluster into a plan. To add one, add a file and list it here."""

from collections.abc import Callable

from tensorshare.core.scheduling import Policy
from tensorshare.policies.blind import Blind
from tensorshare.policies.dedicated import Dedicated
from tensorshare.policies.guarded import Guarded
from tensorshare.policies.lucid import Lucid
from tensorshare.policies.paper import Paper
from tensorshare.policies.reactive import Reactive
from tensorshare.policies.shortest_first import ShortestFirst

POLICIES: dict[str, Callable[[], Policy]] = {
    "tensorshare": Guarded,
    "dedicated": Dedicated,
    "blind": Blind,
    "shortest-first": ShortestFirst,
    "reactive": Reactive,
    "paper": Paper,
    "lucid": Lucid,
}
WITHOUT_PREDICTIONS = ("dedicated", "blind", "shortest-first", "reactive")
