"""Gives a job a copy of the hook, which stays as it is while the package is upgraded or reinstalled."""

import binascii
import os
import shlex
from pathlib import Path

from tensorshare.hook._tensorshare_files import PACKAGE_LINK
from tensorshare.runtime.keeper.folder import Launch, remove_tree

_HOOK = Path(__file__).parents[2] / "hook"


def with_copied_hook(launch: Launch, cache: Path) -> Launch:
    """Return a launch that names a copy of the hook in this folder, unless none can be made there."""
    try:
        own, copy = str(_HOOK), str(_copy_in(cache))
    except OSError:
        return launch
    paths = (copy if path == own else path for path in launch.env.get("PYTHONPATH", "").split(os.pathsep))
    named, renamed = (f"PYTHONPATH={shlex.quote(folder)}:" for folder in (own, copy))
    return launch.replace(
        argv=[word.replace(named, renamed) for word in launch.argv],
        env=launch.env | {"PYTHONPATH": os.pathsep.join(paths)},
    )


def _copy_in(cache: Path) -> Path:
    """Return the copy of this version of the hook, which is made unless an earlier job has done that."""
    sources = {path.name: path.read_bytes() for path in sorted(_HOOK.glob("*.py"))}
    version = binascii.crc32(b"".join([bytes(_HOOK), *map(str.encode, sources), *sources.values()]))
    copy = cache / f"hook-{version:08x}"
    # A program that clears old files out of caches may have taken some of them.
    if not all(os.path.lexists(copy / name) for name in (*sources, PACKAGE_LINK)):
        import py_compile
        from importlib.util import cache_from_source

        draft = cache / f"hook-draft-{os.urandom(4).hex()}"
        try:
            draft.mkdir(0o700)
            (draft / PACKAGE_LINK).symlink_to(_HOOK.parent)
            for name, source in sources.items():
                (draft / name).write_bytes(source)
                # Jobs may be told to write no bytecode, and each would then compile the hook again.
                py_compile.compile(str(draft / name), cache_from_source(str(copy / name)), quiet=2)
            copy.mkdir(0o700, exist_ok=True)
            for path in list(draft.iterdir()):
                path.replace(copy / path.name)
        finally:
            remove_tree(draft)
    return copy
