"""Python imports this as it starts. Install the hook, then run the `sitecustomize` that this one hides."""

import os
import sys
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import module_from_spec


def _run_hidden() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    # Only what comes later: an earlier one has had its turn, and may be what called us.
    folders = [os.path.abspath(entry) for entry in sys.path]
    later = [folder for folder in folders[folders.index(here) :] if folder != here]
    spec = PathFinder.find_spec("sitecustomize", later)
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = module = module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    if sys.hexversion >= 0x03070000:  # a job may also call system tools that run on something older
        import_module("_tensorshare_hook").install()
    _run_hidden()
