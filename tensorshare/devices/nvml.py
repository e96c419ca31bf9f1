"""Every call to NVML passes through here."""

import functools
from typing import Any

from tensorshare.core.errors import DeviceError

# What a driver or a card says of a counter that it does not have. Anything else is a fault.
_MISSING = ("NOT_SUPPORTED", "NOT_FOUND", "NO_PERMISSION", "FUNCTION_NOT_FOUND", "NO_DATA")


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


def query(function: str, *arguments: object) -> Any:
    """The answer of `nvml<function>`, or None where there is no such figure. A lost GPU raises."""
    library = _library()
    call = getattr(library, f"nvml{function}", None)
    if call is None:  # older bindings
        return None
    try:
        answer = call(*arguments)
    except library.NVMLError as error:
        if any(error.value == getattr(library, f"NVML_ERROR_{name}", object()) for name in _MISSING):
            return None
        raise DeviceError(f"NVML's {function} failed: {error}") from error
    return answer.decode() if isinstance(answer, bytes) else answer
