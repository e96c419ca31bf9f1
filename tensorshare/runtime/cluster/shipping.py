"""Copies a job's folder to some machines, through Ray's runtime environment.

It is a program of its own because Ray uploads a folder only for a process that is just joining.
"""

import shutil
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from tensorshare.core.errors import DeviceError, TensorShareError
from tensorshare.runtime.cluster import connection
from tensorshare.runtime.cluster.places import node_folder
from tensorshare.runtime.cluster.portable import copy_in
from tensorshare.runtime.environment import helper_environment


def ship(address: str, folder: str, snapshot: str, key: str, copy: str, machines: Iterable[str]) -> None:
    """Copy a folder, with the snapshot's code, to these machines under the name `copy`.

    Raises:
        DeviceError: The folder cannot be sent.
    """
    command = [sys.executable, "-m", __name__, address, folder, snapshot, key, copy, *machines]
    done = subprocess.run(command, env=helper_environment(), capture_output=True, text=True, check=False)
    if done.returncode:
        raise DeviceError(f"{folder} could not be sent: {done.stdout.strip() or done.stderr[-300:]}")


def _keep(key: str, machine: str, copy: str, code: dict[str, tuple[bytes, int]]) -> None:
    """Copy the uploaded folder to the lab's folder on this machine.

    Ray deletes its own copy when it likes, and with it whatever a job had written there.

    Args:
        code: By its relative path, the contents and the mode of each file as it was submitted.
    """
    target = copy_in(node_folder(key, machine), copy)
    if not target.exists():
        shutil.copytree(Path.cwd(), draft := target.with_suffix(".new"), dirs_exist_ok=True)
        for name, (contents, mode) in code.items():
            (file := draft / name).parent.mkdir(parents=True, exist_ok=True)
            file.unlink(missing_ok=True)
            file.write_bytes(contents)
            file.chmod(mode)
        draft.rename(target)


def main(address: str, folder: str, snapshot: str, key: str, copy: str, *machines: str) -> None:
    """Upload the folder, and have each machine keep a copy. On failure, print why and exit with code 1."""
    root = Path(f"{snapshot}{Path(folder).resolve()}")
    files = (path for path in root.rglob("*") if path.is_file()) if snapshot else ()
    code = {str(path.relative_to(root)): (path.read_bytes(), path.stat().st_mode) for path in files}
    try:
        connection.connect(address, runtime_env={"working_dir": folder})
        for call in [connection.call_on(machine, _keep, key, machine, copy, code) for machine in machines]:
            connection.answer(call, None)
    except (TensorShareError, connection.library().exceptions.RayError) as error:
        print(error)
        sys.exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
