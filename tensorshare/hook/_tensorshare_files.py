"""Names all that passes between the supervisor, a job's keeper and its hook. Standard library only.

They talk through files in the job's folder. Times in those files are on the machine-wide monotonic clock.
"""

from __future__ import annotations

import errno
import os
import struct

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Protocol, TypeVar

    _Path_co = TypeVar("_Path_co", covariant=True)

    class _Folder(Protocol[_Path_co]):
        def join(self, folder: Any, name: str) -> _Path_co: ...


FOLDER_VARIABLE = "TENSORSHARE_JOB_DIR"
DRY_RUN_VARIABLE = "TENSORSHARE_PROFILING"
SUSPEND_VARIABLE = "TENSORSHARE_SUSPEND"
ROLE_VARIABLE = "TENSORSHARE_STARTED_AS"  # In a multi-worker job, its value is "rank" or "launcher".
CORES_VARIABLE = "TENSORSHARE_CORES"  # It lists the cores that stand in for the job's GPUs on this machine.
CAP_VARIABLE = "TENSORSHARE_MEMORY_CAP_MIB"
CLAIMS_VARIABLE = "TENSORSHARE_CLAIMS"  # It makes the preloaded library keep the job's files apart.
# These variables have the folders that `{out}`, `{parent}` and `{best}` stand for. Where no shell would
# expand one, its name in braces is a mark that takes its place.
OUT_VARIABLE, PARENT_VARIABLE, BEST_VARIABLE = "TENSORSHARE_OUT", "TENSORSHARE_PARENT", "TENSORSHARE_BEST"
MARKS = {"{" + variable + "}": variable for variable in (OUT_VARIABLE, PARENT_VARIABLE, BEST_VARIABLE)}
OUT_MARK, PARENT_MARK, BEST_MARK = MARKS

# The control file holds: until when to sleep between steps, until when to be stopped by signal, the stop
# mode, and the first step after which to sleep. A pause is a lease: it ends unless it is renewed.
CONTROL = struct.Struct("<ddqq")
# A report holds: the steps taken, when the first and the latest ended, whether the process is asleep, its GPU
# memory in MiB (0 if unknown), its rank, the number of ranks, and the seconds waited for them (-1 if
# untimed).
REPORT = struct.Struct("<qdd?dqqd")
STEP_END = struct.Struct("<d")
TIMED_STEPS = 50_000  # Only this many steps have their ends recorded, which is enough for a profile.
TOTAL = struct.Struct("<q")  # It is 0 for a total that has been withdrawn.
TOTAL_AT = REPORT.size + STEP_END.size * TIMED_STEPS
# The frozen file holds the seconds for which the job has been stopped, and when the present stop began, or 0.
FROZEN = struct.Struct("<dd")
# The throttle file holds: when the lease ends, the seconds to sleep after each step, the job's share of the
# time, and whether it yields to requests.
THROTTLE = struct.Struct("<ddd?")
# A tally holds: the number of requests, the seconds with a request in flight until the service was last idle,
# and since when one has been in flight (0 while the service is idle).
TALLY = struct.Struct("<qdd")
LATENCY = struct.Struct("<dd")  # A record holds when a request ended, and its latency in seconds.
RING = 2**16  # This many of the latest records are kept.
CALL_PREFIX = "call-"  # The pickles of a function and of its arguments have names that begin so.
FUNCTION_PREFIX, ARGUMENTS = CALL_PREFIX + "function-", CALL_PREFIX + "arguments"
SAMPLED = (
    CALL_PREFIX + "sampled"
)  # For a trial of a search, this has its arguments' values or choices, in JSON.
KEPT = CALL_PREFIX + "kept"  # This marks pickles that stay once the job is done, so that it can be run again.
RETURNED_EVENT = "returned"  # A rank adds this event to the job's journal as soon as its function returns.
UNSAVED_PREFIX = "unsaved-"  # With a process's id, this marks one whose results wait for room on the disk.
NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
PACKAGE_LINK = "package"  # In a copy of the hook, this leads to the package from which that was made.


