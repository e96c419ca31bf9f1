"""The script that the manual's snippets run. It takes any arguments, and is long only in a dry run."""

import os
import time

import tensorshare as ts

for _ in range(10_000 if os.environ.get("TENSORSHARE_PROFILING") else 10):
    time.sleep(0.01)
    ts.step()
print("acc=0.9 val_acc=0.8")
