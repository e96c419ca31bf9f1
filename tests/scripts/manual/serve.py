"""The service that the manual's snippets run."""

import time

import tensorshare as ts

while True:
    with ts.request():
        time.sleep(0.002)
    time.sleep(0.05)
