"""The hook changes only what its list of patches says, and each stand-in passes for the original."""

import json
import re
import subprocess
import sys

from helpers import TESTS
from hooked import LIBRARIES, job_folder, start

SCRIPT = [sys.executable, TESTS / "scripts/patched.py"]
OF_THE_HOOK = re.compile(r"\b_tensorshare")  # An editable install has a finder of a similar name.
STANDARD = ["queue", "subprocess", "threading", "multiprocessing.queues", "datetime", "shutil", "ctypes"]
OTHERS = [
    *("lightning", "transformers.trainer_callback", "torch.distributed.launcher.api", "tqdm.auto"),
    *("keras", "jax", "sklearn.base", "safetensors"),
]


def hooked(tmp_path, modules, **options):
    folder = job_folder(tmp_path)
    output, _ = start([*SCRIPT, *modules], folder, stdout=subprocess.PIPE, **options).communicate()
    found = json.loads(output)
    assert (found["unlike"], found["supports_fd"]) == ([], True)
    return found


def test_the_standard_library_differs_from_that_of_a_plain_python_only_as_listed(tmp_path):
    plain, found = json.loads(subprocess.check_output([*SCRIPT, *STANDARD])), hooked(tmp_path, STANDARD)
    changed = [path for path, origin in plain["origins"].items() if found["origins"].get(path) != origin]
    assert sorted(changed) == found["listed"]
    assert "queue.time" in changed


def test_no_library_holds_any_code_of_the_hook_but_the_patches_that_are_listed(tmp_path):
    """A rank in a dry run has every patch."""
    env = {"TENSORSHARE_STARTED_AS": "rank"}
    found = hooked(tmp_path, STANDARD + OTHERS, paths=[LIBRARIES], env=env, dry_run=True)
    changed = [path for path, origin in found["origins"].items() if OF_THE_HOOK.search(origin)]
    for_old_releases = [path for path in found["listed"] if ".FitLoop." in path]
    assert sorted(changed + for_old_releases) == found["listed"]
