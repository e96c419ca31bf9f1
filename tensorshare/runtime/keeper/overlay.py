"""Builds a private view of the machine's files, in which every change goes to a scratch folder.

The view is a new root in a mount namespace. It starts empty, and real files enter it only under an overlay or
read-only, so whatever cannot be mounted is missing rather than exposed. bubblewrap does not serve: few
machines have a version with overlays, and it cannot cover a folder that has mounts beneath it.
"""

import errno
import itertools
import os
import re
import signal
import socket
import stat
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from tensorshare.runtime.keeper.libc import call

SHARED_MEMORY = Path("/dev/shm").resolve()
_KERNEL = tuple(map(Path, ("/dev", "/proc", "/sys")))
_NEW_MOUNTS, _NEW_USER = 0x20000, 0x10000000  # These are from linux/sched.h, and the next from linux/mount.h.
_READ_ONLY, _REMOUNT, _BIND, _MOVE, _RECURSIVE, _PRIVATE = 1, 1 << 5, 1 << 12, 1 << 13, 1 << 14, 1 << 18
_LOCKED_FLAGS = os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC  # A user cannot drop these in a remount.
_LARGEST_COPY = 2**20
_MOST_SUBFOLDERS = 1000
_PATIENCE_S = 60  # A network file system that does not answer would block the build for ever.


class Overlay:
    """The view, which a child process builds. This process stays outside, and only holds it open.

    Args:
        scratch: An empty folder, which gets all that is written in the view.
        shared: The paths that stay real and writable.
        expected: The paths at which the job is likely to write, with its working folder first.

    Attributes:
        root: The path through which this process can read the view.

    Raises:
        OSError: If the kernel allows no namespace or no overlay.
    """

    def __init__(self, scratch: Path, shared: Sequence[Path], expected: Sequence[Path]) -> None:
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                if not (child := os.fork()):
                    try:
                        signal.alarm(_PATIENCE_S)
                        socket.send_fds(theirs, [b"built"], _Builder(scratch, shared, expected).build())
                    except OSError as error:
                        theirs.send(os.fsencode(error.strerror or repr(error)))
                    finally:
                        os._exit(0)
            cause, descriptors, *_ = socket.recv_fds(ours, 1024, 3)
        os.waitpid(child, 0)
        if not descriptors:
            raise OSError(errno.ENOSYS, os.fsdecode(cause) or "the mounts could not be completed")
        self._root, *self._namespaces = descriptors
        self.root = Path(f"/proc/self/fd/{self._root}")

    def enter(self) -> None:
        """Move this process into the view, at its root. All processes that enter see each other's files."""
        for namespace in self._namespaces:
            call("setns", namespace, 0)
        os.fchdir(self._root)
        os.chroot(".")

    def close(self) -> None:
        """Let go of the view, which the kernel unmounts once no process is in it."""
        for descriptor in (self._root, *self._namespaces):
            os.close(descriptor)


