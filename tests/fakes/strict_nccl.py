"""Holds gloo's process groups to NCCL's rule, and has them report NCCL as their backend.

The rule is from the docstring of `torch.distributed.new_group`: once an asynchronous collective has been
issued on one NCCL group, it must be waited for before another is used. NCCL's guide says that the ranks may
otherwise deadlock. A group that asks for gloo by name is exempt.
"""

import torch.distributed as dist

unfinished = {}  # This has the group of each collective that has not been waited for.
_of_gloo = []


class _Work:
    def __init__(self, work, group):
        self._work, self.get_future, unfinished[self] = work, work.get_future, group

    def wait(self):
        unfinished.pop(self, None)
        return self._work.wait()


def _use(group):
    if group not in _of_gloo and any(other is not group for other in unfinished.values()):
        raise RuntimeError("Two NCCL groups are in use at once.")


def install():
    new_group, all_reduce, broadcast = dist.new_group, dist.all_reduce, dist._broadcast_coalesced

    def checked_new_group(backend=None):
        group = new_group(backend=backend)
        _of_gloo.extend([group] * (backend == "gloo"))
        return group

    def checked_all_reduce(tensor, op=dist.ReduceOp.SUM, group=None, async_op=False):
        _use(group := group or dist.group.WORLD)
        work = all_reduce(tensor, op, group, async_op)
        return _Work(work, group) if async_op and group not in _of_gloo else work

    def checked_broadcast(group, *arguments):
        _use(group)
        if group not in _of_gloo:  # A group runs its collectives in order, so this waits for the rest.
            unfinished.clear()
        broadcast(group, *arguments)

    dist.new_group, dist.all_reduce = checked_new_group, checked_all_reduce
    dist._broadcast_coalesced, dist.get_backend_config = checked_broadcast, lambda: "cpu:nccl"
