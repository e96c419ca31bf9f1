"""The commands that look after a lab over the weeks: `history`, `clean`, `drain` and `undrain`."""

from argparse import Namespace

from tensorshare.cli.output import Answer, shown
from tensorshare.cli.watching import lab_of


def history(args: Namespace) -> Answer:
    """List the runs, with their outcomes and the GPU-hours that sharing saved."""
    return shown(lab_of(args).history(), "runs")


def clean(args: Namespace) -> Answer:
    """Say which old runs would be deleted, with their logs and output folders; or delete them."""
    cleanup = lab_of(args).clean(args.older_than_days, delete=args.delete)
    return shown(cleanup, "runs", deleted=cleanup.deleted, size_mib=cleanup.size_mib)


def drain(args: Namespace) -> Answer:
    """Free a device for someone else: no job starts on it until it is undrained."""
    left = lab_of(args).drain(args.device, suspend=not args.no_suspend)
    return shown(left, "jobs", device=args.device, free=left.free)


def undrain(args: Namespace) -> Answer:
    """Let jobs start on a drained device again."""
    names = lab_of(args).undrain(args.device)
    nothing = f"{args.device} was not drained." if args.device else "No device was drained."
    return Answer({"undrained": names}, f"Jobs may start on {', '.join(names)} again." if names else nothing)
