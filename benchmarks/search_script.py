"""A small regression model whose steps wait three times as long for input as they compute.

It prints its validation loss after each epoch, and does not use tensorshare.
"""

import argparse
import time
from collections.abc import Iterator

import torch
from torch import nn

EPOCHS, STEPS, BATCH = 10, 40, 1024


def train(lr: float, momentum: float, activation: str, wait: float = 3.0) -> Iterator[float]:
    """Train, and yield each epoch's validation loss. A step waits `wait` times its own CPU time."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    inputs = torch.randn(10 * BATCH, 16)
    targets = torch.sin(inputs @ torch.randn(16, 4) / 3).sum(1, keepdim=True)
    kind = {"relu": nn.ReLU, "tanh": nn.Tanh}[activation]
    model = nn.Sequential(nn.Linear(16, 256), kind(), nn.Linear(256, 256), kind(), nn.Linear(256, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr, momentum=momentum)
    for _ in range(EPOCHS):
        for _ in range(STEPS):
            began, batch = time.process_time(), torch.randint(BATCH, len(inputs), (BATCH,))
            optimizer.zero_grad()
            nn.functional.mse_loss(model(inputs[batch]), targets[batch]).backward()
            optimizer.step()
            time.sleep(wait * (time.process_time() - began))
        with torch.no_grad():
            loss = nn.functional.mse_loss(model(inputs[:BATCH]), targets[:BATCH]).item()
        yield loss


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float)
    parser.add_argument("--momentum", type=float)
    parser.add_argument("--activation")
    for epoch, loss in enumerate(train(**vars(parser.parse_args()))):
        print(f"epoch {epoch} val_loss={loss:.6f}")
