"""Real jobs under seeded faults, and a queue of 10,000. Everything is measured here, on CPU devices."""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from random import Random
from typing import Any

import pandas
import psutil
from targets import check

import tensorshare as ts
from tensorshare.core.scheduling import ClusterView, Plan
from tensorshare.hook._tensorshare_hook import FOLDER_VARIABLE
from tensorshare.runtime.store import Store
from tensorshare.scheduling.policies.blind import Blind

JOBS, FAULTS, QUEUED = 200, 50, 10_000
KINDS = ("kill the client", "kill the supervisor", "kill a job", "stop and continue the supervisor")
# It keeps its own account: its process id at each start, a line at its end, and its longest wait in a step.
JOB = """import os, sys, time, tensorshare as ts
def note(*words):
    print(*words, file=open(sys.argv[1], "a"), flush=True)
note("start", os.getpid())
longest = 0
for _ in range(60):
    until = time.process_time() + 0.004
    while time.process_time() < until:
        pass
    time.sleep(0.016)
    began = time.monotonic()
    ts.step()
    longest = max(longest, time.monotonic() - began)
note("end", longest)"""
CLIENT = "import sys, tensorshare as ts; ts.Lab(sys.argv[1], 'cpu:0').runs()[-1].wait()"


def take_turns(view: ClusterView) -> Plan:
    """For half of the jobs. They are too short for the guard to pause, and faults must meet pauses too."""
    plan = Blind().decide(view)
    for device in (device for device in view.devices if len(device.jobs) == 2):
        plan[device.jobs[int(2 * view.now) % 2].task.id] = ts.Placement(device.address, paused=True)
    return plan


def faults(folder: Path, seed: int) -> list[bool]:
    cores, random = min(2, len(os.sched_getaffinity(0))), Random(seed)
    lab = ts.Lab(folder / "lab", [f"cpu:{n}" for n in range(cores)])
    store, names = Store(lab.path), [f"job-{n}" for n in range(JOBS)]

    def job(name: str) -> ts.Job:
        return ts.Job([sys.executable, "-c", JOB, folder / name], name, 3, 60, "short")

    lab.profile(job("profiled"), progress=False)
    runs = [lab.run(map(job, names[: JOBS // 2])), lab.run(map(job, names[JOBS // 2 :]), take_turns)]
    client, killed, done = _client(lab), set[str](), Counter[str]()
    for at in sorted(random.sample(range(JOBS - 10), FAULTS)):  # by the number of jobs that have ended
        while JOBS - store.open_count() < at:
            time.sleep(0.05)
        time.sleep(random.random() * 0.3)
        done[kind := random.choice(KINDS)] += 1
        if kind == "kill the client":
            client.kill()
            client.wait()
            client = _client(lab)
        elif kind == "kill a job":
            process, name = random.choice(_until(lambda: _ours(lab, JOB)))
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
                killed.add(name)
        else:
            [(supervisor, _), *_] = _until(lambda: _ours(lab, "tensorshare.runtime.supervisor"))
            with contextlib.suppress(psutil.NoSuchProcess):
                supervisor.suspend()
                time.sleep(0 if kind == "kill the supervisor" else random.uniform(0.2, 3))
                supervisor.kill() if kind == "kill the supervisor" else supervisor.resume()
    report = pandas.concat([run.wait(300).to_frame() for run in runs]).set_index("name")
    time.sleep(3)  # for the supervisor to leave
    notes = {n: (folder / n).read_text().splitlines() if (folder / n).exists() else [] for n in names}
    waits_s = {
        name: float(lines[-1].split()[1]) for name, lines in notes.items() if lines and "end" in lines[-1]
    }
    well = {name for name in waits_s if (report.state[name], report.exit_code[name]) == ("done", 0)}
    well |= {name for name in killed if (report.state[name], report.exit_code[name]) == ("failed", -9)}
    pauses, shared = (
        sum((run.events().event == "paused").sum() for run in runs),
        report.partners.map(bool).sum(),
    )
    print(f"{JOBS} jobs on {cores} CPU cores, seed {seed}: {shared} shared, with {pauses} pauses.")
    print(f"     faults: {json.dumps(done)}; the client's last exit code: {client.wait()}")
    return [
        check("jobs lost or misreported", JOBS - len(well), "", at_most=0),
        check(
            "jobs run twice", sum(str(lines).count("start") > 1 for lines in notes.values()), "", at_most=0
        ),
        check("the longest that a job stood paused", max(waits_s.values()), " s", at_most=5),
        check("processes left", len(_ours(lab, "")), "", at_most=0),
        check("faults in the store", len(store.faults()), "", at_most=0),
    ]


def _client(lab: ts.Lab) -> subprocess.Popen[bytes]:
    return subprocess.Popen([sys.executable, "-c", CLIENT, lab.path], stderr=subprocess.DEVNULL)


def _ours(lab: ts.Lab, word: str) -> list[tuple[psutil.Process, str]]:
    """This lab's processes with that word in their command, each with the name in its last word."""
    found = []
    for process in psutil.process_iter(["cmdline", "environ"]):
        words, mark = process.info["cmdline"] or [], (process.info["environ"] or {}).get(FOLDER_VARIABLE, "")
        if any(text.startswith(str(lab.path)) for text in (*words, mark)) and word in (*words, ""):
            found.append((process, Path(words[-1]).name if words else ""))
    return found


def _until(find: Callable[[], Any]) -> Any:
    while not (found := find()):
        time.sleep(0.02)
    return found


def long_queue(folder: Path) -> list[bool]:
    lab, stamps = ts.Lab(folder / "lab", "cpu:0"), folder / "stamps"
    line = f"date +%s.%N >> {stamps}; sleep 0.3; date +%s.%N >> {stamps}; : {{n}}"
    began = time.perf_counter()
    run = lab.run(ts.sweep(line, {"n": range(QUEUED + 100)}))
    print(f"{QUEUED:,} jobs in the queue, which took {time.perf_counter() - began:.1f} s to submit.")
    try:
        _until(lambda: stamps.exists() and len(stamps.read_text().split()) > 42)
        times = list(map(float, stamps.read_text().split()))
        answers_s = []
        for flags in ([], ["--json"]) * 2:
            began = time.perf_counter()
            command = [sys.executable, "-m", "tensorshare", "status", "--lab", lab.path, *flags]
            subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
            answers_s.append(time.perf_counter() - began)
    finally:
        run.cancel()
    gaps_s = [start - end for end, start in zip(times[1::2], times[2::2], strict=False)]
    return [
        check("`tensorshare status`, slowest of 4", max(answers_s), " s", at_most=1),
        check(
            f"from a job's end to the next one's start, slowest of {len(gaps_s)}",
            max(gaps_s),
            " s",
            at_most=0.5,
        ),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", choices=["faults", "queue"])
    args, met = parser.parse_args(), []
    for name, part in {"faults": lambda folder: faults(folder, args.seed), "queue": long_queue}.items():
        if args.only in (None, name):
            with tempfile.TemporaryDirectory(
                prefix="tensorshare-faults-", ignore_cleanup_errors=True
            ) as folder:
                met += part(Path(folder))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
