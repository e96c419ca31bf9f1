"""The bundled models. Each learns a rule that is planted in its generated data."""

import time
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

CLASSES = 10


class Model(nn.Module):
    """The base of the bundled models, each of which makes its own data and holds its own optimizer.

    Attributes:
        read_wait_s: The time for which the model itself waits in every step, apart from `--input-wait`.
    """

    read_wait_s = 0.0
    optimizer: torch.optim.Optimizer

    def loss(self) -> Tensor:
        """Return the loss on a fresh batch."""
        raise NotImplementedError

    def ready(self) -> None:
        """Create the optimizer. A subclass calls this once it has made its layers."""
        self.optimizer = torch.optim.Adam(self.parameters(), lr=2e-3)

    def train_step(self) -> Tensor:
        """Train for one step, and return the loss."""
        return descend(self.optimizer, self.loss())


def descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> Tensor:
    """Take one optimizer step against the loss, and return the loss detached from its graph."""
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()


def dense(*widths: int) -> nn.Sequential:
    """Return linear layers that lead through these widths, with a ReLU between each two."""
    layers = []
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


def _conv(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs), nn.ReLU())


class Classifier(Model):
    """A model that learns to tell noisy copies of ten random prototypes apart."""

    def __init__(self, net: nn.Module, batch: int, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.net, self.batch, self.prototypes = net, batch, torch.randn(CLASSES, *shape)
        self.ready()

    def sample(self) -> tuple[Tensor, Tensor]:
        """Return a fresh batch of noisy prototypes, and their labels."""
        labels = torch.randint(CLASSES, (self.batch,))
        clean = self.prototypes[labels]
        return clean + 2 * torch.randn_like(clean), labels

    def loss(self) -> Tensor:
        """Return the cross-entropy on a fresh batch."""
        inputs, labels = self.sample()
        return F.cross_entropy(self.net(inputs), labels)


def _head(channels: int) -> nn.Sequential:
    return nn.Sequential(nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(16 * channels, CLASSES))


class Cnn(Classifier):
    """An image classifier with two convolutional layers."""

    def __init__(self, size: int) -> None:
        width = 16 * size
        net = nn.Sequential(_conv(3, width), _conv(width, 2 * width, 2), _head(2 * width))
        super().__init__(net, 32 * size, (3, 32, 32))


class _Residual(nn.Module):
    """Two convolutional layers whose output is added to their input."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.body = nn.Sequential(_conv(width, width), _conv(width, width))

    def forward(self, images: Tensor) -> Tensor:
        return images + self.body(images)


class ResNet(Classifier):
    """An image classifier with four residual blocks."""

    def __init__(self, size: int) -> None:
        width = 16 * size
        net = nn.Sequential(_conv(3, width, 2), *(_Residual(width) for _ in range(4)), _head(width))
        super().__init__(net, 16 * size, (3, 32, 32))


class Mlp(Classifier):
    """A classifier of vectors with two wide hidden layers."""

    def __init__(self, size: int) -> None:
        super().__init__(dense(256, 512 * size, 512 * size, CLASSES), 128 * size, (256,))


class Loader(Classifier):
    """An input-bound classifier with a tiny network, which spends its time on reading and preparing data."""

    read_wait_s = 0.02

    def __init__(self, size: int) -> None:
        super().__init__(nn.Sequential(_conv(3, 8 * size, 2), _head(8 * size)), 16 * size, (3, 32, 32))

    def sample(self) -> tuple[Tensor, Tensor]:
        """Wait as if for slow storage, and then normalise each image of a fresh batch on the host."""
        time.sleep(self.read_wait_s)
        images, labels = super().sample()
        prepared = [(image - image.mean()) / image.std() for image in images.cpu()]
        return torch.stack(prepared).to(labels.device), labels


class Language(Model):
    """A model that predicts the next token of sequences that count up by a random stride."""

    VOCABULARY, LENGTH = 256, 32

    def __init__(self, body: nn.Module, width: int, batch: int) -> None:
        super().__init__()
        self.embed, self.body = nn.Embedding(self.VOCABULARY, width), body
        self.out, self.batch = nn.Linear(width, self.VOCABULARY), batch
        self.ready()

    def encode(self, vectors: Tensor) -> Tensor:
        """Turn token embeddings into the vectors from which each next token is predicted."""
        raise NotImplementedError

    def loss(self) -> Tensor:
        """Return the cross-entropy of the next token on a fresh batch of sequences."""
        start, stride = torch.randint(self.VOCABULARY, (self.batch, 1)), torch.randint(1, 4, (self.batch, 1))
        tokens = (start + stride * torch.arange(self.LENGTH + 1)) % self.VOCABULARY
        logits = self.out(self.encode(self.embed(tokens[:, :-1])))
        return F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


class Transformer(Language):
    """A language model with two transformer layers."""

    def __init__(self, size: int) -> None:
        width = 64 * size
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True)
        super().__init__(nn.TransformerEncoder(layer, 2, enable_nested_tensor=False), width, 16 * size)
        self.mask = torch.full((self.LENGTH, self.LENGTH), -torch.inf).triu(1)

    def encode(self, vectors: Tensor) -> Tensor:
        """Run the layers under a causal mask, so that no token sees a later one."""
        return self.body(vectors, mask=self.mask, is_causal=True)


class Lstm(Language):
    """A language model with two LSTM layers."""

    def __init__(self, size: int) -> None:
        super().__init__(nn.LSTM(96 * size, 96 * size, 2, batch_first=True), 96 * size, 16 * size)

    def encode(self, vectors: Tensor) -> Tensor:
        """Return the LSTM's output at every position."""
        return self.body(vectors)[0]


class Embedding(Model):
    """A click model: big tables and little arithmetic, so it is bound by memory bandwidth."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.rows, self.batch = 20_000 * size**2, 512 * size
        self.table, self.net = nn.EmbeddingBag(self.rows, 32), dense(32 + 8, 64, 1)
        self.ready()

    def loss(self) -> Tensor:
        """Return the binary cross-entropy of the predicted clicks on a fresh batch."""
        items, context = torch.randint(self.rows, (self.batch, 8)), torch.randn(self.batch, 8)
        clicked = (context[:, 0] + (items % 2 - 0.5).mean(1) > 0).float()
        logits = self.net(torch.cat([self.table(items), context], 1))
        return F.binary_cross_entropy_with_logits(logits[:, 0], clicked)


class Gan(Model):
    """A generator and a critic, which make two optimizer steps in each iteration."""

    def __init__(self, size: int) -> None:
        super().__init__()
        width, self.batch, self.centre = 256 * size, 128 * size, torch.randn(256)
        self.generator, self.critic = dense(32, width, width, 256), dense(256, width, width, 1)
        self.optimizer = torch.optim.Adam(self.generator.parameters(), lr=1e-3, betas=(0.5, 0.99))
        self.critic_optimizer = torch.optim.Adam(self.critic.parameters(), lr=2e-4, betas=(0.5, 0.99))

    def loss(self) -> Tensor:
        """Return the squared error of the mean of fresh fakes."""
        return F.mse_loss(self.generator(torch.randn(self.batch, 32)).mean(0), self.centre)

    def train_step(self) -> Tensor:
        """Train the critic and then the generator. Return the squared error of the fakes' mean."""
        real = self.centre + 0.3 * torch.randn(self.batch, 256)
        fake = self.generator(torch.randn(self.batch, 32))
        fooled = F.softplus(-self.critic(real)) + F.softplus(self.critic(fake.detach()))
        descend(self.critic_optimizer, fooled.mean())
        descend(self.optimizer, F.softplus(-self.critic(fake)).mean())
        # Adversarial losses say little about progress; the distance to the real data does.
        return F.mse_loss(fake.detach().mean(0), self.centre)


class Vae(Model):
    """A variational autoencoder for vectors that are mixed from eight hidden factors."""

    def __init__(self, size: int) -> None:
        super().__init__()
        width, self.batch, self.mixing = 256 * size, 128 * size, torch.randn(8, 784)
        self.encoder, self.decoder = dense(784, width, 32), dense(16, width, 784)
        self.ready()

    def loss(self) -> Tensor:
        """Return the reconstruction error on a fresh batch, plus a small KL divergence term."""
        data = torch.tanh(torch.randn(self.batch, 8) @ self.mixing)
        mean, log_variance = self.encoder(data).chunk(2, 1)
        code = mean + torch.randn_like(mean) * (log_variance / 2).exp()
        divergence = (mean**2 + log_variance.exp() - 1 - log_variance).mean() / 2
        return F.mse_loss(self.decoder(code), data) + 0.02 * divergence


class Gnn(Model):
    """A network that labels a graph's nodes by their neighbours.

    Its reads are scattered, and each step covers the whole graph.
    """

    def __init__(self, size: int) -> None:
        super().__init__()
        nodes, width = 2000 * size**2, 32 * size
        self.labels = torch.arange(nodes) % CLASSES
        self.neighbours = torch.randint(nodes // CLASSES, (nodes, 8)) * CLASSES + self.labels[:, None]
        self.features = torch.randn(CLASSES, width)[self.labels] + 3 * torch.randn(nodes, width)
        self.layers = nn.ModuleList([nn.Linear(width, width), nn.Linear(width, width)])
        self.out = nn.Linear(width, CLASSES)
        self.ready()

    def loss(self) -> Tensor:
        """Return the cross-entropy over all nodes of the graph, which is the same in every step."""
        state = self.features
        for layer in self.layers:
            state = F.relu(layer(state)[self.neighbours].mean(1))
        return F.cross_entropy(self.out(state), self.labels)
