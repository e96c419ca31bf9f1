"""What a lab's clients must know that the store cannot tell them, since it is out of date.

The store is out of date while a new supervisor finds out what has become of the jobs, and while its disk is
full or a client is stopped in the middle of a write. Only the holder of the lab's lock writes this file. Its
room is set aside beforehand.
"""

import json
import os
import time
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

FILE = "supervisor.news"
_ROOM = 2**16
_HEAD = 2**10  # This is enough for any news without statuses.


class News(NamedTuple):
    """The latest news. With these defaults, the store is up to date.

    Attributes:
        starting_at: When a supervisor was started that has yet to catch up, on the monotonic clock.
        has_crashed: True if the last supervisor could not start, or ended by an error of its own.
        trouble: Why the store is out of date, as a clause.
        statuses: By a job's id as text, the state and the stored form of a status that is not stored yet.
        is_passing: True if the trouble is only a client's long write, of which users need not hear.
    """

    starting_at: float | None = None
    has_crashed: bool = False
    trouble: str = ""
    statuses: Mapping[str, tuple[str, str]] = {}
    is_passing: bool = False


CRASHED = News(
    has_crashed=True, trouble="its supervisor has crashed or cannot start, as supervisor.log shows"
)


def post(lab: Path, news: News) -> None:
    """Replace the news. On a full disk, statuses that do not fit are left out."""
    with suppress(OSError), os.fdopen(os.open(lab / FILE, os.O_WRONLY | os.O_CREAT, 0o600), "wb", 0) as file:
        if (size := os.fstat(file.fileno()).st_size) < _ROOM:
            with suppress(OSError):  # A file of zeros might take up no space.
                os.pwrite(file.fileno(), os.urandom(_ROOM - size), size)
        for each in (news, news._replace(statuses={})):
            data = zlib.compress(json.dumps(each).encode())
            with suppress(OSError):
                if os.pwrite(file.fileno(), data, 0) == len(data):
                    return


def read(lab: Path) -> News:
    """Return the news. A read that has overlapped a write fails its checksum, and is tried again."""
    for _ in range(3):
        try:
            with (lab / FILE).open("rb", 0) as file:
                text = (stream := zlib.decompressobj()).decompress(file.read(_HEAD))
                return News(*json.loads(text if stream.eof else text + stream.decompress(file.read())))
        except OSError:
            break
        except (zlib.error, ValueError, TypeError):
            time.sleep(0.001)
    return News()
