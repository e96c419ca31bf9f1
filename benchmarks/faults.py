"""Real jobs under seeded faults, and a queue of 10,000. Everything is measured here, on CPU devices.

The faults are kills of the client, the supervisor, keepers and jobs, stalls of the supervisor, policies that
hang, and suspensions. Each job keeps its own record of its starts, its end and its longest pause.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas
from faults_campaign import Campaign
from targets import check

import tensorshare as ts

JOBS, QUEUED = 1000, 10_000


def faults(folder: Path, seed: int, jobs: int) -> list[bool]:
    campaign, began, load = Campaign(folder, seed), time.monotonic(), os.getloadavg()[0]
    done = campaign.carry_out(jobs, jobs // 2)
    time.sleep(3)  # The supervisor leaves meanwhile.
    runs = campaign.lab.runs()
    reports, events = [run.status() for run in runs], pandas.concat([run.events() for run in runs])
    rows = pandas.concat([report.to_frame() for report in reports]).set_index("name")
    suspensions = Counter(events[events.event == "suspended"].name)
    lines = {name: Counter(line.split()[0] for line in campaign.account(name)) for name in campaign.forms}
    wrong = [name for name in campaign.forms if not _is_true(campaign, rows, name, lines[name])]
    twice = [
        name for name in campaign.forms if _ran_twice(campaign.hits[name], lines[name], suspensions[name])
    ]
    steps_s = [float(line[4:]) for name in lines for line in campaign.account(name) if line.startswith("end")]
    print(
        f"{len(lines):,} jobs and {done.total()} faults on {campaign.cores} CPU cores, seed {seed}, in "
        f"{time.monotonic() - began:.0f} s. The load average before was {load:.1f}."
    )
    print(f"     faults: {_listed(done)}\n     forms: {_listed(Counter(campaign.forms.values()))}")
    print(
        f"     {(events.event == 'paused').sum():,} pauses, {suspensions.total()} suspensions, groups of "
        f"up to {max(report.groups().most_jobs.max() for report in reports)}; {_listed(Counter(rows.state))}"
    )
    unkept = [name for name, hits in campaign.hits.items() if hits["unkept"]]
    print(f"     of the {len(unkept)} jobs that lost a keeper: {_listed(Counter(rows.state[unkept]))}")
    for name in dict.fromkeys(wrong + twice):
        print("    ", name, campaign.forms[name], +campaign.hits[name], campaign.account(name))
        print("        ", rows.loc[name, ["state", "attempt", "error"]].tolist())
    return [
        check("jobs lost or misreported", len(wrong), "", at_most=0),
        check("jobs run twice, or while on hold", len(twice), "", at_most=0),
        check("the longest that a job stood paused", max(*steps_s, campaign.stopped_s), " s", at_most=5),
        check(
            "the slowest cancel in a stall, or suspend of a waiting job",
            max(campaign.waits_s),
            " s",
            at_most=5,
        ),
        check("processes left", len(campaign.processes()), "", at_most=0),
        check("faults in the store", len(campaign.store.db.faults()), "", at_most=0),
    ]


def _is_true(campaign: Campaign, rows: pandas.DataFrame, name: str, lines: Counter[str]) -> bool:
    """Tell whether a job's state agrees with its own account, and with what was done to it."""
    row, hits, form = rows.loc[name], campaign.hits[name], campaign.forms[name]
    if hits["unplanned"]:
        return row.state == "failed" and "took over 1 s" in row.error and not lines
    if hits["cancelled"]:
        return bool(row.state == "cancelled")
    if name in campaign.parents and rows.state[campaign.parents[name]] != "done":
        return row.state == "failed" and not lines
    if row.state == "done":
        returned = form != "function" or campaign.runs[name].result(name) == str(campaign.folder / name)
        return returned and row.exit_code == 0 and lines["end"] > 0
    if row.state == "failed":
        return hits["killed"] > hits["retries"]
    unknown = form == "sequence" and "may have finished" in row.error and lines["end"] + hits["killed"] > 0
    return row.state == "interrupted" and hits["unkept"] > 0 and (unknown or hits["killed"] > hits["retries"])


def _ran_twice(hits: Counter[str], lines: Counter[str], suspensions: int) -> bool:
    """Tell whether a job ran more often than its suspensions and its retries after a kill explain."""
    again = hits["killed"] * hits["retries"]
    repeated = lines["start"] > 1 + suspensions + again or lines["end"] > 1 + again
    return repeated or bool(lines["overlap"] or hits["ran while held"])


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{count} {name.replace('_', ' ')}" for name, count in counts.most_common())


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
    args, met = parser.parse_args(), []
    for name, part in {
        "faults": lambda folder: faults(folder, args.seed, args.jobs),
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
