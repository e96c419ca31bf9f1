"""Training loops with progress bars. Each runs in a forked process, and its totals are printed as JSON."""

import json
import os
import sys
import threading
from itertools import groupby
from pathlib import Path

from tqdm import tqdm, trange
from tqdm.auto import tqdm as auto

import tensorshare as ts
from tensorshare.hook import installed
from tensorshare.runtime.keeper.reports import StepReports

installed()._REPORT_EVERY_S = 0
FOLDER = Path(os.environ["TENSORSHARE_JOB_DIR"], "steps")
totals = []


def step(times=1):
    for _ in range(times):
        ts.step()
        totals.append(StepReports(FOLDER).read(False).total_steps)


def plain():
    for _ in trange(20):
        step()


def disabled():
    for _ in auto(range(20), disable=True):
        step()


def accumulated():
    for batch in trange(22):
        step(batch % 4 == 3 or batch == 21)


def epochs():
    for _ in trange(4):
        step(5)


def nested():
    for _ in trange(4):
        for _ in auto(range(5), leave=False):
            step()
        list(trange(100))


def by_hand():
    bar = tqdm(range(20), disable=True)
    for _ in range(20):
        step()
        bar.update()


def updated_first():
    with tqdm(total=20) as bar:
        for _ in range(20):
            bar.update()
            step()


def in_samples():
    with tqdm(total=640) as bar:
        for _ in range(20):
            step()
            bar.update(n=32)


def resumed():
    for _ in tqdm(range(80, 100), initial=80, total=100):
        step()


def warmed_up():
    for turn in trange(30):
        step(turn >= 10)


def among_other_bars():
    list(trange(1000))
    left_open, others = tqdm(total=500), [tqdm(total=9, desc="Validating"), tqdm(total=9, unit="B")]
    left_open.update(499)
    downloader = threading.Thread(target=lambda: others.append(tqdm(total=7)))
    downloader.start()
    downloader.join()
    for _ in trange(20):
        step()
        others[-1].update(0.1)


def only_validation():
    for _ in range(4):
        step(5)
        list(trange(3))


def a_bar_for_each_epoch():
    for _ in range(2):
        plain()


def two_phases():
    plain()
    plain()


def repeated_within():
    for _ in trange(2):
        for _ in range(2):
            for _ in trange(5):
                step()


def unsized():
    for _ in tqdm(iter(range(2))):
        plain()


def unreadable():
    bar = trange(20, disable=True)
    bar.total = "many"
    for _ in bar:
        step()


def run(names):
    if not names:
        return
    if not os.fork():
        globals()[names[0]]()
        print(json.dumps([names[0], [[total, len(list(same))] for total, same in groupby(totals)]]))
        (FOLDER / str(os.getpid())).unlink()
        os._exit(0)
    os.wait()
    run(names[1:])  # A `for` statement here would be around every bar.


run(sys.argv[1:])
