"""Make the README's picture: profile seven bundled jobs for real, and photograph the dashboard."""

import tempfile
from pathlib import Path

from browser import notebook

PICTURE = Path(__file__).parents[1] / "docs/images/dashboard.png"
CELL = """import tensorshare as ts
waits_s = {"resnet": 0, "transformer": 0, "lstm": 0.02, "cnn": 0.04, "gpt": 0.06, "gan": 0.1, "loader": 0}
jobs = [ts.workloads.job(name, steps=2000, input_wait_s=s) for name, s in waits_s.items()]
lab = ts.Lab("lab")
lab.profile(jobs, progress=False)
lab.measure_pairs([(jobs[2], jobs[5])], progress=False)
ts.widgets.Dashboard(lab, jobs)"""

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, notebook(Path(folder), [CELL], width=1150) as book:
        book.page.set_default_timeout(300_000)
        output = book.run_cell(0)
        book.text("All are profiled")
        book.tab("2 Heatmap")
        output.locator(
            "g.mark-rect path[aria-label*='job: transformer'][aria-label*='partner: lstm']:visible"
        ).click()
        book.text("what drove it")
        book.page.mouse.move(0, 0)
        book.page.wait_for_timeout(2000)
        PICTURE.parent.mkdir(exist_ok=True)
        output.locator(".jp-OutputArea-output").first.screenshot(path=PICTURE)
