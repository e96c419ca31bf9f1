"""The commands that compare and reproduce results: `results`, `show` and `rerun`."""

import sys
from argparse import Namespace
from collections.abc import Iterable, Sequence

import tensorshare as ts
from tensorshare.api.results.job_results import JobResults
from tensorshare.cli.output import Answer, shown
from tensorshare.cli.queueing import patterns_of
from tensorshare.cli.watching import lab_of, label_of, names_in, reported, run_of, waited
from tensorshare.core.files import replace_files
from tensorshare.core.spreadsheets import text_of


def results(args: Namespace) -> Answer:
    """Show each job's parameters, last metrics and output folder, or the best job or setting."""
    metric = args.best if args.ranking is None else args.ranking
    for flag in (flag for flag in ("mode", "over", "at") if getattr(args, flag) and metric is None):
        raise ts.InputError(f"--{flag} needs --best or --ranking, with the name of a metric.")
    lab = lab_of(args)
    labels = [
        each
        for text in args.run or ()
        for each in ([text] if lab._store.runs.find(text) else text.split(","))
    ]
    runs = lab.runs(*labels) if labels else lab.runs(run_of(lab, None).id)
    metrics = runs._metrics if len(runs) > 1 else runs[0]._metrics
    metrics.add_patterns(args.metrics and patterns_of(args.metrics))
    for run in runs if args.wait else ():
        waited(args, run)
    if metric is None:
        table = metrics.table()
    else:
        over = args.over and [name for text in args.over for name in text.split(",")]
        ranked = metrics.ranked(metric or None, args.mode, over, args.at)
        heading = f"The {'ranking by' if args.best is None else 'best'} {ranked.metric} of {metrics.title}"
        table = JobResults.of_ranking(heading, ranked, None if args.best is None else 1)
    files = [(args.csv, _csv(*table.cells()))] if args.csv else []
    if args.curves:
        points = metrics.points()
        files.append((args.curves, _csv(list(points), zip(*points.values(), strict=True))))
    replace_files(files)
    return shown(table, "jobs", run=runs[-1].id)


def _csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> bytes:
    return text_of(header, rows).encode("utf-8-sig")


def show(args: Namespace) -> Answer:
    """Say where a job's result came from: its command, folders, git commit and diff, Python and device."""
    run = run_of(lab_of(args), args.run, args.name)
    found = {name: run.show(name) for name in names_in(run, args.name)}
    fields = ("command", "cwd", "out", "snapshot", "commit", "diff", "python", "packages", "device")
    data = [
        {"run": run.id, "name": name, **{f: getattr(each, f) for f in fields}} for name, each in found.items()
    ]
    return Answer(data[0] if args.name in run else data, "\n\n".join(map(repr, found.values())))


def rerun(args: Namespace) -> Answer:
    """Run a job again from its snapshot, as a run of its own, and wait for it."""
    lab = lab_of(args)
    earlier = run_of(lab, args.run, args.name)
    run, name = earlier._rerun(args.name, {}, lab._devices), earlier._handle.job(args.name).name
    text = f"Run {run.id} repeats {name} of run {label_of(earlier)}."
    if args.no_wait:
        return Answer({"run": run.id, "jobs": [name]}, text)
    print(f"{text} It goes on if this command is interrupted.", file=sys.stderr)
    answer = reported(run, waited(args, run))
    return answer._replace(text=f"{answer.text}\n\n{run._metrics.table()}")
