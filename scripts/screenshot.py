"""Make the manual's pictures: run a sweep and profile seven jobs for real, and photograph the panels."""

import tempfile
from pathlib import Path

from browser import notebook
from playwright.sync_api import Locator

PICTURES = Path(__file__).parents[1] / "docs/images"
TRAIN = """import argparse, time
import numpy as np
import tensorshare as ts
parser = argparse.ArgumentParser()
for name, kind in (("lr", float), ("batch", int), ("seed", int)):
    parser.add_argument(f"--{name}", type=kind)
args = parser.parse_args()
rng = np.random.default_rng(args.seed)
inputs, weights = rng.normal(size=(6000, 100)), np.zeros(100)
labels = inputs[:, :10].sum(axis=1) + rng.normal(size=6000) > 0
weights += rng.normal(size=100) / 10
for step in range(150):
    time.sleep(0.03)
    batch = rng.integers(4000, size=args.batch)
    errors = 0.5 + np.tanh(inputs[batch] @ weights / 2) / 2 - labels[batch]
    weights -= args.lr * errors @ inputs[batch] / args.batch
    ts.step()
    if step % 5 == 0:
        print(f"step={step} val_acc={np.mean((inputs[4000:] @ weights > 0) == labels[4000:]):.4f}")
"""
CELLS = [
    "import tensorshare as ts\nlab = ts.Lab('lab')\nts.widgets.Dashboard(lab)",
    """
waits_s = {"resnet": 0, "transformer": 0, "lstm": 0.02, "cnn": 0.04, "gpt": 0.06, "gan": 0.1, "loader": 0}
jobs = [ts.workloads.job(name, steps=2000, input_wait_s=s) for name, s in waits_s.items()]
lab.profile(jobs, progress=False)
lab.measure_pairs([(jobs[2], jobs[5])], progress=False)
ts.widgets.Dashboard(lab, jobs)""",
]


def photograph(output: Locator, name: str, down_to: Locator | None = None) -> None:
    output.page.mouse.move(0, 0)
    output.page.wait_for_timeout(3000)
    clip = output.locator(".jp-OutputArea-output").first.bounding_box()
    if clip and down_to and (last := down_to.bounding_box()):
        clip["height"] = last["y"] + last["height"] + 10 - clip["y"]
    output.page.screenshot(path=PICTURES / name, clip=clip)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, notebook(Path(folder), CELLS, 1150, 1600) as book:
        Path(folder, "train.py").write_text(TRAIN)
        book.page.set_default_timeout(300_000)
        output = book.run_cell(0)
        output.locator("textarea").nth(0).fill("python train.py")
        output.locator("textarea").nth(1).fill("lr = 0.02, 0.2, 2\nbatch = 16, 128\nseed = 0..1")
        book.box("Run name").fill("baseline")
        book.button("Run").click()
        book.text("12 done")
        photograph(output, "results.png", down_to=book.button("Export CSV"))

        book.command("notebook:clear-cell-output")
        output = book.run_cell(1)
        book.text("All are profiled")
        book.tab("Heatmap")
        output.locator(
            "g.mark-rect path[aria-label*='job: transformer'][aria-label*='partner: lstm']:visible"
        ).click()
        book.text("what drove it")
        photograph(output, "dashboard.png")
