"""Records the numbers that a script gives to TensorBoard, Lightning, the Trainer, Keras or wandb.

Each `of_` function takes the arguments of one library's call, and returns its step and its values.
"""

from __future__ import annotations

from _thread import get_ident

from . import _tensorshare_metrics as metrics
from . import _tensorshare_remarks as remarks
from ._tensorshare_files import this_job

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from ._tensorshare_patching import Wrap

_logging: set[int] = set()  # These threads are inside one of the calls.


def recording(read: Callable[..., tuple[Any, Any]]) -> Wrap:
    """Record what each call logs. What a library passes on to another is recorded only the first time."""

    @remarks.harmless
    def record(args: Any, kwargs: Any) -> None:
        with remarks.ignoring(TypeError, AttributeError):  # The library has its own words for a wrong call.
            if not metrics.rank():
                step, values = read(*args, **kwargs)
                plain = ((name, _number(value)) for name, value in metrics.flattened(values or {}))
                numbers = {name: value for name, value in plain if value is not None}
                metrics.append(_number(step), numbers, this_job().library_metrics)

    def wrap(function: Any) -> Any:
        def record_and_call(*args: Any, **kwargs: Any) -> Any:
            if get_ident() in _logging:
                return function(*args, **kwargs)
            record(args, kwargs)
            _logging.add(get_ident())
            try:
                return function(*args, **kwargs)
            finally:
                _logging.discard(get_ident())

        return record_and_call

    return wrap


def _number(value: Any) -> float | None:
    plain = metrics.scalar(value)
    return None if isinstance(plain, str) else plain


def of_scalar(_: Any, tag: str, scalar_value: Any, global_step: Any = None, *__: Any, **___: Any) -> Any:
    """Read `SummaryWriter.add_scalar`."""
    return global_step, {tag: scalar_value}


def of_scalars(
    _: Any, main_tag: str, tag_scalar_dict: Any, global_step: Any = None, *__: Any, **___: Any
) -> Any:
    """Read `SummaryWriter.add_scalars`."""
    return global_step, {f"{main_tag}/{tag}": value for tag, value in tag_scalar_dict.items()}


def of_hparams(_: Any, hparam_dict: Any, metric_dict: Any, *__: Any, **___: Any) -> Any:
    """Read `SummaryWriter.add_hparams`."""
    return None, metric_dict


def of_wandb(_: Any, data: Any, step: Any = None, *__: Any, **___: Any) -> Any:
    """Read `wandb.log`, which is a method of the present run."""
    return step, data


def of_keras(_: Any, epoch: int, logs: Any = None) -> Any:
    """Read the end of an epoch of `fit`."""
    return epoch, logs


def of_trainer(_: Any, args: Any, state: Any, control: Any, logs: Any, **__: Any) -> Any:
    """Read `CallbackHandler.on_log` of the Hugging Face Trainer."""
    return state.global_step, logs


def of_lightning(connector: Any, metrics: Any, step: Any = None) -> Any:
    """Read what Lightning gives its loggers, which it does even if it has none."""
    return connector.trainer.global_step if step is None else step, metrics
