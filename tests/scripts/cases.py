"""Runs each of some scripts in a forked process, so that slow libraries are imported only once.

The arguments are the modules to import, and then the scripts. Each one leaves its job folder beside it.
"""

import gc
import importlib
import os
import runpy
import sys
from pathlib import Path

FOLDER = Path(os.environ["TENSORSHARE_JOB_DIR"])


def run(script, *later):
    if not os.fork():
        runpy.run_path(script, run_name="__main__")
        return
    assert os.wait()[1] == 0, script
    own = FOLDER.rename(Path(script).with_suffix(""))
    (FOLDER / "steps").mkdir(parents=True)
    (FOLDER / "control").write_bytes((own / "control").read_bytes())
    if later:
        run(*later)  # A `for` statement here would be around every bar.


for module in sys.argv[1].split():
    importlib.import_module(module)
gc.freeze()  # Each child would otherwise spend most of its time on collecting the modules as it exits.
run(*sys.argv[2:])
