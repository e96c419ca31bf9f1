"""A job's folder: the files through which the client, the supervisor, the keeper and the hook talk."""

import binascii
import json
import os
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from enum import IntEnum
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from tensorshare.core.files import read_log
from tensorshare.hook._tensorshare_files import (
    BEST_MARK,
    CALL_PREFIX,
    CONTROL,
    FROZEN,
    FUNCTION_PREFIX,
    KEPT,
    MARKS,
    OUT_MARK,
    PARENT_MARK,
    JobFiles,
)
from tensorshare.hook._tensorshare_remarks import NOTE, line_of

if TYPE_CHECKING:  # Keepers import this module, and must stay small.
    from tensorshare.core.device import Exit
    from tensorshare.core.records import SuspendMethod

QUOTED_LINES = 15  # An error quotes this many of the log's last lines.
MAY_HAVE_FINISHED = "It may have finished, so it runs again only if you retry it by name"
_MARK = re.compile(
    rf"(?<!\$)(?:{'|'.join(map(re.escape, MARKS))})"
)  # After a dollar sign, it is left to a shell.
_CALL_FILES = f"{CALL_PREFIX}*"
# This matches the out-of-memory errors of torch, CUDA's libraries, JAX, TensorFlow, numpy and Python.
_OUT_OF_MEMORY = (
    r"(?i)out of memory|MemoryError|_ALLOC_FAILED|RESOURCE_?EXHAUSTED|can(no|')t allocate memory|bad_alloc"
)


class Stop(IntEnum):
    """Whether a keeper is to end its job: not at all, by SIGTERM and a grace period, or by SIGKILL."""

    NO = 0
    GENTLY = 1
    NOW = 2


class Ending(NamedTuple):
    """How a job has ended, as its keeper records that. The fields are those of `Exit`."""

    code: int | None
    error: str = ""
    suspended: "SuspendMethod" = ""
    lost: bool = False
    may_have_finished: bool = False
    never_began: bool = False


NO_ROOM_TO_BEGIN, REPLACED_BEFORE_BEGINNING = (
    Ending(None, f"was interrupted before it began: {why}", lost=True, never_began=True)
    for why in ("the lab's disk was full", "tensorshare was being replaced on disk")
)

# A rank is given by the variables that it gets on top of the job's own, and by the cores to pin it to.
Rank = tuple[dict[str, str], list[int]]


class Setup(NamedTuple):
    """What a keeper is told of the devices on which it starts its job.

    Attributes:
        ranks: The processes to start. There is one, unless the job has several workers.
        driver: The GPU driver's version if the job may be parked, or else "".
        booking: The descriptor of the first device's lock, which the keeper inherits.
        more_bookings: The addresses of the job's other devices, which the keeper books too.
        mps_address: The address of the GPU whose private MPS daemon the job is to join, or "".
        raylet: On a cluster, the id of the process without which the job must end.
        stamp: The package's `protocol.stamp()` just before the keeper was started, if that is to be checked.
    """

    ranks: list[Rank]
    driver: str
    booking: int | None
    more_bookings: list[str]
    mps_address: str
    raylet: int | None
    stamp: int | None = None


class Launch:
    """All that a keeper needs to start a job's command. It is no dataclass, since a keeper must stay small.

    Attributes:
        stdin: The text that the command gets on its standard input.
        keep: Whether the launch stays on disk until the job has ended, since the job may be started again.
        device_as_number: Whether CUDA_VISIBLE_DEVICES is to give a card's index rather than its UUID.
        suspend: How the job may be suspended, as in `Job`.
        spawns: Whether the command starts its own ranks when it has several devices.
        portable: More arguments of `Job`, and `dry_run`, from which each machine of a cluster makes a launch
            of its own.
        files: By name, the pickles of a function in Base64. They become files, and are not read back.
        settings: What the job inherits from its submitter's process. See inheritance.py.
        snapshot: The folder with the user's code as it was submitted, or "". See isolation/snapshot.py.
        digest: This is ignored, as is `sources`. The launches that the second release stored have them.
    """

    def __init__(
        self,
        argv: list[str],
        cwd: str,
        env: dict[str, str],
        stdin: str = "",
        keep: bool = False,
        device_as_number: bool = False,
        suspend: str | None = None,
        spawns: bool = False,
        portable: dict[str, Any] | None = None,
        files: dict[str, str] | None = None,
        settings: dict[str, Any] | None = None,
        snapshot: str = "",
        digest: str = "",
        sources: object = None,
    ) -> None:
        self.argv, self.cwd, self.env, self.stdin, self.keep = argv, cwd, env, stdin, keep
        self.device_as_number, self.suspend = device_as_number, suspend
        self.spawns, self.portable, self.files = spawns, portable, files or {}
        self.settings, self.snapshot = settings or {}, snapshot

    def replace(self, **changes: Any) -> "Launch":
        """Return a copy that has other values for these attributes."""
        return Launch(**vars(self) | changes)


