"""Checks tensorshare on your GPU: `doctor --full`, the GPU tests, the live benchmark and a pair table.

It changes no setting. Results are kept in FOLDER as they come. If the time budget runs out, the same command
carries on.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

import torch
from targets import UNFINISHED

ROOT = Path(__file__).parents[1]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--budget-s", type=float, default=540)
    args, for_benchmark = parser.parse_known_args()
    if not torch.cuda.is_available():
        sys.exit("torch sees no GPU. benchmarks/live.py also runs on a CPU core.")
    deadline = time.monotonic() + args.budget_s
    args.folder.mkdir(parents=True, exist_ok=True)
    if code := doctor(args.folder):
        return code

    passed = args.folder / "tests-passed.txt"
    if not passed.exists():
        # The doctor has just run, and the other files import libraries that a GPU machine may lack.
        files = sorted(path for path in ROOT.glob("tests/*/test_*.py") if "mark.gpu" in path.read_text())
        chosen = ["-m", "gpu", "-k", "not doctor", *files]
        tests = subprocess.run([sys.executable, "-m", "pytest", *chosen], cwd=ROOT, check=False)
        if tests.returncode:
            return tests.returncode
        passed.write_text(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")

    def stage(script: str, *options: object) -> int:
        command = [sys.executable, ROOT / "benchmarks" / script, "--budget-s", deadline - time.monotonic()]
        return subprocess.run(list(map(str, [*command, *options])), check=False).returncode

    live = stage("live.py", "--lab", args.folder / "live", *for_benchmark)
    # A missed target is no reason to go without the table.
    return live if live == UNFINISHED else stage("pair_table.py", args.folder / "table") or live


def doctor(folder: Path) -> int:
    """Run `doctor --full` in this Python, unless it has passed. Each attempt's report is kept."""
    passed = folder / "doctor-passed.txt"
    if passed.exists():
        return 0
    report = folder / time.strftime("doctor-%Y%m%d-%H%M%S.txt")
    command = [
        "-m",
        "tensorshare",
        "doctor",
        "--full",
        "--lab",
        str(folder / "live"),
        "--report",
        str(report),
    ]
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
    code = subprocess.run([sys.executable, *command], env=os.environ | {"PATH": path}, check=False).returncode
    if not code:
        report.rename(passed)
        print(f"The report is now {passed}.", flush=True)
    return code


if __name__ == "__main__":
    sys.exit(main())
