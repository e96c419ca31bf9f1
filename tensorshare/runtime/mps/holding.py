"""The supervisor's side of holding an MPS client. hook/_tensorshare_holding.py has the job's side."""

import signal
import struct
from contextlib import suppress

from tensorshare.hook._tensorshare_holding import FOLDER, HELD, SIGNAL
from tensorshare.runtime.keeper.folder import JobFolder
from tensorshare.runtime.keeper.process_tree import Process


def hold(folder: JobFolder) -> bool:
    """Ask each of a job's Python processes to obey the control file now, and tell whether all stand still."""
    asleep = []
    for path in (folder.path / FOLDER).glob("*"):
        with suppress(OSError, ValueError, struct.error):
            started, held = HELD.unpack(path.read_bytes())
            if not (process := Process(int(path.name), started)).is_alive():
                path.unlink()
                continue
            asleep.append(held)
            if not held:
                process.send_signal(signal.Signals[SIGNAL])
    return bool(asleep) and all(asleep)
