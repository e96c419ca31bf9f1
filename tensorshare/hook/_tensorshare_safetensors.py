"""Lets the library that keeps jobs' files apart see what safetensors saves.

From version 0.8, safetensors renames a draft into place through the kernel itself, and not the C library.
"""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def renaming_in_python(serialize_file: Any) -> Any:
    """Have safetensors write under a name of its own, which Python then renames."""

    def serialize(tensor_dict: Any, filename: Any, *args: Any, **kwargs: Any) -> Any:
        folder = os.path.dirname(os.fspath(filename)) or "."
        if not os.path.isdir(folder):  # The script is to get the error that safetensors gives.
            return serialize_file(tensor_dict, filename, *args, **kwargs)
        descriptor = os.open(folder, os.O_PATH)
        # Through its descriptor, the kernel finds the same folder as the job does.
        draft = f"/proc/self/fd/{descriptor}/.{os.urandom(6).hex()}.safetensors"
        try:
            result = serialize_file(tensor_dict, draft, *args, **kwargs)
            os.replace(os.path.join(folder, os.path.basename(draft)), filename)
        finally:
            if os.path.lexists(draft):
                os.unlink(draft)
            os.close(descriptor)
        return result

    return serialize
