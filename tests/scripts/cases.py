"""Runs each of some scripts in a forked process, so that slow libraries are imported only once.

The arguments are the modules to import, and then the scripts. Each one leaves its job folder beside it, with
a file `output` that ends with its exit code.
"""

import gc
import importlib
import os
import runpy
import sys
from pathlib import Path

FOLDER = Path(os.environ["TENSORSHARE_JOB_DIR"])

for module in sys.argv[1].split():
    importlib.import_module(module)
gc.freeze()  # Each child would otherwise spend most of its time on collecting the modules as it exits.
scripts = sys.argv[2:]
while scripts:  # A `for` statement here would be around every bar.
    script = scripts.pop(0)
    with (FOLDER / "output").open("a") as output:
        print(script, file=output, flush=True)
        if not os.fork():
            os.dup2(output.fileno(), 1), os.dup2(output.fileno(), 2)
            runpy.run_path(script, run_name="__main__")
            break
        print("exit code", os.waitstatus_to_exitcode(os.wait()[1]), file=output)
    own = FOLDER.rename(Path(script).with_suffix(""))
    (FOLDER / "steps").mkdir(parents=True)
    (FOLDER / "control").write_bytes((own / "control").read_bytes())
