"""The `status` command."""

import shutil
import sys
import time
from argparse import Namespace
from collections.abc import Mapping, Sequence

import tensorshare as ts
from tensorshare.api.lab_folder import nearby
from tensorshare.api.results.report import Report
from tensorshare.api.run import Run
from tensorshare.cli.output import Answer, described, printable, rows
from tensorshare.cli.watching import lab_of, label_of
from tensorshare.core.records import ENDED
from tensorshare.core.table import MOST_ROWS_SHOWN, Table, roughly

_EVERY_S = 2.0
_CLEAR = "\x1b[H\x1b[2J"
_SHOWN = ("name", "state", "steps_done", "left", "metric", "priority", "slowdown", "max_slowdown")


def status(args: Namespace) -> Answer:
    """Show where the jobs stand: their time left, priority and latest metric."""
    if args.watch and args.json:
        raise ts.InputError("--watch does not go with --json.")
    lab, watched = lab_of(args), dict[int, Run]()
    while True:
        runs = lab.runs() if args.run is None else lab.runs(args.run)
        going = {run.id: run for run in runs if not run.finished}
        watched |= going
        began, answer = time.monotonic(), _answer(lab, list(watched.values()) or runs[-1:], args.json)
        if args.watch and sys.stdout.isatty():
            print(_CLEAR, end="")
        if not (args.watch and going):
            return answer
        print(_fitted(printable(answer.text)), flush=True)
        time.sleep(max(_EVERY_S, 10 * (time.monotonic() - began)))


def _answer(lab: ts.Lab, runs: Sequence[Run], as_json: bool) -> Answer:
    data, texts = [], []
    for run in runs:
        report, jobs = run.status(), run._handle.rows()
        if len(jobs) > MOST_ROWS_SHOWN:  # The jobs that are at work come first, since not all are shown.
            jobs.sort(key=lambda job: (not job.status.on_device, job.status.state in ENDED))
        latest = run._metrics.latest(jobs if as_json else jobs[:MOST_ROWS_SHOWN])
        if as_json:
            about = {"left_s": report.left_s, "groups": report.group_notes, "stalled": report.stalled}
            data.append(described(report, "jobs", run=run.id, name=run.name, **about))
            for row in data[-1]["jobs"]:
                row["metric"] = latest.get(row["name"])
        else:
            texts.append(f"Run {label_of(run)}: {_table(report, [job.name for job in jobs], latest)}")
    text = "\n\n".join(texts) or "Nothing has run in this lab. Try `tensorshare submit -- python train.py`."
    text += "" if texts else nearby()
    if lab.drained:
        text += f"\nDrained: {', '.join(lab.drained)}."
    return Answer({"runs": data, "drained": lab.drained}, text)


def _table(report: Report, order: Sequence[str], latest: Mapping[str, str]) -> Table:
    """Return a report with the columns that a terminal has room for."""
    by_name = {row["name"]: row for row in rows(report)}
    jobs = [by_name[name] for name in order if name in by_name]
    for job in jobs[:MOST_ROWS_SHOWN]:
        job |= {"left": roughly(job["left_s"]) if job["left_s"] else None, "metric": latest.get(job["name"])}
    shown = [*_SHOWN, *["reason"] * any(job["reason"] for job in jobs)]
    left = f". About {roughly(report.left_s)} left" if report.left_s else ""
    return Table(
        report.heading + left,
        dict.fromkeys(shown, "object"),
        jobs,
        notes=[*report.group_notes, *report.notes],
    )


def _fitted(text: str) -> str:
    """Cut text to the terminal, so that its top stays in view."""
    if not sys.stdout.isatty():
        return text + "\n"
    width, height = shutil.get_terminal_size()
    return "\n".join(line[:width] for line in text.splitlines()[: height - 1])
