"""The commands and their flags."""

import argparse
from collections.abc import Callable

import tensorshare
from tensorshare.api.commands import OPTIONS
from tensorshare.cli import course, doctor, queueing, results, status, sweeping, upkeep, watching

_EXITS = """exit codes: 0 all is well; 1 a job did not finish, or another failure; 2 bad input;
3 all jobs are done, but one ended over its limit; 4 the run has not ended; 130 interrupted"""
_FAIL_FAST = "cancel the rest of the run once one of these jobs has failed"
_SAMPLE = "'loguniform(a,b)', 'uniform(a,b)', 'int(a,b)' or choices such as a,b,c"
_NAME = "a job's, in which * and ? are wildcards"
_MPS = "run jobs under NVIDIA's MPS; with --latency-s, only that service and its trainers"


def parser() -> argparse.ArgumentParser:
    """Build the argument parser. Each command takes its name and its help text from its action."""
    top = argparse.ArgumentParser(
        "tensorshare", description=tensorshare.__doc__, epilog=_EXITS, allow_abbrev=False
    )
    top.add_argument("--version", action="version", version=tensorshare.__version__)
    commands = top.add_subparsers(required=True, metavar="COMMAND")

    def command(action: Callable[[argparse.Namespace], object]) -> argparse.ArgumentParser:
        about = action.__doc__
        sub = commands.add_parser(action.__name__, help=about, description=about, allow_abbrev=False)
        sub.set_defaults(action=action)
        sub.add_argument("--json", action="store_true", help="print one JSON value")
        if action is course.lessons:
            return sub
        if action is not queueing.simulate:
            sub.add_argument("--lab", metavar="FOLDER", help="default: this machine's, or this Slurm job's")
            sub.add_argument("--devices", type=_commas, help="such as cuda:0,cuda:1")
            sub.add_argument("--beside-others", action="store_true", help="use GPUs that other people are on")
            sub.add_argument("--cluster", metavar="ADDRESS", help="of a Ray cluster, in place of --devices")
            sub.add_argument("--shared", metavar="FOLDER", help="that all of its machines have")
            sub.add_argument("--mps", action="store_true", default=None, help=_MPS)
        sub.add_argument("--max-jobs-per-device", type=int, metavar="N", help="default: as the limits allow")
        return sub

    for action in (queueing.run, queueing.submit):
        sub = _with_jobs(command(action))
        sub.add_argument("--policy", default="tensorshare", help="tensorshare, dedicated, blind, ...")
        sub.add_argument(
            "--to", metavar="RUN", help="make the run of this name, or add to it what is not done"
        )
        sub.add_argument("--estimate", action="store_true", help="only list the commands, and time them")
        search = sub.add_argument_group("a search, which also takes --metric NAME")
        search.add_argument("--sample", action="append", metavar="NAME=...", help=_SAMPLE)
        search.add_argument("--trials", type=int, metavar="N", help="default: 30")
        search.add_argument("--prune", action="store_true", default=None, help="end poor trials early")
        search.add_argument("--seed", type=int, help="the sampler's")
        _with_goal(search)
        sub.add_argument("--on-finish", metavar="LINE", help="for the shell, once, when the run has ended")
    sub = _with_jobs(command(queueing.profile))
    sub.add_argument("--seconds", type=float, help="how long to measure each job")
    sub.add_argument("--timeout-s", type=float, help="how long to wait for a step")
    sub.add_argument("--refresh", action="store_true", help="measure again")
    sub.add_argument("--probes", action="store_true", help="also time each job beside three probes")

    sub = _with_run(command(status.status), "every run that has not ended, else the latest")
    sub.add_argument("--watch", action="store_true", help="redraw until the runs have ended")
    sub = _with_run(command(watching.logs))
    sub.add_argument("name", help=_NAME)
    sub.add_argument("-n", "--lines", type=int, help="only the last so many")
    sub.add_argument("-f", "--follow", action="store_true", help="go on until the job ends")
    sub = _with_run(command(watching.cancel))
    sub.add_argument("names", nargs="*", metavar="NAME", help=_NAME)
    sub.add_argument("--all", action="store_true", help="every job of the run, or with no --run of the lab")
    sub = _with_run(command(watching.retry))
    sub.add_argument("names", nargs="*", metavar="NAME", help="default: every job of the run that failed")
    sub = _with_run(command(watching.update))
    sub.add_argument("names", nargs="*", metavar="NAME", help=_NAME)
    sub.add_argument("--all", action="store_true", help="every job of the run that has not ended")
    sub.add_argument("--max-slowdown", type=float)
    sub.add_argument("--priority", type=int)
    for steer in (watching.suspend, watching.resume, watching.migrate):
        sub = _with_run(command(steer))
        sub.add_argument("name", help=_NAME)
        if steer is watching.migrate:
            sub.add_argument("device", help="one of the run's, such as cuda:1")
    sub = _with_run(command(watching.report), "the latest")
    sub.add_argument("--wait", action="store_true", help="until the run has ended")
    sub.add_argument("--csv", metavar="FILE")
    sub.add_argument("--html", metavar="FILE")
    sub = command(results.results)
    sub.add_argument("--run", action="append", help="a name or a number, or several; default: the latest")
    sub.add_argument("--wait", action="store_true", help="until the run has ended")
    which = sub.add_mutually_exclusive_group()
    which.add_argument("--best", nargs="?", const="", metavar="METRIC", help="only the best by this metric")
    which.add_argument(
        "--ranking", nargs="?", const="", metavar="METRIC", help="all, in order of this metric"
    )
    sub.add_argument("--over", action="append", metavar="NAME", help="average over this, such as seed")
    _with_goal(sub)
    _with_patterns(sub)
    sub.add_argument("--csv", metavar="FILE", help="export the table")
    sub.add_argument("--curves", metavar="FILE", help="export every value of every metric, as CSV")
    _with_run(command(results.show)).add_argument("name", help=_NAME)
    sub = _with_run(command(results.rerun))
    sub.add_argument("name", help=_NAME)
    sub.add_argument("--no-wait", action="store_true", help="return once the job is queued")

    command(upkeep.history)
    sub = command(upkeep.clean)
    sub.add_argument("--older-than-days", type=float, default=30, metavar="DAYS", help="default: 30")
    sub.add_argument("--delete", action="store_true", help="go ahead; this cannot be undone")
    sub = command(upkeep.drain)
    sub.add_argument("device", help="such as cuda:1")
    sub.add_argument("--no-suspend", action="store_true", help="let all running jobs end there")
    command(upkeep.undrain).add_argument("device", nargs="?", help="default: all")

    sub = command(queueing.simulate)
    sub.add_argument("trace", nargs="?", help="a CSV file; default: a synthetic trace")
    sub.add_argument("--format", help="of the trace: gavel, itp or sacct")
    sub.add_argument("--speeds", default="cpu", help="cpu (bundled), v100, p100, k80, or SOLO.csv,PAIRS.csv")
    sub.add_argument("--model", metavar="FILE", help="a saved model; default: nothing is known at the start")
    sub.add_argument("--gpus", type=int, nargs="+", default=[4])
    sub.add_argument("--policy", nargs="+", default=["dedicated", "blind", "tensorshare"])
    sub.add_argument("--max-slowdown", type=float, nargs="+", default=[1.3])
    sub.add_argument("--seed", type=int, default=0)
    command(course.lessons).add_argument("folder", nargs="?", default="tensorshare-lessons")
    sub = command(doctor.doctor)
    sub.add_argument("--full", action="store_true", help="also run real jobs, for up to 3 minutes")
    sub.add_argument(
        "--report", metavar="FILE", help="a new file for the report of --full; default: one here"
    )
    return top


