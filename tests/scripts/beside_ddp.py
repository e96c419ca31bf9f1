"""Trains each case under DDP and under `schedule_gradients`, and writes how far the two ended apart.

The ranks are forks of this process, so that torch is imported once.
"""

import copy
import gc
import io
import json
import multiprocessing
import os
import signal
import sys
import warnings
from contextlib import nullcontext, redirect_stderr
from functools import partial
from pathlib import Path

import torch
import torch._dynamo
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import tensorshare as ts

STEPS, WIDTH = 28, 12  # In so many steps, `looking` looks in each of its ways twice.
torch.set_default_dtype(torch.float64)
torch.set_num_threads(1)
warnings.simplefilter("ignore")
# Under this policy a thread that wakes preempts none, and ranks that share cores take a fifth less CPU time.
os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
FOLDER = Path(sys.argv[1])


def stack(*middle):
    first, second, last = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
    return nn.Sequential(first, nn.Tanh(), *middle, second, nn.Tanh(), last)


class Tied(nn.Module):
    """Its last layer is its first one's weight, used outside that layer's own call."""

    def __init__(self):
        super().__init__()
        self.middle, self.first = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return self.middle(self.first(x).tanh()) @ self.first.weight


class Branching(nn.Module):
    """One layer is never used, one by a rank in turn, and one at every fourth step."""

    def __init__(self):
        super().__init__()
        self.never, self.in_turn, self.seldom, self.always = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        x = self.in_turn(x) if self.calls % dist.get_world_size() == dist.get_rank() else x
        return self.always(self.seldom(x).tanh() if self.calls % 4 == 0 else x)


class Recomputed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(WIDTH, WIDTH, 2)

    def forward(self, x):
        return self.lstm(x)[0]


def loss_of(model):
    x = torch.randn(6, WIDTH)
    return (model(x) - x.flip(1)).square().mean()


def plain(model, optimizer, step, seen):
    optimizer.zero_grad()
    loss_of(model).backward()
    optimizer.step()


def zeroing_after(model, optimizer, step, seen):
    loss_of(model).backward()
    optimizer.step()
    optimizer.zero_grad()


def zeroing_in_place(model, optimizer, step, seen):
    optimizer.zero_grad(set_to_none=False)
    loss_of(model).backward()
    optimizer.step()


def accumulating(model, optimizer, step, seen, quietly=False):
    optimizer.zero_grad()
    for last in (False, False, True):
        with model.no_sync() if quietly and not last else nullcontext():
            loss_of(model).backward()
    optimizer.step()


def skipping(model, optimizer, step, seen):
    optimizer.zero_grad()
    loss_of(model).backward()
    if step % 3:
        optimizer.step()


def looking(model, optimizer, step, seen):
    """Look at the training in a different way after every other step."""
    plain(model, optimizer, step, seen)
    way = step % 14
    if way == 1:
        with torch.inference_mode():
            seen.append(loss_of(model.eval()).clone())
        model.train()
    elif way == 3:
        seen += [value.clone() for value in model.state_dict().values()]
    elif way == 5:
        seen += [state["exp_avg"].clone() for state in optimizer.state_dict()["state"].values()]
    elif way == 7:
        seen += [parameter.detach() for parameter in copy.deepcopy(model.module).parameters()]
    elif way == 9:
        torch.save(list(model.parameters()), file := io.BytesIO())
        seen += torch.load(io.BytesIO(file.getvalue()))
    elif way == 11:
        seen += [parameter.grad.clone() for parameter in model.parameters()]
    elif way == 13 and dist.get_rank() == 0:
        with torch.no_grad():
            seen.append(model.module(torch.ones(2, WIDTH)))


def restoring(model, optimizer, step, seen, kept=[]):  # noqa: B006
    plain(model, optimizer, step, seen)
    if step == 10:
        kept[:] = copy.deepcopy([model.state_dict(), optimizer.state_dict()])
    if step == 20:
        optimizer.load_state_dict(kept[1])
        model.load_state_dict(kept[0])


def averaging(model, optimizer, step, seen):
    plain(model, optimizer, step, seen)
    seen.append(sum(parameter.data.sum() for parameter in model.parameters()))


def clipping(model, optimizer, step, seen):
    optimizer.zero_grad()
    loss_of(model).backward()
    seen.append(nn.utils.clip_grad_norm_(model.parameters(), 0.05))
    optimizer.step()


def scaling(model, optimizer, step, seen):
    scaler = vars(optimizer).setdefault("scaler", torch.amp.GradScaler("cpu"))
    optimizer.zero_grad()
    overflow = float("inf") if step == 7 and dist.get_rank() == 1 else 1.0
    scaler.scale(loss_of(model) * overflow).backward()
    scaler.step(optimizer)
    scaler.update()


def with_closure(model, optimizer, step, seen):
    def closure():
        optimizer.zero_grad()
        (loss := loss_of(model)).backward()
        dist.all_reduce(loss := loss.detach())
        return loss

    optimizer.step(closure)


def two_groups(parameters):
    first, *rest = parameters
    return torch.optim.AdamW([{"params": [first], "lr": 0.05, "weight_decay": 0.3}, {"params": rest}])


