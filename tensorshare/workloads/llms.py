"""Two fine-tunes of a small GPT. A step does the work of a real one, but the starting weights are random."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tensorshare.workloads.models import Language

HEADS, RANK = 4, 8


class _Adapted(nn.Module):
    """A frozen layer, plus a low-rank update that starts at zero."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.layer = layer
        self.adapter = nn.Sequential(
            nn.Linear(layer.in_features, RANK, bias=False), nn.Linear(RANK, layer.out_features, bias=False)
        )
        nn.init.zeros_(self.adapter[1].weight)

    def forward(self, vectors: Tensor) -> Tensor:
        return self.layer(vectors) + 4 * self.adapter(vectors)


class Block(nn.Module):
    """One GPT block: causal self-attention and then a feed-forward network, each with a residual."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.mix = nn.Linear(width, width)
        self.feed = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, vectors: Tensor) -> Tensor:
        """Transform vectors of shape (batch, length, width) into others of the same shape."""
        query, key, value = self.qkv(self.norm(vectors)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        vectors = vectors + self.mix(attended.transpose(1, 2).flatten(2))
        return vectors + self.feed(vectors)


class Gpt(Language):
    """A GPT of four blocks in which every weight is trained, with AdamW and clipped gradients."""

    VOCABULARY, LENGTH = 512, 128

    def __init__(self, size: int) -> None:
        width = 96 * size
        body = nn.Sequential(*(Block(width) for _ in range(4)), nn.LayerNorm(width))
        super().__init__(body, width, 2 * size)
        self.positions = nn.Parameter(0.02 * torch.randn(self.LENGTH, width))
        self.adapt()
        self.trained = [weight for weight in self.parameters() if weight.requires_grad]
        self.optimizer = torch.optim.AdamW(self.trained, lr=3e-3 / size)

    def adapt(self) -> None:
        """Choose which weights to train. All are trained unless a subclass overrides this."""

    def encode(self, vectors: Tensor) -> Tensor:
        """Add the position embeddings, and run the blocks."""
        return self.body(vectors + self.positions)

    def train_step(self) -> Tensor:
        """Take one optimizer step with the gradients' norm clipped to 1, and return the loss."""
        self.optimizer.zero_grad()
        loss = self.loss()
        loss.backward()
        nn.utils.clip_grad_norm_(self.trained, 1.0)
        self.optimizer.step()
        return loss.detach()


class Lora(Gpt):
    """A GPT that trains only low-rank adapters, so it has fewer gradients and more small kernels."""

    def adapt(self) -> None:
        """Freeze every weight, and add a trainable adapter to each linear layer."""
        self.requires_grad_(False)
        for block in self.body[:-1]:
            block.qkv, block.mix = _Adapted(block.qkv), _Adapted(block.mix)
            block.feed[1], block.feed[3] = _Adapted(block.feed[1]), _Adapted(block.feed[3])
        self.out = _Adapted(self.out)