def _commas(text: str) -> list[str]:
    return text.split(",")


def _with_run(
    sub: argparse.ArgumentParser, default: str = "the latest that has such a job"
) -> argparse.ArgumentParser:
    sub.add_argument("--run", help=f"a name or a number; default: {default}")
    return sub


def _with_goal(sub: argparse._ActionsContainer) -> None:
    sub.add_argument("--mode", choices=("max", "min"), help="needed unless the metric can mean only one")
    sub.add_argument("--at", choices=("last", "best"), help="which of a job's values counts; default: last")


def _with_patterns(sub: argparse.ArgumentParser) -> None:
    about = r"for an unusual format, as in 'loss=\bloss -> (\S+)'"
    sub.add_argument("--metrics", action="append", metavar="NAME=REGEX", help=about)


def _with_jobs(sub: argparse.ArgumentParser) -> argparse.ArgumentParser:
    sub.add_argument("command", nargs=argparse.REMAINDER, help="its words; or one quoted line, for the shell")
    sub.add_argument("--file", help="of commands, one on each line; - for standard input")
    _with_patterns(sub)
    sweep = sub.add_argument_group("a sweep")
    sweep.add_argument(
        "--grid", action="append", metavar="NAME=A,B", help="a job for each combination; 0..2 is 0,1,2"
    )
    sweep.add_argument("--configuration", action="append", metavar="'A=1 B=2'", help="a job for each")
    sweep.add_argument("--style", choices=sweeping.STYLES, help="--name value, --name=value or name=value")
    sweep.add_argument("--flags", action="append", metavar="NAME", help="passed as a bare --NAME if true")
    sweep.add_argument("--lists", action="append", metavar="NAME", help="[8,8] is passed as --NAME 8 8")
    sweep.add_argument("--profile-by", action="append", metavar="NAME", help="each value gets a profile")
    options = sub.add_argument_group("as in ts.Job and, for a service, ts.Objective")
    for name, kind in OPTIONS.items():
        flag, about = f"--{name.replace('_', '-')}", _FAIL_FAST if name == "fail_fast" else None
        if kind is not bool:
            options.add_argument(flag, type=kind, action="append" if name == "after" else "store")
        elif name != "mps":  # The lab's own flag serves for this.
            options.add_argument(flag, action="store_true", default=None, help=about)
    return sub
