"""Helps the policies to choose a job's devices, to fill the idle ones, and to read a long queue."""

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Mapping
from itertools import accumulate, islice

from tensorshare.core.queue import Task
from tensorshare.core.scheduling import ClusterView, DeviceView, Placement, Plan

MOST_KINDS = 48  # At most this many kinds of waiting job are considered as partners.

Addresses = tuple[str, ...]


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


def idle_devices(view: ClusterView) -> list[DeviceView]:
    """List the devices with no job, by the whole GiB that other programs hold of each, the fewest first.

    The list is empty if no job is waiting.
    """
    idle = [device for device in view.by_address.values() if not device.all_jobs] if view.waiting else []
    return sorted(idle, key=lambda device: (device.others_mib or 0.0) // 1024)


def fill_idle(view: ClusterView, reason: str = "", placed: Plan | None = None) -> Plan:
    """Return `placed` with the oldest job added for each idle device.

    Only one job of a pinned pair is placed. No job overtakes a multi-worker job, since that one might
    otherwise never find enough devices free.
    """
    plan = dict(placed or {})
    idle = idle_devices(view)
    for task in view.waiting if idle else ():
        if task.id in plan or task.pinned in plan:
            continue
        if (partner := None if task.pinned is None else view.waiting.get(task.pinned)) is not None:
            task = max(task, partner, key=lambda job: job.workers)  # The smaller job will join the larger.
        if task.workers > 1:
            if not start_on_several(view, task, idle, plan, reason):
                break
        elif device := next((d for d in idle if view.may_take(d.address, task)), None):
            plan[task.id] = Placement(device.address, reason=reason)
            idle = [other for other in idle if other is not device]
        if not idle:
            break
    return plan


def start_on_several(
    view: ClusterView, task: Task, idle: list[DeviceView], plan: Plan, reason: str = ""
) -> bool:
    """Plan a multi-worker job on devices that are taken out of `idle`, and tell whether it had enough."""
    addresses = cheapest_devices(view, task, {device.address: 0.0 for device in idle})
    if addresses:
        plan[task.id] = placed_in(addresses, reason)
        idle[:] = [device for device in idle if device.address not in addresses]
    return addresses is not None


def heads_for(view: ClusterView, address: str, taken: Container[int]) -> list[Task]:
    """List the oldest and the shortest job of each kind that may use a device, less those in `taken`."""
    heads = islice((pair for pair in view.waiting.heads(taken) if address in pair[0].devices), MOST_KINDS)
    return [task for a, b in heads for task in ((a,) if a is b else (a, b))]
