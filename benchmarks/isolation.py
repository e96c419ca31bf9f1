"""What it costs to snapshot a project, and to keep a job's files apart. It takes under a minute.

Each figure is the best of five tries. A job's loops are timed inside it, and compared with the same loops in
a plain process. It exits non-zero if a target is missed.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image
from targets import check

import tensorshare as ts

TRIES = 5
LOOPS = """import json, pathlib, subprocess, sys, timeit
from PIL import Image
def best(loop): return min(timeit.repeat(loop, number=1, repeat=5))
names = [str(path) for path in pathlib.Path("data").glob("*/*")]
print(json.dumps({
    "reading an image's file": best(lambda: [open(name, "rb").read() for name in names]) / len(names),
    "decoding it too": best(lambda: [Image.open(name).load() for name in names]) / len(names),
    "starting Python with pandas": best(lambda: subprocess.run([sys.executable, "-c", "import pandas"])),
}))"""


def make_project(folder: Path) -> None:
    """Write 2,000 modules of 8 kB, and a data set of 2,000 images."""
    image = Image.effect_noise((224, 224), 20).convert("RGB")
    for number in range(2000):
        for part in ("src", "data"):
            (folder / part / str(number % 100)).mkdir(parents=True, exist_ok=True)
        (folder / f"src/{number % 100}/{number}.py").write_text("x = 1  \n" * 1000)
        image.save(folder / f"data/{number % 100}/{number}.jpg")


def submission_s(lab: Path, cwd: Path) -> float:
    """Time `lab.run` in a fresh lab."""
    opened, began = ts.Lab(lab, "cpu:0"), time.perf_counter()
    run = opened.run(ts.Job("true", cwd=cwd))
    seconds = time.perf_counter() - began
    run.wait()
    return seconds


def main() -> int:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        scratch = Path(name)
        make_project(project := scratch / "project")
        (empty := scratch / "empty").mkdir()
        with_s, without_s = (
            min(submission_s(scratch / f"lab-{cwd.name}-{n}", cwd) for n in range(TRIES))
            for cwd in (project, empty)
        )
        print(f"Submitting takes {with_s / without_s:.1f}x as long in the project as in an empty folder.")
        command = [sys.executable, "-c", LOOPS]
        plain = json.loads(subprocess.check_output(["taskset", "-c", "0", *command], cwd=project))
        run = ts.Lab(scratch / "lab", "cpu:0").run(ts.Job(command, "loops", cwd=project))
        run.wait()
        for loop, seconds in json.loads(run.logs("loops", 1)).items():
            print(f"{loop}: {seconds / plain[loop]:.2f}x, or {1e6 * (seconds - plain[loop]):.0f} µs more")
    return 0 if check("a snapshot of 2,000 files adds", with_s - without_s, " s", at_most=1) else 1


if __name__ == "__main__":
    sys.exit(main())
