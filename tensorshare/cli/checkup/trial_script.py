"""The training script that `doctor --full` runs as its jobs. It keeps its own account of what it does.

It runs in the job's Python, which may be old and may lack tensorshare, so it needs torch alone. Each line
of its account is a JSON object, and its times are those of the machine-wide monotonic clock.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import platform
import time
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

MIB = 2**20
BATCH = 8
WORK_S = 0.015  # Each step keeps the device busy for about this long.


class Trial:
    """One trial job, which trains or allocates as its flags say, and writes its own account."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.on_gpu = args, torch.cuda.is_available()
        self.device = "cuda" if self.on_gpu else "cpu"

    def note(self, **figures: object) -> None:
        """Append these figures to the account, as one line of JSON."""
        with self.args.account.open("a") as file:
            file.write(json.dumps(figures) + "\n")

    def describe(self) -> None:
        """Record the versions of Python, torch and CUDA, and the cores and cards that the job can use."""
        about = f"Python {platform.python_version()}, torch {torch.__version__}, CUDA {torch.version.cuda}"
        print(about, "on", self.device, flush=True)
        self.note(about=about, cores=sorted(os.sched_getaffinity(0)))
        if self.on_gpu:
            cards = list(map(torch.cuda.get_device_properties, range(torch.cuda.device_count())))
            self.note(unified=any(getattr(card, "is_integrated", False) for card in cards))
            self.note(cards=[str(getattr(card, "uuid", "")) for card in cards])

    def allocate(self) -> None:
        """Ask for each amount in turn. No page is written to, so the host's memory is never filled."""
        tensors = []
        for mib in self.args.allocate:
            try:
                tensors.append(torch.empty(mib * MIB, dtype=torch.uint8, device=self.device))
            except RuntimeError:
                self.note(refused_mib=mib)
                raise
            self.note(granted_mib=mib)

    def calibrate(self) -> tuple[int, int]:
        """Return a matrix width at which a product outlasts its launch, and how many products fill a step."""
        for width in (256, 512, 1024, 2048, 4096):
            matrix, timings = torch.randn(width, width, device=self.device), []
            for _ in range(5):
                began = time.monotonic()
                (matrix @ matrix)[0, 0].item()
                timings.append(time.monotonic() - began)
            if min(timings) > WORK_S / 10:
                break
        return width, max(1, round(WORK_S / min(timings)))

    def train(self) -> None:
        """Train a tiny model under a steady load of matrix products, and record every step.

        Training ends early once an `--until` file exists, or the doctor's process has gone.
        """
        args, device = self.args, self.device
        width, passes = args.load or self.calibrate()
        self.note(load=[width, passes])
        ballast = torch.ones(args.ballast_mib * MIB, dtype=torch.uint8, device=device)
        matrix = torch.randn(width, width, device=device)
        model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 2)).to(device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        training, validation = _loader(args.batches), _loader(4)
        for epoch in range(1, args.epochs + 1):
            for batch, (inputs, labels) in enumerate(training):
                time.sleep(args.wait_s)
                inputs, labels = inputs.to(device), labels.to(device)
                began_at = time.monotonic()
                for _ in range(passes):
                    matrix @ matrix
                optimizer.zero_grad()
                loss = nn.functional.cross_entropy(model(inputs), labels)
                loss.backward()
                optimizer.step()
                ended_at = time.monotonic()
                loss.item()  # This waits for the device, which the products have kept busy until now.
                self.note(step=[ended_at, time.monotonic() - began_at, epoch])
                if batch == 5:
                    self.note_memory()
                if any(path.exists() for path in args.until) or not Path(f"/proc/{args.doctor}").exists():
                    return
            with torch.no_grad():
                right = sum(
                    (model(x.to(device)).argmax(1) == y.to(device)).sum().item() for x, y in validation
                )
            print(f"epoch {epoch}: {right} of {len(validation.dataset)} right", flush=True)
            self.note(validations=epoch)
        del ballast

    def note_memory(self) -> None:
        """Record the resident memory of the job and its loader workers, and the CUDA allocator's peak."""
        pids = [os.getpid(), *(child.pid for child in multiprocessing.active_children())]
        pages = [int(Path(f"/proc/{pid}/statm").read_text().split()[1]) for pid in pids]
        self.note(
            pids=pids,
            resident_mib=[count * os.sysconf("SC_PAGE_SIZE") / MIB for count in pages],
            reserved_mib=torch.cuda.max_memory_reserved() / MIB if self.on_gpu else None,
        )


def _loader(batches: int) -> Any:
    inputs = torch.randn(batches * BATCH, 16)
    return DataLoader(TensorDataset(inputs, (inputs[:, 0] > 0).long()), BATCH, shuffle=True, num_workers=2)


def main() -> None:
    """Run one trial job, as the command line describes it."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("account", type=Path, help="the file for the job's own figures")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--batches", type=int, default=40_000)
    parser.add_argument("--wait-s", type=float, default=0.025, help="before each step, as for a slow disk")
    parser.add_argument("--ballast-mib", type=int, default=0)
    parser.add_argument("--load", type=int, nargs=2, help="an earlier job's matrix width and products a step")
    parser.add_argument("--until", type=Path, action="append", default=[], help="end once this file exists")
    parser.add_argument("--doctor", type=int, default=os.getpid(), help="end once this process has gone")
    parser.add_argument("--allocate", type=int, nargs="+", help="ask for so many MiB, and do not train")
    trial = Trial(parser.parse_args())
    trial.describe()
    if trial.args.allocate:
        trial.allocate()
    else:
        trial.train()


if __name__ == "__main__":
    main()
