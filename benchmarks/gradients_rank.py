"""One rank of `gradients.py`. Rank 0 prints the median step time of each method, as JSON."""

import argparse
import json
import os
import statistics
import subprocess
import time
from collections import defaultdict
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from tensorshare.gradients import plan
from tensorshare.gradients.model import ScheduledModel

BUCKETS_MB = (0.25, 1, 3, 8, 25)
LEAD_STEPS, TIMED_STEPS = 2, 5  # A run's first steps are not timed, since no transfer is under way in them.


def build(name: str) -> tuple[nn.Module, torch.Tensor]:
    torch.manual_seed(0)
    if name == "linear":
        layers = [part for _ in range(10) for part in (nn.Linear(900, 900), nn.ReLU())]
        return nn.Sequential(*layers), torch.randn(384, 900)
    if name == "transformer":
        layers = [nn.TransformerEncoderLayer(256, 4, 1024, 0.0, batch_first=True) for _ in range(6)]
        return nn.Sequential(*layers), torch.randn(8, 64, 256)
    layers, before = [], 3
    for width in (32, 64, 128, 256):  # As in VGG, the early layers compute and the late ones are large.
        for inputs in (before, width):
            layers += [nn.Conv2d(inputs, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU()]
        layers, before = [*layers, nn.MaxPool2d(2)], width
    head = [nn.Flatten(), nn.Linear(1024, 512), nn.ReLU(), nn.Linear(512, 10)]
    return nn.Sequential(*layers, *head), torch.randn(32, 3, 32, 32)


class Trainer:
    """A model of its own, under DDP with this bucket size, under a planner, or by itself."""

    def __init__(self, name: str, method: float | plan.Planner | None = None) -> None:
        self.model, self.batch = build(name)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-3, momentum=0.9)
        self.size = sum(parameter.numel() for parameter in self.model.parameters())
        self.backward_s: list[float] = []
        if callable(method):
            self.model = ScheduledModel(self.model, self.optimizer, method)
        elif method:
            self.model = DistributedDataParallel(self.model, bucket_cap_mb=method)

    def step(self) -> None:
        self.optimizer.zero_grad()
        loss = self.model(self.batch).square().mean()
        began = time.perf_counter()
        loss.backward()
        self.backward_s.append(time.perf_counter() - began)
        self.optimizer.step()

    def run(self, lead_steps: int = LEAD_STEPS) -> float:
        seconds = timed(self.step, lead_steps)
        self.model.state_dict()  # This finishes the transfers, so that they do not slow the next method.
        return seconds


def timed(step: Callable[[], object], lead_steps: int = LEAD_STEPS) -> float:
    """Return the mean time of a step on the slower rank."""
    dist.barrier()
    for _ in range(lead_steps):
        step()
    began = time.perf_counter()
    for _ in range(TIMED_STEPS):
        step()
    seconds = torch.tensor((time.perf_counter() - began) / TIMED_STEPS)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.item()


def limit(bits_per_s: float) -> None:
    if dist.get_rank() == 0:
        command = f"tc qdisc replace dev lo root tbf rate {bits_per_s:.0f}bit burst 256kb latency 400ms"
        subprocess.run(command.split(), check=True)
    dist.barrier()


def medians(runs: dict[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    seconds, names = defaultdict(list), list(runs)
    for turn in range(rounds):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            seconds[name].append(runs[name]())
    return {name: statistics.median(each) for name, each in seconds.items()}


def after_halving(name: str, rate: float, rounds: int) -> dict[str, float]:
    adapting, fresh = Trainer(name, plan.in_blocks), Trainer(name, plan.in_blocks)

    def adapted() -> float:
        limit(rate)
        adapting.run(5)
        limit(rate / 2)
        return adapting.run(20)

    limit(rate / 2)
    fresh.run(5)
    return medians({"adapted": adapted, "fresh": fresh.run}, rounds)


def side_by_side(alone: Trainer, name: str, rate: float, rounds: int) -> dict[str, float]:
    methods = {f"DDP {size} MB": size for size in BUCKETS_MB}
    methods |= {"priority order": plan.by_priority, "blocks": plan.in_blocks}
    runs = {label: Trainer(name, method).run for label, method in methods.items()}
    if rate:
        limit(rate)
    for run in runs.values():  # DDP rebuilds its buckets in its first steps, and we make our plan.
        run(0)
    gradients = torch.zeros(alone.size)
    runs |= {"compute": alone.run, "transfer": lambda: timed(lambda: dist.all_reduce(gradients), 0)}
    found = medians(runs, rounds)
    return found | {"forward": found["compute"] - statistics.median(alone.backward_s)}


def measure(name: str, ratio: float | None, halve: bool, rounds: int) -> dict[str, float]:
    alone = Trainer(name)
    compute_s, megabytes = statistics.median(alone.run() for _ in range(3)), 4 * alone.size / 1e6
    rate = (
        2 * 8e6 * megabytes / (ratio * compute_s) if ratio else 0.0
    )  # Both ranks' bytes share the loopback.
    found = after_halving(name, rate, rounds) if halve else side_by_side(alone, name, rate, rounds)
    return found | {"MB": megabytes, "Mbit/s": rate / 1e6}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--ratio", type=float, help="limit the link, which must be a private namespace's")
    parser.add_argument("--halve", action="store_true")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[int(os.environ["RANK"])]])
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    # The models are freed before the group. If DDP outlives it, torch can hang as it frees both at once.
    found = measure(args.model, args.ratio, args.halve, args.rounds)
    if dist.get_rank() == 0:
        print(json.dumps(found))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
