"""Trains with every kind of state there is, and prints a digest of its weights.

While the file named by GATE is missing it takes its steps slowly, so that a test has time to step in.
"""

import hashlib
import os
import random
import time
from pathlib import Path

import numpy as np
import torch

import tensorshare as ts

random.seed(0), np.random.seed(0), torch.manual_seed(0)
model = torch.nn.Sequential(
    torch.nn.Linear(8, 16), torch.nn.BatchNorm1d(16), torch.nn.Dropout(0.3), torch.nn.Linear(16, 1)
)
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 7, 0.9)
scaler = torch.amp.GradScaler("cpu", growth_interval=5)
data = torch.utils.data.TensorDataset(torch.randn(56, 8), torch.randn(56, 1))
loader = torch.utils.data.DataLoader(data, batch_size=8, shuffle=True)
noise, seen = np.random.default_rng(1), {"loss": 0.0}

checkpoint = ts.Checkpoint(model, optimizer, scheduler, scaler, noise, seen)
for _ in checkpoint.loop(range(40)):
    for x, y in checkpoint.loop(loader):
        jitter = random.random() + np.random.rand() + noise.random() + torch.rand(1)
        loss = (model(x * jitter) - y).square().mean()
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        seen["loss"] += loss.item()
        if not Path(os.environ["GATE"]).exists():
            time.sleep(0.2)
    scheduler.step()
weights = b"".join(value.numpy().tobytes() for value in model.state_dict().values())
print(hashlib.sha256(weights).hexdigest(), seen["loss"], scaler.get_scale())
