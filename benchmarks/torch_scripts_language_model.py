"""An ordinary language model that updates its weights by hand, with no optimizer and no progress bar."""

import argparse
import time

import torch
from account import Account
from torch import nn
from torch.utils.data import DataLoader, Dataset

WORDS, LENGTH = 200, 24


class Sentences(Dataset):
    """Sequences in which each word is near the last. Each takes a while to read, as from a network drive."""

    def __init__(self, count: int, read_s: float) -> None:
        self.words, self.read_s = torch.randint(1, 5, (count, LENGTH + 1)).cumsum(1) % WORDS, read_s

    def __len__(self) -> int:
        return len(self.words)

    def __getitem__(self, at: int) -> torch.Tensor:
        time.sleep(self.read_s)
        return self.words[at]


class Model(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.embed, self.out = nn.Embedding(WORDS, width), nn.Linear(width, WORDS)
        self.rnn = nn.LSTM(width, width, batch_first=True)

    def forward(self, words: torch.Tensor) -> torch.Tensor:
        """Return the loss."""
        scores = self.out(self.rnn(self.embed(words[:, :-1]))[0])
        return nn.functional.cross_entropy(scores.flatten(0, 1), words[:, 1:].flatten())


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float, default=1.0)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--read-ms", type=float, default=4)
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    train, valid = (
        DataLoader(Sentences(count, args.read_ms / 1000), 32, shuffle=True, num_workers=2)
        for count in (3584, 640)
    )
    model, account = Model(args.width), Account()
    for epoch in range(args.epochs):
        for words in train:
            model.zero_grad()
            model(words).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.25)
            for parameter in model.parameters():
                parameter.data.add_(parameter.grad, alpha=-args.lr)
            account.step()
        with torch.no_grad():
            loss = sum(float(model(words)) for words in valid) / len(valid)
        print(f"| end of epoch {epoch} | valid loss {loss:.3f} |")
    account.print(result=loss)


if __name__ == "__main__":
    main()
