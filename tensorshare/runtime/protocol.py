"""The one number on which a lab's clients, supervisor, keepers and Ray actors must agree.

It is also the version of the lab's store, so raise it whenever the store or anything that passes between
those processes changes. Processes of different protocols never talk to each other:

- A store is migrated only while no supervisor or keeper of its protocol is alive. See store/migrations.py.
- A process whose package has been upgraded under it starts no more jobs. A supervisor sees its running jobs
  to their ends, and then starts its successor.
- A cluster's machine gets new actors only once its old actors' jobs have ended. See cluster/actor_pool.py.

Later releases must keep this file's path and the form of the line below, since `installed` reads it.
"""

from pathlib import Path

PROTOCOL = 4

UPGRADED = "tensorshare has been upgraded, and the new version takes over once the running jobs have ended"


def installed() -> int | None:
    """Return the protocol of the package as it is on disk now, or None while it is being replaced."""
    try:
        return int(Path(__file__).read_text().partition("\nPROTOCOL = ")[2].partition("\n")[0])
    except (OSError, ValueError):
        return None


def is_superseded() -> bool:
    """Tell whether a package of another protocol has been installed in the place of this process's."""
    return installed() not in (PROTOCOL, None)
