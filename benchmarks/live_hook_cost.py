"""Part of live.py: times an optimizer step with and without the hook, by turns in one process.

Each timing follows 20 ms of real work, so that the hook meets the cold caches of a real loop.
"""

import json
import statistics
import time

import torch
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
hooks = [(table, dict(table)) for table in (_global_optimizer_pre_hooks, _global_optimizer_post_hooks)]
assert all(saved for _, saved in hooks), "this must run as a tensorshare job"
optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.1)
matrix = torch.randn(384, 384)
took_s: dict[bool, list[float]] = {True: [], False: []}
for turn in range(1200):
    watched = turn // 20 % 2 == 0  # in blocks, since the hook does more on some steps than on others
    for table, saved in hooks:
        table.clear()
        table.update(saved if watched else {})
    until = time.perf_counter() + 0.02
    while time.perf_counter() < until:
        (matrix @ matrix).sum().item()
    began = time.perf_counter()
    optimizer.step()
    took_s[watched].append(time.perf_counter() - began)
# The mean of each block counts the costly steps; the median of the blocks drops those that were preempted.
typical_s = {
    watched: statistics.median(statistics.fmean(times[start : start + 20]) for start in range(0, 600, 20))
    for watched, times in took_s.items()
}
print(json.dumps({"hook_s": typical_s[True] - typical_s[False]}))
