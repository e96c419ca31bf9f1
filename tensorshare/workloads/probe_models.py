"""Three fixed loads that other jobs are timed beside on a CPU core. `gpu_probes.py` has those for a GPU.

Stored measurements name them, so they never change. A different load needs a new name.
"""

import time

import torch
from torch import Tensor, nn

from tensorshare.workloads.models import Model, dense


class _Probe(Model):
    """A model that does the same work in every step, on one fixed batch."""

    def __init__(self, net: nn.Module, inputs: Tensor) -> None:
        super().__init__()
        self.net, self.inputs = net, inputs
        # With a learning rate of 0 the weights never change, and so neither does the work.
        self.optimizer = torch.optim.SGD(self.parameters(), lr=0.0)

    def loss(self) -> Tensor:
        if self.read_wait_s:
            time.sleep(self.read_wait_s)
        return self.net(self.inputs).mean()


class Light(_Probe):
    """A probe that launches many tiny kernels, and is idle most of the time."""

    read_wait_s = 0.012

    def __init__(self, size: int) -> None:
        super().__init__(dense(*[16] * 13), torch.randn(8, 16))


class Medium(_Probe):
    """A probe that streams through memory, and idles between steps."""

    read_wait_s = 0.005

    def __init__(self, size: int) -> None:
        width = 2**19 * size**2
        super().__init__(nn.PReLU(width), torch.randn(1, width))


class Heavy(_Probe):
    """A probe that computes large matrix products without a break."""

    def __init__(self, size: int) -> None:
        super().__init__(dense(*[512 * size] * 3), torch.randn(256 * size, 512 * size))
