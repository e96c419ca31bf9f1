"""The commands that start work: `run`, `submit`, `profile` and `simulate`."""

import io
import sys
from argparse import Namespace
from typing import Any

import tensorshare as ts
from tensorshare.api.commands import OPTIONS, check_addition, with_objective
from tensorshare.api.run import Run
from tensorshare.cli import sweeping
from tensorshare.cli.output import FAILED, OK, Answer, described, progress, rows, shown
from tensorshare.cli.watching import lab_of, lab_under_mps, reported, run_of, waited


def run(args: Namespace) -> Answer:
    """Queue jobs, wait for their run to end, and report."""
    queued, _ = _queue(args)
    print(f"Run {queued.id}. Its jobs go on if this command is interrupted.", file=sys.stderr)
    return reported(queued, waited(args, queued))


def submit(args: Namespace) -> Answer:
    """Queue jobs and return at once."""
    queued, jobs = _queue(args)
    return Answer(
        {"run": queued.id, "jobs": [job.name for job in jobs]}, f"Run {queued.id}: {len(jobs):,} queued."
    )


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


def _queue(args: Namespace) -> tuple[Run, list[ts.Job]]:
    jobs, lab = _jobs(args), lab_of(args)
    if args.to is None:
        return lab.run(jobs, args.policy, on_finish=args.on_finish), jobs
    if args.on_finish is not None:
        raise ts.InputError("--on-finish is for a new run, so it does not go with --to.")
    earlier = run_of(lab, args.to)
    if lab_under_mps(args) and not earlier.mps:
        raise ts.InputError(f"Run {earlier.id} is not under MPS. Leave out --mps or --to.")
    check_addition(jobs)
    earlier.add(jobs)
    return earlier, jobs


def _given(args: Namespace, names: Any) -> dict[str, Any]:
    """Return the values of the named flags, leaving out those that are None."""
    return {name: value for name in names if (value := getattr(args, name)) is not None}


def _jobs(args: Namespace) -> list[ts.Job]:
    """Build the jobs from `--file`, or from the command and any `--grid`."""
    if "=" in (args.metric or "") and args.latency_s is None:
        raise ts.InputError("--metric is for a service. To read a metric from the log, write --metrics.")
    names = [name for name in OPTIONS if name != "mps" or not lab_under_mps(args)]
    options, words = with_objective(_given(args, names)), args.command[args.command[:1] == ["--"] :]
    if args.metrics:
        options["metrics"] = _patterns(args.metrics)
    if bool(words) == bool(args.file):
        raise ts.InputError("Give a command, as in `-- python train.py`, or --file, and not both.")
    if args.file:
        if sweeping.is_sweep(args) or args.name:
            raise ts.InputError("--grid, --configuration and --name are for one command, not for --file.")
        jobs = ts.read_jobs(io.StringIO(sys.stdin.read()) if args.file == "-" else args.file, **options)
        if not jobs:
            raise ts.InputError(f"{args.file} has no command in it.")
        return jobs
    command = words[0] if len(words) == 1 else words
    return sweeping.sweep(args, command, options) if sweeping.is_sweep(args) else [ts.Job(command, **options)]


def _patterns(given: list[str]) -> dict[str, str]:
    """Return the regular expression of each `--metrics`, by the metric's name."""
    patterns = {name: pattern for name, _, pattern in (text.partition("=") for text in given)}
    if len(patterns) < len(given) or not all(patterns.values()):
        raise ts.InputError(
            "Give each --metrics once, with its pattern, as in --metrics 'loss=\\bloss: (\\S+)'."
        )
    return patterns
