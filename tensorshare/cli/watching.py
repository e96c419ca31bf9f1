"""The commands that show or steer the runs that a lab already has."""

import sys
import time
from argparse import Namespace
from collections import Counter
from collections.abc import Callable

import tensorshare as ts
from tensorshare.api.lab_folder import nearby
from tensorshare.api.results.report import Report
from tensorshare.api.run import Run
from tensorshare.cli.output import Answer, described, progress, rows, verdict
from tensorshare.core.progress import reporting
from tensorshare.core.records import ENDED
from tensorshare.runtime.store import JobRow

_EVERY_S = 0.5


def logs(args: Namespace) -> Answer | None:
    """Print the output of a job, or of several."""
    run = run_of(lab_of(args), args.run, args.name)
    if not args.follow:
        texts = {name: run.logs(name, args.lines) for name in names_in(run, args.name)}
        data = [{"run": run.id, "name": name, "log": text} for name, text in texts.items()]
        if args.name in run:
            return Answer(data[0], data[0]["log"])
        return Answer(data, "\n\n".join(f"==> {name} <==\n{text}" for name, text in texts.items()))
    if args.json:
        raise ts.InputError("--follow does not go with --json.")
    for text in run.follow(args.name, 10 if args.lines is None else args.lines):
        print(text, end="", flush=True)
    return None


def cancel(args: Namespace) -> Answer:
    """End jobs, with all that they started."""
    if bool(args.names) == args.all:
        raise ts.InputError("Give the names of the jobs to cancel, or --all.")
    lab, cancelled = lab_of(args), list[dict[str, object]]()
    if args.all:
        wanted = [(run, None) for run in (lab.runs() if args.run is None else [run_of(lab, args.run)])]
    else:
        wanted = [(run_of(lab, args.run, name), name) for name in args.names]
    # The latest run is cancelled first, or its jobs would start as those of the earlier runs end.
    for run, name in reversed(wanted):
        cancelled += [{"run": run.id, "name": ended} for ended in run.cancel(name)]
    return Answer({"cancelled": cancelled}, f"{len(cancelled):,} cancelled.")


def retry(args: Namespace) -> Answer:
    """Queue again the named jobs, or all that failed."""
    run = run_of(lab_of(args), args.run, next(iter(args.names), None))
    names = run.retry(args.names or None)
    outcome = f"{len(names):,} queued" if names else "no job has failed"
    return Answer({"run": run.id, "jobs": names}, f"Run {label_of(run)}: {outcome}.")


def update(args: Namespace) -> Answer:
    """Change the limit or the priority of jobs that have not ended."""
    if bool(args.names) == args.all:
        raise ts.InputError("Give the names of the jobs to update, or --all.")
    run = run_of(lab_of(args), args.run, next(iter(args.names), None))
    for name in (name for name in args.names if not run._handle.matching(name)):
        raise ts.InputError(f"Run {label_of(run)} has no job named {name!r}.")
    values = {"max_slowdown": args.max_slowdown, "priority": args.priority}
    names = [updated for name in args.names or [None] for updated in run.update(name, **values)]
    return Answer({"run": run.id, "jobs": names}, f"Run {label_of(run)}: {len(names):,} updated.")


def suspend(args: Namespace) -> Answer:
    """Have a job save and free its device, until it is resumed."""
    return _steer(args, Run.suspend, "is suspended")


def resume(args: Namespace) -> Answer:
    """Put a suspended job back in the queue."""
    return _steer(
        args, Run.resume, "is back in the queue", lambda row: row.hold or row.status.state == "suspended"
    )


def migrate(args: Namespace) -> Answer:
    """Suspend a job, and resume it on another device."""
    return _steer(args, lambda run, name: run.migrate(name, args.device), f"goes to {args.device}")


def _steer(
    args: Namespace,
    action: Callable[[Run, str], None],
    outcome: str,
    is_wanted: Callable[[JobRow], bool] = lambda row: row.status.state not in ENDED,
) -> Answer:
    run = run_of(lab_of(args), args.run, args.name)
    names = names_in(run, args.name, is_wanted)
    for name in names:
        action(run, name)
    text = "\n".join(f"Run {label_of(run)}: {name} {outcome}." for name in names)
    return Answer({"run": run.id, "jobs": names}, text or f"Run {label_of(run)}: no such job is left.")


def report(args: Namespace) -> Answer:
    """Show a run's outcome, and export it."""
    run = run_of(lab_of(args), args.run)
    outcome = waited(args, run) if args.wait else run.status()
    if args.csv:
        outcome.to_csv(args.csv)
    if args.html:
        ts.widgets.save_report(outcome, args.html)
    return reported(run, outcome)


def reported(run: Run, outcome: Report) -> Answer:
    """Return a run's report, with the exit code that it calls for."""
    data = described(outcome, "jobs", run=run.id, stalled=outcome.stalled)
    return Answer(data, f"Run {label_of(run)}: {outcome}", verdict(outcome))


def waited(args: Namespace, run: Run) -> Report:
    """Wait for the run to end, and return its report. Show progress, and print each device hold once."""
    told: list[str] = []
    with reporting(progress(args)) as tell:
        while not run.finished:
            began, now = time.monotonic(), run.status()
            states = Counter(job["state"] for job in rows(now))
            tell(sum(states[state] for state in ENDED), states.total(), f"{states['running']} running")
            for hold in (hold for hold in now.holds if hold not in told):
                print(hold, file=sys.stderr)
                told.append(hold)
            time.sleep(max(_EVERY_S, 10 * (time.monotonic() - began)))
    return run.status()


def lab_of(args: Namespace) -> ts.Lab:
    """Open the lab that the command's flags describe."""
    return ts.Lab(
        args.lab,
        args.devices,
        beside_others=args.beside_others,
        cluster=args.cluster,
        shared=args.shared,
        mps=lab_under_mps(args),
        max_jobs_per_device=args.max_jobs_per_device,
    )


def lab_under_mps(args: Namespace) -> bool:
    """Tell whether `--mps` is meant for the lab. With `--latency-s`, it is an option of that service."""
    return bool(args.mps) and getattr(args, "latency_s", None) is None


def run_of(lab: ts.Lab, label: str | None, name: str | None = None) -> Run:
    """Return the run of this name or number, or else the latest that has a job which `name` matches.

    Raises:
        InputError: The lab has no such run.
    """
    for run in reversed(lab.runs() if label is None else lab.runs(label)):
        if name is None or run._handle.matching(name):
            return run
    wanted = "run" + f" {label}" * (label is not None) + f" with a job named {name!r}" * (name is not None)
    raise ts.InputError(f"The lab at {lab.path} has no {wanted}.{nearby()}")


def names_in(run: Run, name: str, is_wanted: Callable[[JobRow], bool] = lambda _: True) -> list[str]:
    """Return the name of a run's job or, for a wildcard, of those it matches that are wanted."""
    return [row.name for row in run._handle.jobs(name) if name in run or is_wanted(row)]


def label_of(run: Run) -> str:
    """Return a run's name, or else its number."""
    return run.name or str(run.id)
