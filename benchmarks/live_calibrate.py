"""Part of live.py: finds the input wait that gives each model its share of waiting on this device."""

import json
import sys
import time

import torch

from tensorshare.workloads.models import MODELS

on_gpu = torch.cuda.is_available()
torch.set_default_device("cuda" if on_gpu else "cpu")
clock = time.monotonic if on_gpu else time.process_time
waits_s = {}
for name, share in json.loads(sys.argv[2]).items():
    model, wait_s = MODELS[name](int(sys.argv[1])), 0.0
    for _ in range(3 if share else 0):  # a step is slower after a wait, so settle on the answer
        busy_s = 0.0
        for _ in range(20):
            time.sleep(wait_s)
            began = clock()
            model.train_step().item()
            busy_s += (clock() - began) / 20
        wait_s = round(busy_s * share / (1 - share), 4)
    waits_s[name] = wait_s
print(json.dumps(waits_s))
