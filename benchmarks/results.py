"""How long `run.results()` takes for 1,000 jobs with 1 MB of log each. It takes about five minutes.

The jobs are real, and each prints a progress bar and a line for each epoch, with no pattern given. The first
call reads all of that. The later ones are timed in this process and in a new one, imports included. It exits
non-zero if a target is missed.
"""

import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from targets import check

import tensorshare as ts

JOBS, LOG_BYTES = 1000, 10**6
AGAIN = "import sys, tensorshare as ts; ts.Lab(sys.argv[1], 'cpu:0').runs()[0].results().val_acc"


def log_text() -> str:
    draw, parts, size = random.Random(0).random, [], 0
    while size < LOG_BYTES:
        epoch, step = divmod(len(parts), 500)
        bar = f"{step // 5:3}%|{'#' * (step // 13):40}| {step}/500 [00:12<00:30, {20 + draw():.2f}it/s"
        parts.append(f"\rEpoch {epoch}: {bar}, loss={draw():.4f}]")
        if step == 499:
            parts[-1] += f"\nepoch {epoch} | val loss {draw():.4f} | val_acc: {draw():.4f}\n"
        size += len(parts[-1])
    return "".join(parts)


def seconds_of(call: Callable[[], object]) -> float:
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def main() -> int:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        Path(name, "printed.log").write_text(log_text())
        lab = ts.Lab(Path(name, "lab"), "cpu:0", max_jobs_per_device=16)
        run = lab.run(ts.sweep("cat printed.log && true", {"seed": range(JOBS)}, cwd=name), "blind")
        run.wait()
        cpu_s, first_s = time.process_time(), seconds_of(run.results)
        print(f"The first call takes {first_s:.0f} s, with {time.process_time() - cpu_s:.0f} s of CPU time.")
        assert run.results().val_acc.count() == JOBS
        later = {
            "the second call": seconds_of(run.results),
            "a new process": seconds_of(
                lambda: subprocess.run([sys.executable, "-c", AGAIN, lab.path], check=True)
            ),
        }
    met = [check(f"{what}, {first_s / s:.0f}x sooner", s, " s", at_most=2) for what, s in later.items()]
    return not all(met)


if __name__ == "__main__":
    sys.exit(main())
