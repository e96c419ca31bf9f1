"""The commands that start work: `run`, `submit`, `profile` and `simulate`."""

import io
import sys
from argparse import Namespace
from typing import Any

import tensorshare as ts
from tensorshare.api.commands import OPTIONS, check_addition, with_objective
from tensorshare.api.growing import Growth, grow
from tensorshare.api.run import Run
from tensorshare.api.submitting import Submission
from tensorshare.cli import sweeping
from tensorshare.cli.output import FAILED, OK, Answer, described, progress, rows, shown
from tensorshare.cli.watching import lab_of, lab_under_mps, label_of, reported, waited


def run(args: Namespace) -> Answer:
    """Queue jobs, wait for their run to end, and report."""
    if args.estimate:
        return _estimate(args)
    queued, growth = _queue(args)
    opening = growth.notes or [f"Run {label_of(queued)}."]
    print(*opening, "Its jobs go on if this command is interrupted.", file=sys.stderr)
    return reported(queued, waited(args, queued))


def submit(args: Namespace) -> Answer:
    """Queue jobs and return at once."""
    if args.estimate:
        return _estimate(args)
    queued, (_, jobs, skipped, notes) = _queue(args)
    data = {"run": queued.id, "jobs": [job.name for job in jobs]}
    data |= {"skipped": skipped, "notes": notes} if args.to is not None else {}
    return Answer(data, "\n".join(notes) or f"Run {label_of(queued)}: {len(jobs):,} queued.")


def profile(args: Namespace) -> Answer:
    """Run each job alone for a few seconds, and keep its speed and memory."""
    options = _given(args, ["seconds", "timeout_s", "refresh", "probes"])
    jobs = _jobs(args)
    profiles = lab_of(args).profile(jobs, progress=progress(args), **options)
    complete = {row["name"] for row in rows(profiles)} >= {job.name for job in jobs if not job.objective}
    code = OK if complete and all(row["step_s"] for row in rows(profiles)) else FAILED
    return Answer(described(profiles, "profiles"), profiles, code)


def simulate(args: Namespace) -> Answer:
    """Compare policies on a simulated cluster."""
    if "," in args.speeds:
        truth = ts.read_measurements(*args.speeds.split(",", 1))
    else:
        truth = ts.datasets.bundled(llms=True) if args.speeds == "cpu" else ts.datasets.gavel(args.speeds)
    trace = (
        ts.read_trace(args.trace, **_given(args, ["format"]))
        if args.trace
        else ts.synthetic_trace(seed=args.seed)
    )
    model = ts.load_model(args.model) if args.model else None
    setting = (args.gpus, args.policy, args.max_slowdown, args.seed)
    comparison = ts.compare(
        trace, truth, model, *setting, max_jobs_per_device=args.max_jobs_per_device, progress=progress(args)
    )
    return shown(comparison, "simulations")


def _queue(args: Namespace) -> tuple[Run, Growth]:
    if sweeping.is_search(args):
        search, lab = sweeping.search(args, *_command(args)), lab_of(args)
        return lab._search(search, sweeping.trials(args), _submission(args, lab))
    jobs, lab = _jobs(args), lab_of(args)
    if args.to is not None and lab._store.runs.find(args.to):
        check_addition(jobs)
    return lab._grow(jobs, args.to, _submission(args, lab))


def _submission(args: Namespace, lab: ts.Lab) -> Submission:
    """Return the settings for a new run. `--to` may name one, but a number must be an earlier run's."""
    name = lab.runs(args.to)[0].name if args.to and args.to.isdigit() else args.to
    return lab._submission(args.policy, name, False, args.on_finish)


def _estimate(args: Namespace) -> Answer:
    """List the commands that would be queued, and say how long they would take."""
    lab, notes = lab_of(args), ["Nothing has been queued."]
    if sweeping.is_search(args):
        jobs = sweeping.search(args, *_command(args)).examples(sweeping.trials(args))
        notes.append("Each trial is taken to be like this one, and none to be pruned.")
    else:
        jobs = _jobs(args)
        if args.to is not None and lab._store.runs.find(args.to):
            _, jobs, _, said = grow(lab._store, jobs, args.to, _submission(args, lab), only_asking=True)
            notes += said
    table = lab.estimate(jobs, progress=progress(args))
    table.notes = [*table.notes, *notes]
    return shown(table, "jobs", shared_s=table.shared_s, in_turn_s=table.in_turn_s)


def _given(args: Namespace, names: Any) -> dict[str, Any]:
    """Return the values of the named flags, leaving out those that are None."""
    return {name: value for name in names if (value := getattr(args, name)) is not None}


def _command(args: Namespace) -> tuple[str | list[str], dict[str, Any]]:
    """Return the command, which is empty with `--file`, and the arguments for every job."""
    if "=" in (args.metric or "") and args.latency_s is None:
        raise ts.InputError("--metric takes a name. To give a metric's pattern, write --metrics.")
    left_out = ["mps"] * lab_under_mps(args) + ["metric"] * sweeping.is_search(args)
    options = with_objective(_given(args, [name for name in OPTIONS if name not in left_out]))
    words = args.command[args.command[:1] == ["--"] :]
    if args.metrics:
        options["metrics"] = patterns_of(args.metrics)
    if bool(words) == bool(args.file):
        raise ts.InputError("Give a command, as in `-- python train.py`, or --file, and not both.")
    if args.file and (args.grid or args.configuration or args.name or sweeping.is_search(args)):
        raise ts.InputError(
            "--grid, --configuration, --sample and --name are for one command, not for --file."
        )
    return words[0] if len(words) == 1 else words, options


def _jobs(args: Namespace) -> list[ts.Job]:
    """Build the jobs from `--file`, or from the command and any `--grid`."""
    command, options = _command(args)
    if sweeping.is_sweep(args):
        return sweeping.sweep(args, command, options)
    if not args.file:
        return [ts.Job(command, **options)]
    if not (
        jobs := ts.read_jobs(io.StringIO(sys.stdin.read()) if args.file == "-" else args.file, **options)
    ):
        raise ts.InputError(f"{args.file} has no command in it.")
    return jobs


def patterns_of(given: list[str]) -> dict[str, str]:
    """Return the regular expression of each `--metrics`, by the metric's name."""
    patterns = {name: pattern for name, _, pattern in (text.partition("=") for text in given)}
    if len(patterns) < len(given) or not all(patterns.values()):
        raise ts.InputError(
            "Give each --metrics once, with its pattern, as in --metrics 'loss=\\bloss: (\\S+)'."
        )
    return patterns
