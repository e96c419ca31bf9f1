"""Real jobs under seeded faults, and a queue of 10,000. Everything is measured here, on CPU devices.

faults_kinds.py lists the faults. Each job keeps its own record of its starts, its end and its longest pause.
The campaign is divided among labs that run at once, since most faults only wait. Each has a small disk, a
copy of the package and process ids of its own, for which `unshare` must be allowed to make a user namespace.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from random import Random
from typing import Any

import faults_job
from faults_campaign import Campaign
from faults_kinds import FAULTS, NEED_TURNS
from targets import check

import tensorshare as ts
from tensorshare.runtime.store import JobRow

JOBS, LABS, QUEUED = 2000, 3, 10_000
# The shell stays, to collect the orphans as the namespace's first process.
CONFINED = ("unshare", "-rmpf", "--mount-proc", "--kill-child", "sh", "-c")
MOUNTING = 'mount -t tmpfs -o size=192m disk "$0" && "$@"; exit $?'


def faults(folder: Path, seed: int, jobs: int, labs: int) -> list[bool]:
    began, load = time.monotonic(), os.getloadavg()[0]
    parts = [folder / f"lab-{at}" for at in range(labs)]
    processes = [_start_part(part, seed, jobs, at, labs) for at, part in enumerate(parts)]
    if any([process.wait() for process in processes]):  # noqa: C419  (all are waited for)
        return [check("labs whose campaign broke off", sum(bool(p.returncode) for p in processes), "", 0)]
    found = [json.loads((part / "found.json").read_text()) for part in parts]
    counts = {key: sum((Counter(each[key]) for each in found), Counter[str]()) for key in found[0]}
    total, cores = counts["totals"], min(2, len(os.sched_getaffinity(0)))
    print(
        f"{counts['forms'].total():,} jobs and {counts['faults'].total():,} faults in {labs} labs on {cores} "
        f"CPU cores, seed {seed}, in {time.monotonic() - began:.0f} s. The load before was {load:.1f}."
    )
    for key in (
        "faults",
        "seconds in faults",
        "forms",
        "victims",
        "events",
        "states",
        "states without keeper",
    ):
        print(f"     {key}: {_listed(counts[key])}")
    pause_s, wait_s = (max(each["longest"][key] for each in found) for key in ("pause", "wait"))
    return [
        check("jobs lost or misreported", total["wrong"], "", at_most=0),
        check("jobs run twice, or while on hold", total["twice"], "", at_most=0),
        check("jobs that are done and lack metrics, with no note", total["silent"], "", at_most=0),
        check("the longest that a job stood paused", pause_s, " s", at_most=5),
        check("the slowest cancel in a fault, or suspend of a waiting job", wait_s, " s", at_most=5),
        check("processes left", total["left"], "", at_most=0),
        check("faults in the store", total["in the store"], "", at_most=0),
    ]


def _start_part(folder: Path, seed: int, jobs: int, at: int, labs: int) -> subprocess.Popen[bytes]:
    """Start one lab's share of the campaign, from a copy of the package and on a disk of its own."""
    for name in ("disk", "work", "none/tensorshare"):
        (folder / name).mkdir(parents=True)
    shutil.copytree(Path(ts.__file__).parent, folder / "site" / "tensorshare", symlinks=True)
    # While the copy is missing, Python must not find another installation.
    (folder / "none/tensorshare/__init__.py").write_text("raise ModuleNotFoundError('tensorshare')")
    env = {"PYTHONPATH": f"{folder}/site:{folder}/none", "TENSORSHARE_BOOKINGS": f"{folder}/bookings"}
    env |= {"XDG_CACHE_HOME": f"{folder.parent}/cache", "OPENBLAS_NUM_THREADS": "1"}
    env |= {"PYTHONPYCACHEPREFIX": f"{folder.parent}/bytecode", "PYTHONDONTWRITEBYTECODE": ""}
    flags = [f"--seed={seed}", f"--jobs={jobs}", f"--labs={labs}", f"--part={at}"]
    command = [
        *CONFINED,
        MOUNTING,
        str(folder / "disk"),
        sys.executable,
        str(Path(__file__).resolve()),
        *flags,
    ]
    return subprocess.Popen(command, cwd=folder / "work", env=os.environ | env)


