"""Turns a ranking of all jobs into a plan: which jobs start, and which are suspended to free devices."""

import math
from collections import Counter
from collections.abc import Callable, Container, Sequence

from tensorshare.core.scheduling import ClusterView, Placement, Plan
from tensorshare.scheduling.policies.baselines.claims import Claim
from tensorshare.scheduling.policies.placing import Addresses, cheapest_devices, placed_in

# This tells whether a running job, the first argument, may be suspended for the second.
MayEvict = Callable[[Claim, Claim], bool]
# These are the costs of taking a device. A taken one costs more the higher its job ranks.
_IDLE, _SUSPENDING, _TAKEN = 0.0, 1.0, 2.0


class Allocation:
    """One decision, in which each device goes to the first job in `ranked` that is on it or can have it.

    Args:
        promises: The devices that are being cleared, by the id of the job that is to have them. The caller
            keeps this between decisions, and it is changed in place.
        ranked: The jobs, the most deserving first. A running job that is left out keeps its devices.
        may_evict: Tells whether a running job may be suspended for a waiting one.
    """

    def __init__(
        self, view: ClusterView, promises: dict[int, Addresses], ranked: Sequence[Claim], may_evict: MayEvict
    ) -> None:
        self.plan: Plan = {}
        self._view, self._promises, self._ranked, self._may_evict = view, promises, ranked, may_evict
        # These are the devices that are still to be given out, with the cost of taking each.
        self._open = {
            address: _SUSPENDING if device.jobs else _IDLE
            for address, device in view.by_address.items()
            if all(job.leaving for job in device.jobs)
        }
        self._keep_promises()
        self._holders: dict[str, Claim] = {}
        for rank, claim in enumerate(ranked):
            for address in claim.devices if claim.move_s is not None else ():
                self._holders[address], self._open[address] = claim, _TAKEN + len(ranked) - rank

    def fill(self, urgent: Container[int] = (), compact: bool = False) -> Plan:
        """Give out the devices in the order of the ranking, and return the plan.

        Args:
            urgent: The ids of urgent jobs. While one of them finds no devices, jobs that may prove impossible
                to suspend are kept off the machines that it is nearest to getting.
            compact: Move running jobs to idle devices elsewhere, if that clears a machine for a multi-worker
                job.
        """
        draining: set[str] = set()
        for claim in self._ranked:
            task = claim.task
            if not self._open:
                break
            if claim.devices:
                for address in () if task.id in self.plan else claim.devices:
                    self._open.pop(address, None)
            elif task.id not in self.plan and task.id not in self._promises:
                enough = len(self._open) >= task.workers
                costs = self._costs(claim, draining if claim.move_s is None else ()) if enough else {}
                if addresses := cheapest_devices(self._view, task, costs):
                    self._take(claim, addresses)
                elif not (compact and self._compact(claim, costs)) and task.id in urgent and not draining:
                    draining = self._nearest_machines(claim)
        return self.plan

    def _keep_promises(self) -> None:
        view = self._view
        suspending = {job.task.id for address in self._open for job in view.by_address[address].jobs}
        for job, addresses in list(self._promises.items()):
            task = view.waiting.get(job)
            wanted = all(address in task.devices for address in addresses) if task else job in suspending
            if not wanted or not all(address in self._open for address in addresses):
                del self._promises[job]
            elif self._hand_out(addresses) and task:
                self.plan[job] = placed_in(self._promises.pop(job), "room was made for it")

    def _hand_out(self, addresses: Addresses) -> bool:
        """Take these devices out of the open ones, and tell whether all of them are idle already."""
        return max(self._open.pop(address) for address in addresses) == _IDLE

    def _costs(self, claim: Claim, barred: Container[str]) -> dict[str, float]:
        return {
            address: cost
            for address, cost in self._open.items()
            if address not in barred and (cost < _TAKEN or self._yields(self._holders[address], claim))
        }

    def _yields(self, holder: Claim, claim: Claim) -> bool:
        return holder.task.priority <= claim.task.priority and self._may_evict(holder, claim)

    def _take(self, claim: Claim, addresses: Addresses) -> None:
        for address in addresses:
            if self._open[address] >= _TAKEN:
                self._evict(self._holders[address], f"to make room for {claim.task.name}")
        if not self._hand_out(addresses):
            self._promises[claim.task.id] = addresses
        else:
            self.plan[claim.task.id] = placed_in(addresses)

    def _evict(self, holder: Claim, why: str) -> None:
        self.plan[holder.task.id] = Placement(holder.devices[0], reason=why, suspend=True)
        self._open |= dict.fromkeys(holder.devices, _SUSPENDING)

    def _compact(self, claim: Claim, costs: dict[str, float]) -> bool:
        """Try to clear one machine for a job by moving smaller jobs off it, and tell whether that worked.

        This applies when enough devices can be had, but they are spread over several machines.
        """
        view, workers = self._view, claim.task.workers
        if workers == 1 or len(costs) < workers or max(_machine_sizes(view).values()) < workers:
            return False
        machine_of = {address: device.info.machine for address, device in view.by_address.items()}
        for machine, have in Counter(machine_of[address] for address in costs).most_common():
            spare = {a: cost for a, cost in costs.items() if cost == _IDLE and machine_of[a] != machine}
            movers = {
                h.task.id: h for a, h in self._holders.items() if machine_of[a] == machine and a not in costs
            }
            moves: list[tuple[Claim, Addresses]] = []
            for mover in sorted(movers.values(), key=lambda mover: (mover.task.workers, -mover.likely_s)):
                # It is cheaper to wait for a job that is about to end than to move it.
                pays = mover.likely_s > 2 * (mover.move_s or math.inf) < claim.likely_s
                able = pays and not mover.anchored and mover.task.id not in self.plan
                if able and have < workers and (addresses := cheapest_devices(view, mover.task, spare)):
                    moves.append((mover, addresses))
                    have += mover.task.workers
                    spare = {address: cost for address, cost in spare.items() if address not in addresses}
            if have >= workers:
                for mover, addresses in moves:
                    self._evict(mover, f"moved, to make room for {claim.task.name}")
                    self._promises[mover.task.id] = addresses
                    self._hand_out(addresses)
                here = {a: c for a, c in self._costs(claim, ()).items() if machine_of[a] == machine}
                if addresses := cheapest_devices(view, claim.task, here):
                    self._take(claim, addresses)
                return True
        return False

    def _nearest_machines(self, claim: Claim) -> set[str]:
        """Return the open devices of those machines on which the job lacks the fewest devices."""
        view = self._view
        sizes = _machine_sizes(view)
        count = math.ceil(claim.task.workers / max(sizes.values()))
        free = Counter(view.by_address[address].info.machine for address in self._open)
        large = [machine for machine in sizes if sizes[machine] * count >= claim.task.workers]
        chosen = sorted(large, key=lambda machine: -free[machine])[:count]
        return {address for address in self._open if view.by_address[address].info.machine in chosen}


def _machine_sizes(view: ClusterView) -> Counter[str]:
    return Counter(device.info.machine for device in view.by_address.values())
