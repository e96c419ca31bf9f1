"""Which devices a job is to have: all that it needs, on as few machines as can be."""

import math
from collections import defaultdict
from collections.abc import Mapping

from tensorshare.core.queue import Task
from tensorshare.core.scheduling import ClusterView, Placement, machines_needed

Room = tuple[str, ...]


def cheapest_room(view: ClusterView, task: Task, costs: Mapping[str, float]) -> Room | None:
    """Among the devices in `costs`. Of equal rooms, the one that leaves the smallest fragment."""
    machines: dict[str, list[str]] = defaultdict(list)
    for address in sorted(costs, key=costs.__getitem__):
        if address in task.devices:
            machines[view.by_address[address].info.machine].append(address)
    pools = list(machines.values())
    if task.workers > 1 and (count := machines_needed(view, task.workers)) > 1:
        pools.sort(key=lambda pool: (-len(pool), costs[pool[-1]]))
        pools = [sorted((address for pool in pools[:count] for address in pool), key=costs.__getitem__)]

    def price(pool: list[str]) -> tuple[float, float, int]:
        prices = [costs[address] for address in pool]
        return prices[task.workers - 1], math.fsum(prices[: task.workers]), prices.count(0)

    best = min((pool for pool in pools if len(pool) >= task.workers), key=price, default=None)
    return None if best is None else tuple(best[: task.workers])


def placed_in(room: Room, reason: str = "") -> Placement:
    return Placement(room[0], reason=reason, others=room[1:])
