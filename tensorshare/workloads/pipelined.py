"""A small GPT, cut into stages and trained with `torch.distributed.pipelining`. One rank is one stage."""

import argparse

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleInterleaved1F1B
from torch.nn import functional as F

from tensorshare.workloads import BLOCKS, ranks
from tensorshare.workloads.llms import Block
from tensorshare.workloads.training import train

VOCABULARY, LENGTH, SEQUENCES = 64, 128, 2  # The vocabulary is small, so that the stages are alike.


class _Embedding(nn.Module):
    """The GPT's first layer, which adds the embeddings of tokens and of their positions."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, width)
        self.positions = nn.Parameter(0.02 * torch.randn(LENGTH, width))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.tokens(tokens) + self.positions


def _part(place: int, places: int, blocks: int, width: int) -> nn.Sequential:
    """Return one of the model's `places` chunks. The first also embeds tokens, and the last scores them."""
    first = [_Embedding(width)] if place == 0 else []
    last = [nn.LayerNorm(width), nn.Linear(width, VOCABULARY)] if place == places - 1 else []
    return nn.Sequential(*first, *(Block(width) for _ in range(blocks)), *last)


def _loss(scores: Tensor, tokens: Tensor) -> Tensor:
    return F.cross_entropy(scores.flatten(0, 1), tokens.flatten())


def main() -> None:
    """Train this rank's stage of the pipeline, with the settings on the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("steps", 50), ("microbatches", 4), ("chunks", 1), ("size", 1)):
        parser.add_argument(f"--{name}", type=int, default=default)
    args, device = parser.parse_args(), ranks.join()
    rank, stages = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(rank)
    places = range(rank, stages * args.chunks, stages)
    parts = nn.ModuleList(_part(p, places.stop, BLOCKS // args.chunks, 96 * args.size) for p in places)
    parts.to(device)
    own = [PipelineStage(part, place, places.stop, device) for part, place in zip(parts, places, strict=True)]
    if args.chunks == 1:
        schedule = Schedule1F1B(own[0], args.microbatches, _loss)
    else:
        schedule = ScheduleInterleaved1F1B(own, args.microbatches, _loss)
    optimizer, data = torch.optim.AdamW(parts.parameters(), lr=1e-3), torch.Generator().manual_seed(0)

    def step() -> float | None:
        # Every rank draws the same batch. Each token is the one before it, plus its sequence's stride.
        start, stride = torch.randint(
            VOCABULARY, (2, SEQUENCES * args.size * args.microbatches, 1), generator=data
        )
        tokens = ((start + (1 + stride % 2) * torch.arange(LENGTH + 1)) % VOCABULARY).to(device)
        inputs, losses = [tokens[:, :-1].contiguous()] * (rank == 0), list[Tensor]()
        optimizer.zero_grad()
        schedule.step(*inputs, **{"target": tokens[:, 1:], "losses": losses} if rank == stages - 1 else {})
        optimizer.step()
        return torch.stack(losses).mean().item() if losses else None

    train(step, args.steps, device.type)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
