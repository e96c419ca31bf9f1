"""A policy turns a view of the cluster into a plan. To add one, add a file and list it here."""

from collections.abc import Callable

from tensorshare.core.scheduling import Policy
from tensorshare.policies.blind import Blind
from tensorshare.policies.dedicated import Dedicated
from tensorshare.policies.guarded import Guarded

POLICIES: dict[str, Callable[[], Policy]] = {"tensorshare": Guarded, "dedicated": Dedicated, "blind": Blind}
