"""Wraps NVML, so that every call to it tells a refusal from a fault in the same way."""

import functools
import time
from typing import Any

from tensorshare.core.errors import DeviceError

# A driver or a card answers with one of these when it will not give a figure. Some answer INVALID_ARGUMENT
# for a MIG slice. Any other error is a fault.
_REFUSALS = (
    "NOT_SUPPORTED",
    "NOT_FOUND",
    "NO_PERMISSION",
    "FUNCTION_NOT_FOUND",
    "NO_DATA",
    "INVALID_ARGUMENT",
)
_RETRY_AFTER_S = (0.0, 0.02)  # These are short because the guard waits meanwhile.


@functools.cache
def _library() -> Any:
    try:
        import pynvml
    except ImportError as error:
        raise DeviceError("the package nvidia-ml-py is not installed") from error
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        raise DeviceError(f"the NVIDIA driver is not available ({error})") from error
    return pynvml


def named(name: str) -> Any:
    """Return one of NVML's constants or structures."""
    return getattr(_library(), name)


def query(function: str, *arguments: object) -> Any:
    """Return the answer of `nvml<function>`, or None where NVML refuses to give one."""
    return ask(function, *arguments)[0]


def ask(function: str, *arguments: object) -> tuple[Any, str]:
    """Return the answer of `nvml<function>`, or None and the name of the refusal, such as "NO_PERMISSION".

    Raises:
        DeviceError: If the call has failed three times, as it does for a GPU that is lost.
    """
    library = _library()
    call = getattr(library, f"nvml{function}", None)
    if call is None:  # The bindings are older than the function.
        return None, "FUNCTION_NOT_FOUND"
    pauses_s = list(_RETRY_AFTER_S)
    while True:
        try:
            answer = call(*arguments)
        except library.NVMLError as error:
            for name in _REFUSALS:
                if error.value == getattr(library, f"NVML_ERROR_{name}", object()):
                    return None, name
            if not pauses_s:
                raise DeviceError(f"NVML's {function} failed: {error}") from error
            time.sleep(pauses_s.pop(0))
        else:
            return answer.decode() if isinstance(answer, bytes) else answer, ""
