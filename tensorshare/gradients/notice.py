"""Tells the user, once, what makes each step wait for its gradients after all."""

import sys
import traceback
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

from tensorshare.hook._tensorshare_remarks import NOTE, remark

_OURS, _TORCH = str(Path(__file__).parent), str(Path(torch.__file__).parent) + "/"


class Notice:
    """Speaks when two steps in a row have waited. One that waits for a checkpoint or a log is no news."""

    def __init__(self) -> None:
        self._said = dist.get_rank() != 0
        self._in_this_step = self._in_step_before = False

    def say(self, cause: str) -> None:
        """Print the cause, and add it to the job's report. Later calls do nothing."""
        if not self._said:
            self._said = True
            text = f"{cause}, so each step waits for its gradients, as under DistributedDataParallel"
            print(f"tensorshare: {text}.", file=sys.stderr)
            remark(NOTE, f"gains little from schedule_gradients: {text}")

    def waited(self, cause: Callable[[], str]) -> None:
        """Take note that this step has waited."""
        self._in_this_step = True
        if self._in_step_before and not self._said:
            self.say(cause())

    def next_step(self) -> None:
        """Begin another step."""
        self._in_step_before, self._in_this_step = self._in_this_step, False


def caller() -> str:
    """Name the line of the script that is running, and the function of torch that it has called, if any."""
    called = "The code"
    for frame, line in traceback.walk_stack(sys._getframe()):
        code = frame.f_code
        if code.co_filename.startswith(_TORCH):
            if not code.co_name.startswith("_") and "<" not in code.co_qualname:
                called = code.co_qualname
        elif not code.co_filename.startswith(_OURS):
            return f"{called} at line {line} of {Path(code.co_filename).name}"
    return called
