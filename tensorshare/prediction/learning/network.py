"""A torch network with two hidden layers. It stays on the CPU, and leaves torch's global state alone."""

from itertools import pairwise

import numpy as np
import safetensors.torch
import torch
from torch import Tensor
from torch.nn import functional as F

from tensorshare.datasets.tables.measurements import Floats
from tensorshare.prediction.learning.features import Features

FILE = "mlp.safetensors"
_WIDTH, _LAYERS, _STEPS, _BATCH = 32, 3, 150, 128
_RATE, _MOMENTUM, _DECAY = 0.1, 0.9, 0.05
_INPUT_NOISE = 1.0  # This much noise, in standard deviations, stops the network memorising the few families.
_SHRINKAGE = 0.5  # Only this share of the network's correction is applied.


class Network:
    """A `Learner` that is a small network, stored as named tensors of weights and of scales."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self._tensors = tensors

    def predict(self, features: Features) -> Floats:
        """Return the log of measured over completed slowdown that is expected for each row."""
        with torch.no_grad():
            scaled = self.forward(self.standardised(features))
            return np.asarray((scaled * self._tensors["unit"]).numpy(), float)

    def standardised(self, features: Features) -> Tensor:
        """Scale features as in training, and clamp them to three standard deviations."""
        return ((torch.from_numpy(features) - self._tensors["centre"]) / self._tensors["spread"]).clamp(-3, 3)

    def forward(self, values: Tensor) -> Tensor:
        """Run the layers on standardised features, and return one unscaled output for each row."""
        for layer in range(_LAYERS):
            values = F.silu(values) if layer else values
            values = F.linear(values, self._tensors[f"weight{layer}"], self._tensors[f"bias{layer}"])
        return values[:, 0]

    def to_bytes(self) -> bytes:
        """Serialise the network as safetensors."""
        return bytes(safetensors.torch.save({name: t.detach() for name, t in self._tensors.items()}))


def train(features: Features, errors: Floats) -> Network:
    """Fit a network to `errors`, the log of measured over completed slowdown for each row of `features`."""
    random, unit = np.random.default_rng(0), max(float(np.abs(errors).mean()), 1e-6)
    weights = {}
    for layer, (inputs, outputs) in enumerate(pairwise([features.shape[1], *[_WIDTH] * (_LAYERS - 1), 1])):
        scale = 0.0 if outputs == 1 else inputs**-0.5  # The network starts out correcting nothing.
        weights[f"weight{layer}"] = _tensor(random.normal(0, scale, (outputs, inputs))).requires_grad_()
        weights[f"bias{layer}"] = _tensor(np.zeros(outputs)).requires_grad_()
    scales = {"centre": features.mean(0), "spread": features.std(0) + 1e-3, "unit": [_SHRINKAGE * unit]}
    network = Network(weights | {name: _tensor(values) for name, values in scales.items()})

    inputs, targets = network.standardised(features), _tensor(errors / unit)
    # Momentum SGD is written out, because making any torch optimizer imports the compiler, which takes longer
    # than the fit.
    velocities = {name: torch.zeros_like(weight) for name, weight in weights.items()}
    for step in range(_STEPS):
        rows = torch.from_numpy(random.integers(len(errors), size=_BATCH))
        noisy = inputs[rows] + _tensor(random.normal(0, _INPUT_NOISE, (_BATCH, features.shape[1])))
        with torch.enable_grad():
            loss = F.l1_loss(network.forward(noisy), targets[rows])
        gradients = torch.autograd.grad(loss, list(weights.values()))
        for (name, weight), gradient in zip(weights.items(), gradients, strict=True):
            velocities[name] = _MOMENTUM * velocities[name] + gradient + _DECAY * weight.data
            weight.data -= _RATE * (1 - step / _STEPS) * velocities[name]
    return network


def from_bytes(data: bytes) -> Network:
    """Load the network that `Network.to_bytes` serialised. Damaged data raises ValueError."""
    try:
        return Network(safetensors.torch.load(data))
    except safetensors.SafetensorError as error:
        raise ValueError(error) from error


def _tensor(values: object) -> Tensor:
    return torch.from_numpy(np.array(values, np.float32))
