"""The errors that tensorshare raises on purpose, and its warnings."""

import sys
import warnings

from tensorshare.core.secrets import masked


def warn_caller(message: str) -> None:
    """Issue a warning that points at the user's own line, however deep in the package it arises."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("tensorshare."):
        frame, level = frame.f_back, level + 1
    warnings.warn(masked(message), stacklevel=level)


class TensorShareError(Exception):
    """The base class of every error that tensorshare raises on purpose. Secrets are masked in its message.

    Example:
        >>> try:
        ...     ts.read_trace("missing.csv")
        ... except ts.TensorShareError as error:
        ...     message = str(error)
    """

    def __init__(self, *args: object) -> None:
        super().__init__(*(masked(each) if isinstance(each, str) else each for each in args))


class InputError(TensorShareError, ValueError):
    """An argument cannot be used. Nothing was started or stored.

    Example:
        >>> try:
        ...     ts.Job("python train.py", max_slowdown=0.5)
        ... except ts.InputError as error:
        ...     message = str(error)
    """


class DeviceError(TensorShareError, ValueError):
    """A device does not exist, or has stopped answering.

    Example:
        >>> try:
        ...     lab = ts.Lab(devices=["cuda:7"])
        ... except ts.DeviceError as error:
        ...     message = str(error)
    """


class DataError(TensorShareError, OSError):
    """A public dataset cannot be fetched, or does not match its checksum.

    Example:
        >>> try:
        ...     table = ts.datasets.gavel()
        ... except ts.DataError as error:
        ...     message = str(error)
    """


class PolicyError(TensorShareError, RuntimeError):
    """A user's policy raised an error, or made a plan that cannot be carried out.

    Example:
        >>> def nowhere(view):
        ...     return {job.id: ts.Placement("no such device") for job in view.waiting}
        >>> truth = ts.datasets.gavel()
        >>> try:
        ...     ts.simulate(ts.synthetic_trace(5), truth, policy=nowhere)
        ... except ts.PolicyError as error:
        ...     message = str(error)
    """


class JobFailed(TensorShareError, RuntimeError):
    """A job failed while it was being profiled or timed. The message ends with its last output.

    Example:
        >>> try:
        ...     ts.Lab().profile(ts.Job("python train.py"))
        ... except ts.JobFailed as error:
        ...     message = str(error)
    """
