"""The `tensorshare` command. Except for `doctor`, it only calls the API and shows its results."""

import json
import os
import sys
import warnings
from collections.abc import Sequence

from tensorshare.cli.output import BAD_INPUT, FAILED, INTERRUPTED, OK, Answer, printable
from tensorshare.cli.parser import parser
from tensorshare.core.errors import DeviceError, InputError, TensorShareError


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command that `argv` (by default the process's arguments) names, and return its exit code."""
    args = parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: print(f"tensorshare: {message}", file=sys.stderr)
            answer: Answer | None = args.action(args)  # It is None if the command has printed as it went.
        if answer:
            print(json.dumps(answer.data, default=str) if args.json else printable(answer.text))
        sys.stdout.flush()
    except TensorShareError as error:
        print(f"tensorshare: {error}", file=sys.stderr)
        if args.json:
            print(json.dumps({"error": str(error)}))
        return BAD_INPUT if isinstance(error, InputError | DeviceError) else FAILED
    except KeyboardInterrupt:
        print(
            "\ntensorshare: interrupted. Queued jobs go on; `tensorshare cancel` ends them.", file=sys.stderr
        )
        return INTERRUPTED
    except BrokenPipeError:  # The reader of the output has gone, as happens under `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return FAILED
    return answer.code if answer else OK
