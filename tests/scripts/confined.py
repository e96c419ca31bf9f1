"""Runs a job's keeper as some user, to whom the kernel refuses some system calls, as Docker does.

The arguments are the job's folder, the user's id, the number of ranks, and the names of the refused calls.
"""

import ctypes
import errno
import json
import os
import platform
import shutil  # noqa: F401
import struct
import sys

# These are loaded first, since the user may be unable to read this Python's files.
from tensorshare.runtime.keeper import main, sandbox  # noqa: F401
from tensorshare.runtime.keeper.folder import Setup
from tensorshare.runtime.keeper.libc import call
from tensorshare.runtime.protocol import PROTOCOL

import resource  # noqa: F401  # isort: skip

UNSHARE, MOUNT = {"x86_64": (272, 165), "aarch64": (97, 40)}[platform.machine()]
CALLS = {"unshare": UNSHARE, "mount": MOUNT, "landlock": 444}
PR_SET_DUMPABLE, PR_SET_SECCOMP, PR_SET_NO_NEW_PRIVS = 4, 22, 38
LOAD, IF_EQUAL, RETURN, FAIL, ALLOW = 0x20, 0x15, 0x06, 0x50000, 0x7FFF0000


def refuse(name):
    steps = [(LOAD, 0, 0, 0), (IF_EQUAL, 0, 1, CALLS[name]), (RETURN, 0, 0, FAIL | errno.EPERM)]
    steps.append((RETURN, 0, 0, ALLOW))
    program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    call("prctl", PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    call("prctl", PR_SET_SECCOMP, 2, struct.pack("HP", len(steps), ctypes.addressof(program)), 0, 0)


folder, user, ranks, *refused = sys.argv[1:]
if int(user) != os.getuid():
    os.setgroups([int(user) + 1])
    os.setgid(int(user))
    os.setuid(int(user))
    call("prctl", PR_SET_DUMPABLE, 1, 0, 0, 0)  # A process that the user had started would be.
for name in refused:
    refuse(name)
setup = Setup([({"RANK": str(rank)}, []) for rank in range(int(ranks))], "", None, [], "", None)
main.main(folder, str(PROTOCOL), json.dumps(setup))
