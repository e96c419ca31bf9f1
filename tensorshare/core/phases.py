"""The life cycle of a job that has been started: its phases, and the transitions between them."""

from enum import Enum


class Phase(Enum):
    """What the engine wants of a job. A job is in exactly one phase at a time."""

    RUNNING = "running"  # It is starting up or taking steps.
    PAUSED = "paused"  # It stands still on its devices, from the end of its present step.
    PUT_BACK = "put back"  # It stands still in the same way, but has left its group and is queued again.
    SUSPENDING = "suspending"  # It has been asked to save its state and free its devices.
    SUSPENDED = "suspended"  # It has freed its devices, and waits in the queue again.
    FAILING = "failing"  # One of its ranks has failed, and the others have been told to end.
    STOPPING = "stopping"  # It has been told to end: by a cancel, a time limit or a finished profile.
    ENDED = "ended"


# A job can end at any moment. It can also suspend itself unasked, as a script that Slurm would requeue does.
_LEAVING = (Phase.SUSPENDING, Phase.SUSPENDED, Phase.FAILING, Phase.STOPPING, Phase.ENDED)
TRANSITIONS = {
    Phase.RUNNING: {Phase.PAUSED, Phase.PUT_BACK, *_LEAVING},
    Phase.PAUSED: {Phase.RUNNING, Phase.PUT_BACK, *_LEAVING},
    Phase.PUT_BACK: {Phase.RUNNING, *_LEAVING},
    Phase.SUSPENDING: {
        Phase.RUNNING,
        Phase.PUT_BACK,
        Phase.SUSPENDED,
        Phase.FAILING,
        Phase.STOPPING,
        Phase.ENDED,
    },
    Phase.SUSPENDED: {Phase.RUNNING, Phase.ENDED},
    Phase.FAILING: {Phase.STOPPING, Phase.ENDED},
    Phase.STOPPING: {Phase.STOPPING, Phase.ENDED},
    Phase.ENDED: set(),
}