class JobFolder(JobFiles):
    """One job's files as `Path` objects, with methods that read and write them."""

    path: Path

    def join(self, folder: Path, name: str) -> Path:
        """Return the path of a file in a folder."""
        return folder / name

    @classmethod
    def of(cls, lab: Path, job: int) -> "JobFolder":
        """Return the folder of the job with this id in a lab."""
        return cls(lab / f"jobs/{job}")

    @property
    def out(self) -> Path:
        """The job's output folder. All attempts of one command have the same."""
        out = self.out_entry
        return out.resolve() if self.products is not self.path or out.is_symlink() else out

    def folders(self) -> dict[str, str]:
        """Return by its mark the job's output folder, and any of its parent's and the best job's."""
        links = {PARENT_MARK: self.parent, BEST_MARK: self.best}
        return {OUT_MARK: str(self.out)} | {
            m: str(to.readlink()) for m, to in links.items() if to.is_symlink()
        }

    def link_folders(self, folders: Mapping[str, str]) -> None:
        """Record the folders for which the marks of the parent and the best job stand."""
        for mark, link in ((PARENT_MARK, self.parent), (BEST_MARK, self.best)):
            if mark in folders:
                link.unlink(missing_ok=True)
                link.symlink_to(folders[mark])

    def keep_products_in(self, root: Path) -> None:
        """Keep what the job produces under `root`, where a cluster's machine does not delete it."""
        for folder in (root.parent, root, root / self.path.name):
            folder.mkdir(mode=0o700, exist_ok=True)
        self.products_link.unlink(missing_ok=True)
        self.products_link.symlink_to(root / self.path.name)

    def prepare(self, launch: Launch, folders: Mapping[str, str] | None = None) -> None:
        """Create the folder, and write the job's launch into it. `folders` is for `link_folders`.

        The environment may hold secrets, so the launch stays out of the store. The keeper deletes it when the
        job starts, unless `launch.keep` is set.
        """
        if self.device.exists():  # A deleted store left this folder, which must not pass for this job's.
            self.path.rename(f"{self.path}-replaced-{time.time_ns()}")
        elif exists(self.out_entry) or exists(self.products_link):
            remove_tree(self.path)  # A submission that was undone left this folder.
        for folder in (self.path.parent, self.path):
            folder.mkdir(mode=0o700, exist_ok=True)
        if launch.portable and launch.portable.get("products"):
            self.keep_products_in(Path(launch.portable["products"]))
        self.out_entry.mkdir(exist_ok=True)
        if launch.snapshot:
            self.snapshot.unlink(missing_ok=True)
            self.snapshot.symlink_to(launch.snapshot)
        for name, text in launch.files.items():
            self._write_call_file(name, text)
        self.link_folders(folders or {})
        self.write_launch(launch)

    def _write_call_file(self, name: str, text: str) -> None:
        """Write a pickle that only the user can read. A sweep's jobs share one copy of their function."""
        if name.startswith(FUNCTION_PREFIX):
            previous = JobFolder(self.path.with_name(str(int(self.path.name) - 1)))
            with suppress(OSError):
                os.link(previous.products / name, self.products / name)
                return
        (self.products / name).touch(0o600)
        (self.products / name).write_bytes(binascii.a2b_base64(text))

    def write_launch(self, launch: Launch) -> None:
        """Write the launch to a file that only the user can read, with the job's folders filled in."""
        stored = {name: value for name, value in vars(launch).items() if name != "files"}
        if not launch.portable:
            folders = self.folders()

            def filled(text: str) -> str:
                return _MARK.sub(lambda mark: folders.get(mark[0], mark[0]), text) if "{" in text else text

            stored["env"] = {name: filled(value) for name, value in launch.env.items()}
            stored["env"] |= {MARKS[mark]: folder for mark, folder in folders.items()}
            stored["argv"] = list(map(filled, launch.argv))
        self.launch_draft.touch(0o600)
        self.launch_draft.write_text(json.dumps(stored))
        self.launch_draft.replace(self.launch)

    def clear_last_segment(self) -> None:
        """Delete the files of the job's last segment, before it is started again.

        The order leaves the job either suspended or unstarted, should the supervisor die midway.
        """
        for path in (self.journal, self.leave, self.offer, self.suspend_method, self.saved, self.woken):
            path.unlink(missing_ok=True)
        for path in (self.beside, self.may_use_mps, self.mps_server, self.remarks, self.frozen):
            path.unlink(missing_ok=True)
        for path in (self.raised, self.returned):
            path.unlink(missing_ok=True)
        for folder in (self.steps, self.scripts):
            remove_tree(folder)
            folder.mkdir(exist_ok=True)

    def inherit(self, attempt: "JobFolder") -> None:
        """Link an earlier attempt's checkpoints, function, metrics and output into this prepared folder.

        That attempt keeps them if this is undone.
        """
        import shutil

        if not any(self.products.glob(_CALL_FILES)):
            for file in attempt.products.glob(_CALL_FILES):
                try:
                    os.link(file, self.products / file.name)
                except OSError:  # A cluster's shared folder may have no hard links.
                    shutil.copy(file, self.products)
        if attempt.out.is_dir():
            launch, unused = self.read_launch(), self.out
            unused.rmdir()
            unused.symlink_to(attempt.out)
            self.write_launch(launch.replace(argv=[w.replace(str(unused), OUT_MARK) for w in launch.argv]))
        if attempt.checkpoints.is_dir():
            shutil.copytree(attempt.checkpoints, self.checkpoints, copy_function=os.link, dirs_exist_ok=True)
            if any(names for *_, names in os.walk(self.checkpoints)):
                self.resumes.touch()
        if exists(attempt.origin) and not exists(self.origin):
            shutil.copy(attempt.origin, self.origin)
        self.link_folders(attempt.folders())
        self.earlier.symlink_to(Path(os.pardir, attempt.path.name))

    def close(self, done: bool) -> None:
        """Clean up after a job that has ended. It keeps what a retry or a rerun needs."""
        self.discard_launch()
        remove_tree(self.scripts)  # An exception's text may hold a secret.
        for folder in (self, *map(JobFolder, self.path.glob("jobs/*"))):  # A meter has jobs of its own.
            folder.discard_scratch()  # This is left if the machine restarted, or a meter was cancelled.
            with suppress(OSError):  # This frees the room that was kept beyond the log's end.
                os.truncate(folder.log, folder.log.stat().st_size)
        if done:
            remove_tree(self.checkpoints)
            with suppress(OSError):
                for file in () if exists(self.products / KEPT) else self.products.glob(_CALL_FILES):
                    file.unlink()

    def discard_scratch(self) -> None:
        """Delete what a dry run wrote, even in folders that it or its overlay has made read-only."""
        if exists(self.scratch):
            for parent, names, _ in os.walk(self.scratch):
                for path in (Path(parent, name) for name in names):
                    with suppress(OSError):
                        if not path.is_symlink():
                            path.chmod(0o700)
            remove_tree(self.scratch)

    def read_offer(self) -> dict[str, Any]:
        """Return what a script that uses `Checkpoint` has said of itself, which is empty for other jobs."""
        text = _text_of(self.offer)
        return dict(json.loads(text)) if text else {}

    def read_suspend_method(self) -> "SuspendMethod":
        """Return the method by which the keeper could suspend the job now, or "" if there is none."""
        return cast("SuspendMethod", _text_of(self.suspend_method))

    def read_mps_server(self) -> int | None:
        """Return the process id of the MPS server to which the job has attached, or None."""
        try:
            return int(_text_of(self.mps_server))
        except (OSError, ValueError):
            return None

    def read_launch(self) -> Launch:
        """Return the job's launch. Once that has been discarded, this raises FileNotFoundError."""
        return Launch(**json.loads(self.launch.read_text()))

    def discard_launch(self) -> None:
        """Delete the launch, and with it any secrets in the job's environment."""
        self.launch.unlink(missing_ok=True)
        self.launch_draft.unlink(missing_ok=True)

    def remark(self, kind: str, text: str) -> None:
        """Add a line to the job's remarks, as its hook does, unless the disk is full."""
        with suppress(OSError), self.remarks.open("a", encoding="utf-8", errors="replace") as file:
            file.write(line_of(kind, text, 2000))

    def say(self, text: str) -> None:
        """Add a message of ours to the job's log, on a line of its own, unless the disk is full."""
        with suppress(OSError), self.log.open("ab+") as log:
            size = log.tell()
            whole = not size or os.pread(log.fileno(), 1, size - 1) == b"\n"
            log.write(b"\n" * (not whole) + f"tensorshare: {text}\n".encode(errors="replace"))

    def note(self, text: str) -> None:
        """Have the job's report say this, in words that follow the job's name."""
        self.remark(NOTE, text)

    def write_control(self, sleep_until: float, frozen_until: float, stop: Stop, from_step: int = 0) -> None:
        """Tell the hook and the keeper whether to pause or end the job. Times are on the monotonic clock.

        Args:
            sleep_until: The time until which the hook sleeps between two steps.
            frozen_until: The time until which the keeper keeps the job stopped by signal.
            stop: Whether the keeper is to end the job, and how.
            from_step: The first step after which the hook is to sleep.
        """
        overwrite(self.control, CONTROL.pack(sleep_until, frozen_until, stop, from_step))

    def read_stop(self) -> Stop:
        """Return the stop that the supervisor has requested, which is `Stop.NO` if there is none."""
        return Stop(CONTROL.unpack(self.control.read_bytes())[2])

    def mark_frozen(self, frozen: bool) -> None:
        """Tell the hook that the job is about to be stopped by signal, or continued, for its timeouts."""
        with suppress(OSError):
            before = self.frozen.read_bytes() if exists(self.frozen) else b""
            (total_s, since), now = FROZEN.unpack(before.ljust(FROZEN.size, b"\0")), time.monotonic()
            overwrite(self.frozen, FROZEN.pack(total_s + now - (since or now), now * frozen))

    def write_exit(self, at: float, *ending: Any, **named: Any) -> None:
        """Record the time and the fields of the job's `Ending`, after a call of `make_room_for_exit`."""
        overwrite(self.exit, json.dumps({"at": at, **Ending(*ending, **named)._asdict()}).encode())

    def make_room_for_exit(self) -> None:
        """Reserve disk space for the record of the job's exit, and blank any earlier record."""
        self.exit.write_text(" " * 1024)

    def read_exit(self) -> "Exit | None":
        """Return how the job ended or was suspended, or None if its keeper has not recorded that."""
        try:
            fields = json.loads(self.exit.read_text())
        except (FileNotFoundError, json.JSONDecodeError):
            return None
        # A record of the first two releases lacks these fields. With no exit code, its outcome is in doubt.
        fields = dict.fromkeys(("lost", "may_have_finished"), fields["code"] is None) | fields
        return self.exit_of(fields.pop("at"), Ending(**fields))

    def exit_of(self, at: float, ending: Ending) -> "Exit":
        """Return the exit of a job that ended in this way."""
        from tensorshare.core.device import Exit

        if ending.suspended:
            return Exit(at, ending.code, ending.error, suspended=ending.suspended)
        full = bool(ending.code and ran_out_of_memory(read_log(self.log, QUOTED_LINES)))
        return Exit(at, out_of_memory=full, **ending._asdict())

    def explain(self, error: str) -> str:
        """Return an error as a sentence, followed by the job's last output if that is safe to quote."""
        # Only a keeper that saw the job end has taken the secrets out of its log.
        if self.read_exit() is None:
            return f"{error}."
        output = read_log(self.log, QUOTED_LINES)
        return f"{error}. Last output:\n{output}" if output else f"{error}, with no output."


def ran_out_of_memory(text: str) -> bool:
    """Tell whether some text holds an out-of-memory error."""
    return bool(re.search(_OUT_OF_MEMORY, text))


def overwrite(path: Path, data: bytes) -> None:
    """Write over the start of a file. That needs no new disk space, and a reader may keep the file open."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
    try:
        os.write(descriptor, data)
    finally:
        os.close(descriptor)


def remove_tree(path: Path) -> None:
    """Delete a folder and its contents, as far as they can be deleted."""
    import shutil  # Most keepers never need this module.

    shutil.rmtree(path, ignore_errors=True)


def exists(path: Path) -> bool:
    """Tell whether a file exists. For one that does not, as at most polls, `Path.exists` is much slower."""
    return os.access(path, os.F_OK)


def _text_of(path: Path) -> str:
    try:
        return path.read_text() if exists(path) else ""
    except FileNotFoundError:
        return ""
