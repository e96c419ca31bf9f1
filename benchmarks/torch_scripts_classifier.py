"""An image classifier, with loader workers and a validation phase. It does not use tensorshare."""

import argparse
import time

import torch
from account import Account
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Images(Dataset):
    """Noisy images of ten patterns. Each takes a while to read, as from a network drive."""

    def __init__(self, count: int, read_s: float) -> None:
        patterns = torch.randn(10, 3, 24, 24, generator=torch.Generator().manual_seed(0))
        self.labels, self.read_s = torch.randint(10, (count,)), read_s
        self.images = patterns[self.labels] + 6 * torch.randn(count, 3, 24, 24)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, at: int) -> tuple[torch.Tensor, torch.Tensor]:
        time.sleep(self.read_s)
        return self.images[at], self.labels[at]


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float, default=0.01)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--width", type=int, default=32)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--read-ms", type=float, default=4)
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    train, valid = (
        DataLoader(Images(count, args.read_ms / 1000), 32, shuffle=True, num_workers=2)
        for count in (3584, 640)
    )
    model = nn.Sequential(
        *(nn.Conv2d(3, args.width, 3), nn.ReLU(), nn.Conv2d(args.width, args.width, 3, 2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(100 * args.width, 10)),
    )
    optimizer, account = torch.optim.SGD(model.parameters(), args.lr, momentum=0.9), Account()
    for epoch in range(args.epochs):
        for images, labels in train:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
            account.step()
        with torch.no_grad():
            right = sum(int((model(images).argmax(1) == labels).sum()) for images, labels in valid)
        print(f"epoch {epoch} val_acc={right / len(valid.dataset):.4f}")
    account.print(result=right)


if __name__ == "__main__":
    main()
