"""Decides which functions stay in the lab once their jobs are done, so that those can be run again.

A function is pickled with all that it refers to. It stays only if that is small, and shows no secret.
"""

import binascii
import re
from collections.abc import Sequence

from tensorshare.core.secrets import is_secret, masked
from tensorshare.hook._tensorshare_files import ARGUMENTS, FUNCTION_PREFIX, KEPT
from tensorshare.runtime.keeper.folder import Launch
from tensorshare.runtime.keeper.secrets import secrets_in

MOST_FUNCTION_MIB, MOST_ARGUMENTS_MIB = 16, 1  # A sweep's jobs share one copy of their function.
_TEXT = re.compile(rb"\x8c.([\n -~]{1,255})\x94", re.DOTALL)  # This is how a pickle holds a short text.


def mark_kept(launches: Sequence[Launch]) -> None:
    """Add the mark `KEPT` to the files of each launch whose function may stay."""
    harmless: dict[str, bool] = {}
    for launch in (launch for launch in launches if len(launch.files) == 2):  # A third file has secrets.
        name = next(name for name in launch.files if name.startswith(FUNCTION_PREFIX))
        if name not in harmless:
            harmless[name] = _is_harmless(launch.files[name], MOST_FUNCTION_MIB, secrets_in(launch.env))
        if harmless[name] and _is_harmless(launch.files[ARGUMENTS], MOST_ARGUMENTS_MIB, ()):
            launch.files[KEPT] = ""


def _is_harmless(encoded: str, most_mib: int, secrets: Sequence[bytes]) -> bool:
    if len(encoded) > (most_mib << 20) * 4 / 3:
        return False
    data = binascii.a2b_base64(encoded)
    texts = [text.decode().replace(" = ", "=") for text in _TEXT.findall(data)]
    # In a pickled dict, such as that of a function's variables, each value follows its name.
    is_named = any(map(is_secret, texts, texts[1:]))
    return not (is_named or any(masked(text) != text for text in texts) or any(s in data for s in secrets))
