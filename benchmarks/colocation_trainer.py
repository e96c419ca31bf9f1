"""The trainer of colocation.py. It never ends, and logs its own progress: the time, steps and CPU time."""

import itertools
import sys
import time

import torch

from tensorshare.workloads.catalogue import MODELS

torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
model, logged_at = MODELS["resnet"](int(sys.argv[1])), 0.0
for step in itertools.count(1):
    model.train_step().item()
    if (now := time.monotonic()) > logged_at + 0.05:
        logged_at = now
        print(now, step, time.process_time(), flush=True)
