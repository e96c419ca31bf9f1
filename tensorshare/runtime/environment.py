"""The environment in which tensorshare starts its own background programs."""

import os
import sys
from pathlib import Path

from tensorshare.hook._tensorshare_files import CLAIMS_VARIABLE


def helper_environment() -> dict[str, str]:
    """Return an environment in which `python -m` imports what this process does, from any folder."""
    here = Path.cwd()
    # The working folder is the user's: a `random.py` there must not stand in for the library's.
    paths = [str(here / entry) for entry in sys.path if here / entry != here]
    paths.append(str(Path(__file__).parents[2]))
    env = {name: value for name, value in os.environ.items() if name != CLAIMS_VARIABLE}  # A job may submit.
    return env | {"PYTHONPATH": os.pathsep.join(dict.fromkeys(paths))}