class _File:
    """A path in a job's folder, which is made at its first use. A large run has many folders to open."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __set_name__(self, owner: type, attribute: str) -> None:
        self._attribute = attribute

    def __get__(self, files: _Folder[_Path_co], owner: type) -> _Path_co:
        path = vars(files)[self._attribute] = files.join(vars(files)["path"], self._name)
        return path


class _Product(_File):
    """A path among a job's products, which may move to a cluster's shared folder."""

    def __get__(self, files: _Folder[_Path_co], owner: type) -> _Path_co:
        return files.join(files.products, self._name)  # type: ignore[attr-defined]


class JobFiles:
    """The path of each file in one job's folder. They are strings, since pathlib is slow to import."""

    # These start the job, and tell how it ended.
    launch = _File("launch.json")  # The client writes the command and its environment here.
    launch_draft = _File("launch.new")
    device = _File("device")  # The supervisor lists the job's devices, just before it starts the keeper.
    lock = _File("keeper.lock")  # The keeper holds this lock for as long as it lives.
    journal = _File("began")  # It is made just before the command starts, so that this never starts twice.
    bash_env = _File("bash-env")  # Each bash of the job runs this first.
    lease = _File("lease")  # On a cluster, the actor writes until when the job may run on this machine.
    scratch = _File("scratch")  # All that a dry run writes elsewhere lands here, and is thrown away.
    snapshot = _File("snapshot")  # This links to the job's code as submitted, which `clean` then keeps.
    wanted = _File("wanted")  # A job that waits for one of this job's files renews this link to it.
    log = _File("output.log")
    exit = _File("exit.json")

    # The supervisor and the keeper steer the hook through these.
    control = _File("control")  # It holds a `CONTROL`.
    frozen = _File("frozen")  # It holds a `FROZEN`.
    throttle = _File("throttle")  # It holds a `THROTTLE`, in a job that runs beside a service.
    beside = _File("beside")  # This links to the `in_flight` of the service to which the job must give way.

    # The hook reports through these.
    steps = _File("steps")  # Each process that steps has a file <pid>: `REPORT`, `STEP_END`s and `TOTAL`.
    scripts = _File("scripts")  # Each script has a file <pid>. See _tensorshare_ending.py.
    remarks = _File("remarks")  # See _tensorshare_remarks.py.
    guessed = _File("guessed")  # This marks a job that has counted a progress bar with no sign of training.
    requests = _File("requests")  # Each process of a service has a file <pid>-<n>: `TALLY`, then `LATENCY`s.
    in_flight = _File("in_flight")  # This named pipe is open for writing while a service has a request.

    # A job is suspended through these.
    offer = _File("offer")  # A script that uses `Checkpoint` says here whether it can be suspended.
    offer_draft = _File("offer.new")
    suspend_method = _File("means")  # The keeper says here how it could suspend any other job.
    leave = _File("leave")  # The supervisor makes this mark to request a suspension.
    saved = _File("saved")  # The job makes this mark once it has saved and may be ended.
    checkpoints = _File("checkpoints")
    parked = _File("parked")  # The keeper keeps this mark while the job is off its GPU but alive.
    woken = _File("woken")  # It has the step count and the time at which a parked job's new segment begins.
    tools = _File("bin")  # This folder holds the stand-in for Slurm's scontrol.

    # The keeper tells the supervisor about MPS through these.
    may_use_mps = _File("may-use-mps")  # This marks a job that must never be stopped by signal.
    mps_server = _File("mps")  # It has the MPS server's process id, once the job has attached to that.

    # These are what the job produces.
    products_link = _File("products")  # On a cluster, this leads to the folder that keeps them.
    out_entry = _Product("out")  # This is the output folder, or a link to that of an earlier attempt.
    metrics = _Product("metrics.jsonl")
    library_metrics = _Product("library-metrics.jsonl")  # It has what went to TensorBoard and the like.
    index = _Product("index")  # Readers keep here what they have found in the log and in those two files.
    scrubbed_index = _Product("scrubbed-index")  # It takes that one's place once a secret has been scrubbed.
    origin = _Product("origin.json")  # It has the git commit and the search paths at submission.
    pythons = _Product("pythons")  # Each interpreter that the job has used describes itself in a file here.
    parent = _Product("parent")  # These two link to the folders that `{parent}` and `{best}` stand for.
    best = _Product("best")
    earlier = _File("earlier")  # This links to the folder of the attempt whose work this one may go on with.
    resumes = _File("resumes")  # This marks an attempt that has been given that one's checkpoint.
    returned = _Product("returned")
    raised = _Product("raised")

    def __init__(self, path: Any) -> None:
        self.path = path

    def join(self, folder: Any, name: str) -> Any:
        """Return the path of a file in a folder."""
        return f"{folder}/{name}" if folder else name

    @property
    def products(self) -> Any:
        """The folder of the job's function, outcome, metrics and output. Off a cluster, that is its own."""
        return self.products_link if os.access(self.products_link, os.F_OK) else self.path


def this_job() -> JobFiles:
    """Return the files of the job to which this process belongs. Outside a job, their `path` is empty."""
    return JobFiles(os.environ.get(FOLDER_VARIABLE, ""))
