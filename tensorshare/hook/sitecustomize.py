"""Installs the hook as Python starts, and then runs any `sitecustomize` that this one hides."""

import os
import sys
from importlib import import_module
from importlib.machinery import PathFinder


def _run_hidden() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    # Search only later folders. An earlier `sitecustomize` has had its turn, and may be what called this one.
    folders = [os.path.abspath(entry) for entry in sys.path]
    later = [folder for folder in folders[folders.index(here) :] if folder != here]
    spec = PathFinder.find_spec("sitecustomize", later)
    if spec is not None and spec.loader is not None:
        from importlib.util import module_from_spec

        sys.modules["sitecustomize"] = module = module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    # A job may call system tools that run on an older Python, and its path may have a second hook.
    if sys.hexversion >= 0x03070000 and "_tensorshare" not in sys.modules:
        import_module("_tensorshare._tensorshare_patches").install()
    _run_hidden()
