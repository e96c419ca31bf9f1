"""Chooses a job's devices: as many as it needs, on as few machines as possible."""

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from itertools import accumulate

from tensorshare.core.queue import Task
from tensorshare.core.scheduling import ClusterView, Placement

Addresses = tuple[str, ...]


def machines_needed(view: ClusterView, workers: int) -> int:
    """Return how many machines a job of this many workers needs, were each as large as the largest."""
    sizes = Counter(device.info.machine for device in view.by_address.values())
    return math.ceil(workers / max(sizes.values()))


def cheapest_devices(view: ClusterView, task: Task, costs: Mapping[str, float]) -> Addresses | None:
    """Return the cheapest devices for a job among those in `costs`, or None if there are too few.

    Of equally cheap sets, the one that leaves the fewest idle devices on its machines is chosen.
    """
    # The usable addresses are grouped by device kind, and then by machine.
    kinds: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    too_small = view.too_small(task)
    for address in sorted(costs, key=costs.__getitem__):
        if address in task.devices and address not in too_small:
            info = view.by_address[address].info
            kinds[info.kind][info.machine].append(address)
    pools = [pool for machines in kinds.values() for pool in machines.values()]
    if not task.spawns and all(len(pool) < task.workers for pool in pools):
        pools = [_spanning(view, task, kind, machines.values(), costs) for kind, machines in kinds.items()]

    def price(pool: list[str]) -> tuple[float, float, int]:
        prices = [costs[address] for address in pool]
        return prices[task.workers - 1], math.fsum(prices[: task.workers]), prices.count(0)

    best = min((pool for pool in pools if len(pool) >= task.workers), key=price, default=None)
    return None if best is None else tuple(best[: task.workers])


def _spanning(
    view: ClusterView, task: Task, kind: str, pools: Iterable[list[str]], costs: Mapping[str, float]
) -> list[str]:
    """Return the devices of the machines that offer the most, the cheapest first.

    No more machines are used than the job would need if all devices were idle.
    """
    sizes = Counter(
        d.info.machine for a, d in view.by_address.items() if d.info.kind == kind and a in task.devices
    )
    count = 1 + bisect_left(list(accumulate(sorted(sizes.values(), reverse=True))), task.workers)
    largest_pools = sorted(pools, key=lambda pool: (-len(pool), costs[pool[-1]]))[:count]
    return sorted((address for pool in largest_pools for address in pool), key=costs.__getitem__)


def placed_in(addresses: Addresses, reason: str = "") -> Placement:
    """Return a placement that starts a job on these devices."""
    return Placement(addresses[0], reason=reason, others=addresses[1:])