def one_part(folder: Path, seed: int, jobs: int, at: int, labs: int) -> None:
    """Carry out one lab's share of the campaign, and write what it has found."""
    warnings.filterwarnings(
        "ignore", "The (jobs have ended|lab's store)|tensorshare's files|Job .* cannot end"
    )
    # Each kind is spread evenly over the list, so that a small campaign has all of them.
    spread = [(n / count, kind) for kind, count in FAULTS.items() for n in range(count)]
    spread.sort(key=lambda each: each[0])
    kinds = [spread[n % len(spread)][1] for n in range(jobs // 2)]
    Random(seed).shuffle(kinds)
    kinds = kinds[at::labs]
    guarded = [n for n, kind in enumerate(kinds) if kind not in NEED_TURNS][-(len(kinds) // 5) :]
    kinds = [kind for n, kind in enumerate(kinds) if n not in guarded] + [kinds[n] for n in guarded]
    campaign = Campaign(folder, seed * labs + at)
    campaign.carry_out(len(range(at, jobs, labs)), kinds, len(kinds) - len(guarded))
    give_up_at = time.monotonic() + 10
    while campaign.processes() and time.monotonic() < give_up_at:  # The supervisor leaves meanwhile.
        time.sleep(0.2)
    found = _judged(campaign) | {"faults": Counter(kind.__name__ for kind in kinds)}
    (folder / "found.json").write_text(json.dumps(found))


def _judged(campaign: Campaign) -> dict[str, Any]:
    """Compare what the lab says of each job with the job's own account, and print those that differ."""
    store, hits, runs = campaign.store, campaign.hits, campaign.lab.runs()
    rows = {row.name: row for run in runs for row in store.jobs(run.id)}
    events = [event[1:3] for run in runs for event in store.events(run.id)]
    suspensions = Counter(name for name, kind in events if kind == "suspended")
    lines = {name: Counter(line.split()[0] for line in campaign.account(name)) for name in campaign.forms}
    points = [run._metrics.points() for run in runs]
    logged = {pair for each in points for pair in zip(each["name"], each["step"], strict=True)}
    flawed = {
        "wrong": [name for name in lines if not _is_true(campaign, rows, name, lines[name])],
        "twice": [name for name in lines if _ran_twice(hits[name], lines[name], suspensions[name])],
        "silent": [name for name in lines if _lacks_metrics(rows[name], logged)],
    }
    for flaw, name in ((flaw, name) for flaw, names in flawed.items() for name in names):
        status = rows[name].status
        print(
            "    ",
            flaw,
            campaign.folder.name,
            name,
            campaign.forms[name],
            +hits[name],
            campaign.account(name),
        )
        print("        ", status.state, rows[name].attempt, status.error, status.notes)
    steps_s = [float(line[4:]) for name in lines for line in campaign.account(name) if line.startswith("end")]
    hit = [
        name
        for name in lines
        if any(hits[name][how] for how in ("killed", "unkept", "restarts", "on a full disk"))
    ]
    left = {"left": len(campaign.processes()), "in the store": len(store.db.faults())}
    return {
        "totals": {flaw: len(names) for flaw, names in flawed.items()} | left,
        "longest": {"pause": max(*steps_s, campaign.stopped_s), "wait": max(campaign.waits_s, default=0)},
        "seconds in faults": {name: round(seconds) for name, seconds in campaign.seconds.items()},
        "forms": Counter(campaign.forms.values()),
        "victims": Counter(campaign.forms[name] for name in hit)
        + Counter("while put back" for name in hit if hits[name]["hit while put back"])
        + Counter("on a full disk" for name in hit if hits[name]["on a full disk"])
        + Counter("after returning" for name in hit if hits[name]["lines when returned"]),
        "events": Counter(
            kind for _, kind in events if kind in ("paused", "put back", "suspended", "retried")
        ),
        "states": Counter(row.status.state for row in rows.values())
        + Counter("of those may have finished" for row in rows.values() if row.status.may_have_finished),
        "states without keeper": Counter(rows[name].status.state for name in lines if hits[name]["unkept"]),
    }


def _is_true(campaign: Campaign, rows: dict[str, JobRow], name: str, lines: Counter[str]) -> bool:
    """Tell whether a job's state agrees with its own account, and with what was done to it."""
    status, hits, form = rows[name].status, campaign.hits[name], campaign.forms[name]
    state, future = status.state, campaign.futures.get(name)
    if hits["shown as alive"] or (future and (future.exception() is None) != (state == "done")):
        return False
    if hits["unplanned"]:
        return state == "failed" and "took over 1 s" in status.error and not lines
    if hits["cancelled"]:
        return state == "cancelled"
    if name in campaign.parents and rows[campaign.parents[name]].status.state != "done":
        return state == "failed" and not lines
    if state == "done":
        returned = form != "function" or campaign.runs[name].result(name) == str(campaign.accounts / name)
        return returned and status.exit_code == 0 and lines["end"] > 0
    if hits["lines when returned"]:
        return False
    if state == "failed":
        return hits["killed"] > hits["retries"]
    # A shell's exit code is lost with its keeper. So is that of a script that began on a full disk.
    may_be_lost = form == "sequence" or hits["on a full disk"] > 0
    unknown = may_be_lost and status.may_have_finished and lines["end"] + hits["killed"] > 0
    unkept = hits["unkept"] > 0 and (unknown or hits["killed"] > hits["retries"])
    return state == "interrupted" and (unkept or (hits["restarts"] > 0 and not hits["retries"]))


def _ran_twice(hits: Counter[str], lines: Counter[str], suspensions: int) -> bool:
    """Tell whether a job ran more often than its suspensions, and its retries after a fault, explain."""
    again = (hits["killed"] + hits["restarts"]) * hits["retries"]
    repeated = lines["start"] > 1 + suspensions + again or lines["end"] > 1 + again
    after_returning = 0 < hits["lines when returned"] < lines.total()
    return repeated or after_returning or bool(lines["overlap"] or hits["ran while held"])


def _lacks_metrics(row: JobRow, logged: set[tuple[str, int]]) -> bool:
    """Tell whether a job that is done lacks a step's metric in silence."""
    steps = range(faults_job.STEPS)
    is_noted = any("lost" in note and "results" in note for note in row.status.notes)
    return row.status.state == "done" and not is_noted and any((row.name, n) not in logged for n in steps)


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in counts.most_common())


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
    parser.add_argument("--jobs", type=int, default=JOBS, help="There are half as many faults.")
    parser.add_argument("--only", choices=["faults", "queue"])
    parser.add_argument("--labs", type=int, default=LABS, help="So many labs share the jobs and the faults.")
    parser.add_argument("--part", type=int, help=argparse.SUPPRESS)
    args, met = parser.parse_args(), []
    if args.part is not None:
        one_part(Path.cwd().parent, args.seed, args.jobs, args.part, args.labs)
        return 0
    for name, part in {
        "faults": lambda folder: faults(folder, args.seed, args.jobs, args.labs),
        "queue": long_queue,
    }.items():
        if args.only in (None, name):
            with tempfile.TemporaryDirectory(
                prefix="tensorshare-faults-", ignore_cleanup_errors=True
            ) as folder:
                met += part(Path(folder))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
