"""Tells the supervisor what the hook has noticed, and keeps the hook's errors away from the script.

A remark is a line in the job's `remarks` file: a kind, a space, and some text.
"""

from __future__ import annotations

from ._tensorshare_files import this_job

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

CARD = "card"  # The text is the UUID of a card on which torch holds memory.
VISIBLE = "visible"  # The text is CUDA_VISIBLE_DEVICES, in a process whose cards torch cannot name.
NCCL = "nccl"  # The job's ranks wait for each other in spinning kernels.
DDP = "ddp"  # A dry run has wrapped a model in DistributedDataParallel.
UNCOUNTABLE = "uncountable"  # The text says why the script's steps cannot be counted.
FAULT = "fault"  # The text is an error in the hook.
NOTE = "note"  # The text is for the report, in which it follows the job's name.
_MOST_REMARKS = 64  # One process makes no more remarks than this.

_job = this_job()
_made: set[str] = set()


def line_of(kind: str, text: str, longest: int = 300) -> str:
    """Return a remark as a line of the file."""
    return kind + " " + " ".join(text.split())[:longest] + "\n"


def remark(kind: str, text: str = "") -> None:
    """Add a line to the job's remarks, unless this process has added it before."""
    line = line_of(kind, text)
    if not _job.path or line in _made or len(_made) >= _MOST_REMARKS:
        return
    _made.add(line)
    with ignoring(OSError), open(_job.remarks, "a", encoding="utf-8", errors="replace") as file:
        file.write(line)


def _remark_on_fault(error: Exception) -> None:
    remark(FAULT, type(error).__name__ + ": " + str(error).partition("\n")[0])


def harmless(
    function: Callable[..., Any], on_error: Callable[[Exception], None] = _remark_on_fault
) -> Callable[..., Any]:
    """Wrap a part of the hook, so that an error in it becomes a remark and the call returns None."""

    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            if from_signal_handler(error):
                raise
            on_error(error)
            return None

    return call


class ignoring:
    """Like `contextlib.suppress`, but an error from the script's own signal handler gets through.

    The hook ignores OSError wherever it writes, since a full disk or a deleted lab must not end the training.
    """

    def __init__(self, *kinds: type[Exception]) -> None:
        self._kinds = kinds

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> bool:
        return isinstance(error, self._kinds) and not from_signal_handler(error)


def from_signal_handler(error: BaseException) -> bool:
    """Tell whether the script's own signal handler raised the error, while the hook happened to be running.

    Such an error is the script's, and must reach it. A handler is known by its argument: the frame that
    it interrupted.
    """
    caller = error.__traceback__
    while caller is not None and caller.tb_next is not None:
        for value in list(caller.tb_next.tb_frame.f_locals.values()):
            if any(item is caller.tb_frame for item in (value if type(value) is tuple else (value,))):
                return True
        caller = caller.tb_next
    return False
