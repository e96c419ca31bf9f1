"""Which devices a job is to have: all that it needs, on as few machines as can be."""

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from itertools import accumulate

from tensorshare.core.queue import Task
from tensorshare.core.scheduling import ClusterView, Placement

Addresses = tuple[str, ...]


def machines_needed(view: ClusterView, workers: int) -> int:
    sizes = Counter(device.info.machine for device in view.by_address.values())
    return math.ceil(workers / max(sizes.values()))


def cheapest_devices(view: ClusterView, task: Task, costs: Mapping[str, float]) -> Addresses | None:
    """Among the devices in `costs`. Of equal rooms, the one that leaves the smallest fragment."""
    kinds: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))  # and then by machine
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
    """The devices of the roomiest machines: no more machines than it would take were all idle."""
    sizes = Counter(
        d.info.machine for a, d in view.by_address.items() if d.info.kind == kind and a in task.devices
    )
    count = 1 + bisect_left(list(accumulate(sorted(sizes.values(), reverse=True))), task.workers)
    roomiest = sorted(pools, key=lambda pool: (-len(pool), costs[pool[-1]]))[:count]
    return sorted((address for pool in roomiest for address in pool), key=costs.__getitem__)


def placed_in(addresses: Addresses, reason: str = "") -> Placement:
    return Placement(addresses[0], reason=reason, others=addresses[1:])
