"""A service without torch. A file says what it does: report that latency, "hold" a request, or "end"."""

import os
import sys
import time
from pathlib import Path

import tensorshare as ts

orders = Path(sys.argv[1])
print("pid", os.getpid())
while (order := orders.read_text()) != "end":
    with ts.request(waited_s=0.0 if order == "hold" else float(order)):
        while order == "hold" == orders.read_text():
            time.sleep(0.02)
    time.sleep(0.05)
