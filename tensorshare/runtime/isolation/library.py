"""Compiles the library that is preloaded into jobs, once for each machine.

It is compiled at its first use and not at installation, so that the package stays one wheel for all machines.
"""

import binascii
import functools
import os
import subprocess
import sys
from pathlib import Path

from tensorshare.core.errors import DeviceError

_FOLDER = Path(__file__).parent
_FLAGS = (
    "-shared",
    "-fPIC",
    "-O1",
    "-std=gnu11",
    "-fvisibility=hidden",
    "-U_FORTIFY_SOURCE",
    "-Wl,-Bsymbolic",
)
_COMPILERS = (("cc",), ("gcc",), ("clang",), (sys.executable, "-m", "ziglang", "cc"))
_REMEDY = "Install gcc, or run `pip install ziglang`, which needs no root."


def built() -> Path:
    """Return the path of the library, which is compiled unless an earlier call has done that.

    Raises:
        DeviceError: No C compiler works here.
    """
    library = _cache() / f"isolation-{_version()}.so"
    if library.exists():
        return library
    draft, failure = library.with_suffix(f".{os.urandom(4).hex()}"), ""
    env = {**os.environ, "PATH": os.pathsep.join([os.environ.get("PATH", ""), os.defpath])}
    for compiler in _COMPILERS:
        command = [*compiler, *_FLAGS, "-o", str(draft), *map(str, sorted(_FOLDER.glob("*.c"))), "-ldl"]
        try:
            subprocess.run(command, cwd="/", env=env, capture_output=True, text=True, check=True)
        except subprocess.CalledProcessError as error:
            failure = failure or f" {compiler[0]} said: {error.stderr.strip()[:300]}"
        except OSError:  # This compiler is not installed.
            continue
        else:
            return draft.replace(library)
    raise DeviceError(
        f"Keeping jobs' files apart needs a C compiler once, and none works here. {_REMEDY}" + failure
    )


def _cache() -> Path:
    """Return a private folder from which a library can be preloaded."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    for folder in (Path(home, "tensorshare"), Path(f"/tmp/tensorshare-cache-{os.getuid()}")):
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
        except OSError:  # A container's user may have no home.
            continue
        is_own = folder.lstat().st_uid == os.getuid() and os.access(folder, os.W_OK)
        # LD_PRELOAD has no way to quote a space or a colon.
        if is_own and not {" ", ":"} & set(str(folder)) and not os.statvfs(folder).f_flag & os.ST_NOEXEC:
            return folder
    raise DeviceError(f"No library can be loaded from {home}. Set XDG_CACHE_HOME to another folder of yours.")


@functools.cache
def _version() -> str:
    """Name the sources and the kind of machine, since a home folder may be shared between machines."""
    sources = b"".join(path.read_bytes() for path in sorted(_FOLDER.glob("*.[ch]")))
    libc = os.confstr("CS_GNU_LIBC_VERSION") or ""
    return f"{binascii.crc32(sources):08x}-{os.uname().machine}-{libc.replace(' ', '-')}"
