"""The commands that look after a lab over the weeks: `history`, `clean`, `drain` and `undrain`."""

from argparse import Namespace

from tensorshare.cli.output import OK, described, emit
from tensorshare.cli.watching import lab_of


def history(args: Namespace) -> int:
    """List the runs, with their outcomes and the GPU-hours that sharing saved."""
    runs = lab_of(args).history()
    emit(args, described(runs, "runs"), runs)
    return OK


def clean(args: Namespace) -> int:
    """Say which old runs would be deleted, with their logs and output folders; or delete them."""
    cleanup = lab_of(args).clean(args.older_than_days, delete=args.delete)
    emit(args, described(cleanup, "runs", deleted=cleanup.deleted, size_mib=cleanup.size_mib), cleanup)
    return OK


def drain(args: Namespace) -> int:
    """Free a device for someone else: no job starts on it until it is undrained."""
    left = lab_of(args).drain(args.device, suspend=not args.no_suspend)
    emit(args, described(left, "jobs", device=args.device, free=left.free), left)
    return OK


def undrain(args: Namespace) -> int:
    """Let jobs start on a drained device again."""
    names = lab_of(args).undrain(args.device)
    nothing = f"{args.device} was not drained." if args.device else "No device was drained."
    emit(args, {"undrained": names}, f"Jobs may start on {', '.join(names)} again." if names else nothing)
    return OK