class _Builder:
    """Moves this process into a new namespace, and makes the view's mounts there."""

    def __init__(self, scratch: Path, shared: Sequence[Path], expected: Sequence[Path]) -> None:
        self._scratch, self._root, self._shared = scratch, scratch / "root", shared
        self._numbers = itertools.count()
        # Owners can be told apart only outside a user namespace.
        self._foreign = _foreign_folders(expected)
        self._privileged = _unshare()
        lines = os.fsdecode(Path("/proc/self/mountinfo").read_bytes()).split("\n")[:-1]
        points = (re.sub(r"\\(\d{3})", lambda m: chr(int(m[1], 8)), line.split(" ")[4]) for line in lines)
        self._mounts = set(map(Path, points))
        self._above_mounts = {parent for mount in self._mounts for parent in mount.parents}
        self._known = self._mounts | self._above_mounts | {p for e in expected for p in (e, *e.parents)}

    def build(self) -> list[int]:
        """Make the view, and return descriptors of its root and of the namespaces that lead to it."""
        os.chdir(self._scratch)
        try:
            self._try_scratch()
        except OSError:  # An overlay cannot keep its changes on NFS, or on another overlay.
            call("mount", "tmpfs", self._scratch, "tmpfs", 0, "size=25%,mode=700")
            os.chdir(self._scratch)
            self._try_scratch()
        self._root.mkdir()
        self._cover(Path("/"))
        self._cover_shared_memory()
        for path in _sockets():  # Through an overlay, a socket leads to no server.
            with suppress(OSError):
                self._bind(path, path)
        for path in self._shared:
            if path != SHARED_MEMORY:
                self._bind(path, path)
        # A script that copies a folder with the scratch in it would never finish.
        call("mount", "tmpfs", self._inside(self._scratch), "tmpfs", _READ_ONLY, None)
        root = os.open(self._root, os.O_RDONLY)
        call("mount", self._root, "/", None, _MOVE, None)
        kinds = ["mnt"] if self._privileged else ["user", "mnt"]
        return [root, *(os.open(f"/proc/self/ns/{kind}", os.O_RDONLY) for kind in kinds)]

    def _try_scratch(self) -> None:
        empty = self._new_folder()
        self._mount_overlay(empty, self._new_folder(), empty)

    def _cover(self, path: Path) -> None:
        """Show a real path in the view, where something of its kind is there to be mounted on."""
        if path in _KERNEL:
            self._bind(path, path, _RECURSIVE)
            return
        try:
            descriptor = os.open(path, os.O_PATH | os.O_NOFOLLOW)
        except OSError:  # It is gone, or out of the user's reach.
            return
        # This name needs no quoting among an overlay's options, and sets off no automounter.
        source = Path(f"/proc/self/fd/{descriptor}")
        if self._overlaid(source, path):
            beneath = {mount for mount in self._mounts if path in mount.parents}
            for mount in (mount for mount in beneath if beneath.isdisjoint(mount.parents)):
                self._cover(mount)
        elif path in self._above_mounts:  # Only root may overlay a folder that has mounts beneath it.
            self._bind(self._new_folder(), path)
            self._cover_entries(path)
        else:
            self._bind_read_only(source, path)
        os.close(descriptor)

    def _overlaid(self, source: Path, path: Path) -> bool:
        """Try to put a folder under an overlay, and tell whether that worked."""
        with suppress(OSError):
            if stat.S_ISDIR(mode := source.stat().st_mode):
                (upper := self._new_folder()).chmod(mode | stat.S_IRWXU)
                # A user's overlay cannot copy a folder of another owner or group, so it is given a copy.
                for folder in () if self._privileged else self._foreign:
                    if folder.is_relative_to(path):
                        (upper / folder.relative_to(path)).mkdir(parents=True, exist_ok=True)
                self._mount_overlay(source, upper, self._inside(path))
                return True
        return False

    def _mount_overlay(self, lower: Path, upper: Path, target: Path) -> None:
        # Without `volatile`, unmounting would wait until the whole disk is synced.
        options = f"lowerdir={lower},upperdir={upper},workdir={self._new_folder()},volatile,"
        options += "redirect_dir=on" if self._privileged else "userxattr"
        call("mount", "overlay", target, "overlay", 0, options)

    def _cover_entries(self, folder: Path) -> None:
        """Fill an empty folder of the view with the entries of the real one, each covered by itself."""
        entries = {path for path in self._known if path.parent == folder != path}
        with suppress(OSError):  # A folder that cannot be listed may still be passed through.
            entries.update(folder.iterdir())
        for path in entries:
            try:
                mode, size, copy = (found := path.lstat()).st_mode, found.st_size, self._inside(path)
                if stat.S_ISLNK(mode):
                    copy.symlink_to(path.readlink())
                    continue
                if stat.S_ISREG(mode) and size <= _LARGEST_COPY and os.access(path, os.R_OK | os.W_OK):
                    copy.write_bytes(path.read_bytes())
                    copy.chmod(mode | stat.S_IRUSR | stat.S_IWUSR)
                    os.utime(copy, ns=(found.st_atime_ns, found.st_mtime_ns))
                    continue
                (copy.mkdir if stat.S_ISDIR(mode) else copy.touch)()
            except OSError:  # It is gone, or out of the user's reach.
                continue
            self._cover(path)

    def _cover_shared_memory(self) -> None:
        """Cover /dev/shm, where people keep data too. It stays a tmpfs, as the C library requires."""
        if SHARED_MEMORY in self._shared:
            for folder in _subfolders(SHARED_MEMORY):
                self._cover(folder)
        elif SHARED_MEMORY.is_dir():
            call("mount", "tmpfs", self._inside(SHARED_MEMORY), "tmpfs", 0, None)
            self._cover_entries(SHARED_MEMORY)

    def _bind_read_only(self, source: Path, path: Path) -> None:
        try:
            flags = os.statvfs(source).f_flag & _LOCKED_FLAGS
            self._bind(source, path)
        except OSError:  # It is gone, or out of the user's reach.
            return
        # A failure here must end the build, since the real file is writable in the view.
        call("mount", None, self._inside(path), None, _REMOUNT | _BIND | _READ_ONLY | flags, None)

    def _bind(self, source: Path, path: Path, flags: int = 0) -> None:
        call("mount", source, self._inside(path), None, _BIND | flags, None)

    def _inside(self, path: Path) -> Path:
        return self._root / path.relative_to("/")

    def _new_folder(self) -> Path:
        """Make a folder in the scratch, which is the working folder, and return its relative path."""
        (folder := Path(str(next(self._numbers)))).mkdir()
        return folder


def _unshare() -> bool:
    """Move into a private mount namespace, with the same user id. Tell whether the process was privileged."""
    user, group, privileged = os.geteuid(), os.getegid(), True
    try:
        call("unshare", _NEW_MOUNTS)
    except PermissionError:
        call("unshare", _NEW_MOUNTS | _NEW_USER)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
        privileged = False
    call("mount", None, "/", None, _RECURSIVE | _PRIVATE, None)  # No later mount can reach the machine.
    return privileged


def _foreign_folders(expected: Sequence[Path]) -> list[Path]:
    """List the folders of another owner or group at or above these paths, or just beneath the first."""

    def is_foreign(path: Path) -> bool:
        with suppress(OSError):
            found = path.lstat()
            return stat.S_ISDIR(found.st_mode) and (found.st_uid, found.st_gid) != (os.getuid(), os.getgid())
        return False

    beneath = [expected[0]]
    for folder in beneath:  # The list grows as it is read.
        if len(beneath) < _MOST_SUBFOLDERS and is_foreign(folder):
            beneath += _subfolders(folder)[:_MOST_SUBFOLDERS]
    return list(filter(is_foreign, {*beneath, *expected, *(p for each in expected for p in each.parents)}))


def _subfolders(folder: Path) -> list[Path]:
    with suppress(OSError), os.scandir(folder) as entries:
        return [Path(entry) for entry in entries if entry.is_dir(follow_symlinks=False)]
    return []


def _sockets() -> list[Path]:
    """List the sockets on which servers listen, such as those that look up users and hosts."""
    names = set(re.findall(r" (/.*)", os.fsdecode(Path("/proc/net/unix").read_bytes())))
    found = []
    for path in map(Path, names):
        with suppress(OSError):
            found += [path.resolve()] * path.is_socket()
    return found
