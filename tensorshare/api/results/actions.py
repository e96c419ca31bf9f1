"""What can be done with a job as it stands, so that a panel offers only that."""

from tensorshare.api.results.entries import Entry
from tensorshare.core.records import ENDED, ENDED_EARLY

_NO_METHOD = "its script has shown no ts.Checkpoint with which to save its state"


def actions_for(entry: Entry) -> dict[str, str]:
    """Return the methods of `Run` that suit a job's state, each with what stands in its way, or ""."""
    status = entry.status
    if status.state in ENDED:
        return {"retry": ""} if status.state in ENDED_EARLY else {}
    cannot_save = _NO_METHOD * (status.queued_s is not None and not status.suspends_by)
    stays = cannot_save
    if entry.workers > 1:
        stays = "it has several workers"
    elif status.suspends_by == "cuda-checkpoint":
        stays = "with cuda-checkpoint it resumes only where it was"
    first = {"resume": ""} if status.state == "suspended" else {"suspend": cannot_save}
    return first | {"migrate": stays, "cancel": ""}
