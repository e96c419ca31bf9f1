"""Runs a private daemon of NVIDIA's Multi-Process Service (MPS), through its control program.

Only clients that are given its pipe folder use it, and no setting of the GPU is changed.
"""

import binascii
import os
import subprocess
from collections.abc import Container, Mapping
from pathlib import Path

from tensorshare.core.errors import DeviceError
from tensorshare.runtime.hardware import booking
from tensorshare.runtime.keeper.folder import remove_tree
from tensorshare.runtime.keeper.process_tree import Process

CONTROL = "nvidia-cuda-mps-control"
PIPE_VARIABLE = "CUDA_MPS_PIPE_DIRECTORY"
TIMEOUT_S = 5.0  # Without a limit, the control program can wait for ever.
_LONGEST_PATH = 80  # A socket's whole path must fit in 108 bytes.
_DEFAULT_PIPES = "/tmp/nvidia-mps"


def may_attach(env: Mapping[str, str]) -> bool:
    """Tell whether a process with this environment may find an MPS daemon, ours or someone else's."""
    return PIPE_VARIABLE in env or os.access(f"{_DEFAULT_PIPES}/control", os.F_OK)


def pipe_folder(env: Mapping[str, str]) -> Path:
    """Return the folder in which CUDA looks for a daemon, in a process with this environment."""
    return Path(env.get(PIPE_VARIABLE) or _DEFAULT_PIPES)


def private_folder(address: str) -> Path:
    """Return the pipe folder of our own daemon for the GPU with this address."""
    return booking.folder() / f"mps-{binascii.crc32(address.encode()):08x}"


def is_private_server(pid: int, address: str) -> bool:
    """Tell whether a process is the server of our own daemon for the GPU with this address."""
    try:
        return _is_server(pid) and pipe_folder(Process.of(pid).environ()) == private_folder(address)
    except DeviceError:
        return False


def _is_server(pid: int) -> bool:
    return Process.of(pid).name().startswith("nvidia-cuda-mps")


class MpsDaemon:
    """The MPS daemon that listens in one pipe folder.

    Every call to the daemon waits for the control program, and raises DeviceError if that fails.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def start(self, address: str) -> None:
        """Start the daemon for the GPU with this address, unless it is running already."""
        if len(os.fsencode(self.folder)) > _LONGEST_PATH:
            raise DeviceError(f"MPS cannot use {self.folder}: the path is too long for a socket")
        try:
            self.servers()
        except DeviceError:
            try:
                self.folder.mkdir(mode=0o700, exist_ok=True)
            except OSError as error:
                raise DeviceError(f"MPS cannot use {self.folder}: {error.strerror}") from error
            # The output must not go to a pipe, which the daemon would hold open.
            self._run(["-d"], "", subprocess.DEVNULL, CUDA_VISIBLE_DEVICES=address)
            self.servers()

    def environment(self, thread_pct: int = 100) -> dict[str, str]:
        """Return the variables that make a process a client. Its percentage is fixed when it starts."""
        return {PIPE_VARIABLE: str(self.folder), "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": str(thread_pct)}

    def has_our_process_ids(self) -> bool:
        """Tell whether the daemon numbers processes as we do. One outside our container does not."""
        try:
            return self.folder.parent == booking.folder() or all(map(_is_server, self.servers()))
        except DeviceError:
            return False

    def servers(self) -> list[int]:
        """Return the process ids of the daemon's servers."""
        return self._ids("get_server_list")

    def clients(self) -> dict[int, int]:
        """Map each client's process id to its server's.

        A process that cannot reach the daemon runs without MPS and says nothing, so it is missing here.
        """
        return {pid: server for server in self.servers() for pid in self._ids(f"get_client_list {server}")}

    def terminate(self, ours: Container[int]) -> list[int]:
        """End these processes' work on the GPU, and return the ids of those that were clients."""
        failures, clients = [], {pid: server for pid, server in self.clients().items() if pid in ours}
        for pid, server in clients.items():
            try:
                if (answer := self._ask(f"terminate_client {server} {pid}")) != "0":
                    failures.append(f"terminate_client answered {answer!r} for process {pid}")
            except DeviceError as error:
                failures.append(str(error))
        if failures:
            raise DeviceError("; ".join(failures))
        return list(clients)

    def stop(self) -> None:
        """Shut the daemon down, and delete its pipe folder."""
        self._ask("quit")
        remove_tree(self.folder)

    def _ids(self, command: str) -> list[int]:
        return [int(line) for line in map(str.strip, self._ask(command).splitlines()) if line.isdecimal()]

    def _ask(self, command: str) -> str:
        return self._run([], f"{command}\n", subprocess.PIPE)

    def _run(self, options: list[str], command: str, output: int, **variables: str) -> str:
        env = {name: value for name, value in os.environ.items() if not name.startswith("CUDA_MPS_")}
        env |= {PIPE_VARIABLE: str(self.folder), "CUDA_MPS_LOG_DIRECTORY": str(self.folder), **variables}
        what = f"{CONTROL} {' '.join(options) or command.strip()}"
        try:
            done = subprocess.run(
                [CONTROL, *options],
                input=command,
                stdout=output,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
                env=env,
                cwd="/",
                timeout=TIMEOUT_S,
                check=False,
            )
        except subprocess.TimeoutExpired as error:
            raise DeviceError(f"{what} gave no answer in {TIMEOUT_S:g} s") from error
        except OSError as error:
            raise DeviceError(f"{CONTROL} cannot be run: {error.strerror}") from error
        answer = (done.stdout or "").strip()
        if done.returncode:
            raise DeviceError(f"{what} failed: {answer or f'exit code {done.returncode}'}")
        return answer