SGD = partial(torch.optim.SGD, lr=0.05)
MOMENTUM = partial(SGD, momentum=0.9, weight_decay=0.01)
ADAM = partial(torch.optim.Adam, lr=0.01)
CASES = {
    "SGD": {"optimizer": SGD},
    "momentum": {"optimizer": MOMENTUM},
    "Adam": {},
    "AdamW in two groups": {"optimizer": two_groups},
    "fused AdamW": {"optimizer": partial(torch.optim.AdamW, fused=True)},
    "learning-rate schedule": {"schedule": True},
    "zeroing after the step": {"step": zeroing_after},
    "accumulation": {"step": accumulating},
    "accumulation under no_sync": {"step": partial(accumulating, quietly=True)},
    "skipped steps": {"step": skipping},
    "tied weights": {"model": Tied},
    "unused parameters": {"model": Branching, "optimizer": MOMENTUM},
    "buffers": {"model": lambda: stack(nn.BatchNorm1d(WIDTH))},
    "attention": {"model": lambda: nn.TransformerEncoderLayer(WIDTH, 2, 16), "optimizer": MOMENTUM},
    "LSTM": {"model": Recurrent},
    "activation checkpointing": {"model": lambda: Recomputed(*stack())},
    "looking": {"step": looking},
    "restoring": {"step": restoring},
    "result not assigned": {"assigned": False},
    "zeroing in place": {"step": zeroing_in_place},
    "averaging weights": {"step": averaging},
    "clipping": {"step": clipping},
    "GradScaler": {"step": scaling},
    "L-BFGS": {"step": with_closure, "optimizer": partial(torch.optim.LBFGS, lr=0.01, max_iter=2)},
    "TorchScript": {"model": lambda: nn.Sequential(torch.jit.script(stack()))},
    "torch.compile": {"compiled": True},
}


def train(wrap, model=stack, optimizer=ADAM, step=plain, schedule=False, assigned=True, compiled=False):
    """Return the final state with all that was seen on the way, and how many steps left updates pending."""
    torch.manual_seed(dist.get_rank())
    net, seen, crossed = model(), [], 0
    optimizer = optimizer(net.parameters())
    wrapped = wrap(net, optimizer)
    called = wrapped if assigned or isinstance(wrapped, DistributedDataParallel) else net
    called = torch.compile(called, backend="eager") if compiled else called
    rates = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, STEPS + 1) if schedule else None
    for number in range(STEPS):
        step(called, optimizer, number, seen)
        if rates:
            rates.step()
        crossed += not isinstance(optimizer.state, dict)
    return torch.cat([value.detach().flatten() for value in (*net.state_dict().values(), *seen)]), crossed


def refusal(call):
    try:
        call()
    except ts.InputError as error:
        return str(error)


def schedule(net, held=None):
    return ts.schedule_gradients(net, SGD((held or net).parameters()))


REFUSED = {
    "wrapped": lambda: schedule(DistributedDataParallel(stack())),
    "twice": lambda: schedule(schedule(stack())),
    "another optimizer": lambda: schedule(stack(), stack()),
    "different models": lambda: schedule(nn.Linear(2, 2 + dist.get_rank())),
    "sparse": lambda: schedule(nn.Embedding(4, 4, sparse=True))(torch.tensor([1])).sum().backward(),
    "no timeline yet": lambda: schedule(stack()).timeline(),
}


def compare(names):
    found = {}
    for name in names:
        expected, _ = train(
            lambda net, _: DistributedDataParallel(net, find_unused_parameters=True), **CASES[name]
        )
        with redirect_stderr(io.StringIO()) as said:
            got, crossed = train(ts.schedule_gradients, **CASES[name])
        found[name] = {
            "off": (got - expected).abs().max().item(),
            "crossed": crossed,
            "said": said.getvalue(),
        }
    return found | {"refused": {name: refusal(call) for name, call in REFUSED.items()}}


def lose_rank_1():
    """Return the error that this rank meets."""

    def step(model, optimizer, number, seen):
        if number == 10 and dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        plain(model, optimizer, number, seen)

    try:
        train(ts.schedule_gradients, step=step)
    except RuntimeError as error:
        return repr(error)


def as_under_nccl():
    """Train a model with buffers, in a script that averages its loss, under NCCL's rule for groups."""
    sys.path.append(str(Path(__file__).parents[1] / "fakes"))
    import strict_nccl

    def step(model, optimizer, number, seen):
        plain(model, optimizer, number, seen)
        dist.all_reduce(total := torch.ones(1))
        seen.append(total)

    def wrap(net, optimizer):
        model = ts.schedule_gradients(net, optimizer)
        net.register_forward_pre_hook(lambda *_: travelling.append(bool(strict_nccl.unfinished)))
        return model

    case, travelling = CASES["buffers"] | {"step": step}, []
    expected, _ = train(lambda net, _: DistributedDataParallel(net), **case)
    strict_nccl.install()
    got, _ = train(wrap, **case)
    return {"off": (got - expected).abs().max().item(), "travelling": sum(travelling)}


def on_ranks(name, count, work):
    """Run `work` on each rank of a new group, and write what it returns to the file `<name>-<rank>`."""

    def run(rank):
        dist.init_process_group("gloo", f"file://{FOLDER / name}", rank=rank, world_size=count)
        (FOLDER / f"{name}-{rank}").write_text(json.dumps(work()))

    ranks = [multiprocessing.get_context("fork").Process(target=run, args=[rank]) for rank in range(count)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()


gc.freeze()
on_ranks("two", 2, partial(compare, CASES))
on_ranks("three", 3, partial(compare, sys.argv[2:]))
on_ranks("nccl", 2, as_under_nccl)
on_ranks("dying", 3, lose_rank_1)
