"""A training script as tutorials write it: loader workers, epochs and validation. It knows nothing of us."""

import argparse
import json
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

BATCH = 8


class Images(Dataset):
    def __init__(self, batches, read_s):
        self.batches, self.read_s = batches, read_s

    def __len__(self):
        return self.batches * BATCH

    def __getitem__(self, index):
        time.sleep(self.read_s)
        return torch.full((16,), index % 2.0), index % 2


parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=2)
parser.add_argument("--batches", type=int, default=40)
parser.add_argument("--read-s", type=float, default=0.01)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()

torch.manual_seed(args.seed)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 2)).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
training = DataLoader(Images(args.batches, args.read_s), BATCH, shuffle=True, num_workers=2)
validation = DataLoader(Images(4, args.read_s), BATCH, num_workers=2)

steps = 0
for _ in range(args.epochs):
    model.train()
    for inputs, labels in training:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs.to(device)), labels.to(device)).backward()
        optimizer.step()
        steps += 1
    model.eval()
    with torch.no_grad():
        right = sum((model(x.to(device)).argmax(1) == y.to(device)).sum().item() for x, y in validation)
print(json.dumps({"device": device.type, "steps": steps, "accuracy": right / len(validation.dataset)}))
