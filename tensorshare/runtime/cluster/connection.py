"""Joining a Ray cluster, and calling a function on one of its machines."""

import logging
import re
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from tensorshare.core.errors import DeviceError, InputError
from tensorshare.runtime.protocol import PROTOCOL

PATIENCE_S = 60.0  # A machine that is alive has this long to answer a call.
_EXPECTED_TERMINATION = 1  # This is Ray's NodeDeathInfo.Reason for a raylet that has shut itself down.
_UV_SWITCH = "RAY_ENABLE_UV_RUN_RUNTIME_ENV"
_LOCK = threading.RLock()

Node = dict[str, Any]  # This is Ray's record of a machine.


def library() -> Any:
    """Import and return Ray. Raise DeviceError if it is not installed."""
    try:
        return import_module("ray")
    except ImportError as error:
        raise DeviceError("A cluster needs Ray. Install tensorshare with its [ray] extra.") from error


def connect(address: str, **options: Any) -> bool:
    """Join the cluster at this address, and return True, or False if this process had joined it already.

    Raises:
        InputError: The address is neither "HOST:PORT" nor "auto".
        DeviceError: The cluster cannot be reached, or this process has joined another one.
    """
    if not isinstance(address, str) or not re.fullmatch(r"auto|[^/\s]+:\d{1,5}", address):
        raise InputError(
            f'cluster takes "HOST:PORT", as `ray start --head` prints it, or "auto", not {address!r}. '
            "This machine must be one of the cluster's, so ray:// will not do."
        )
    ray = library()
    if ray.is_initialized():
        if address not in ("auto", joined := ray.get_runtime_context().gcs_address):
            raise DeviceError(f"This process has joined the Ray cluster at {joined}, not {address}.")
        return False
    try:
        if address != "auto":  # Probe the port first, since Ray would keep trying for minutes.
            _probe(address)
        with _without_uv():
            ray.init(
                address, namespace="tensorshare", log_to_driver=False, logging_level=logging.ERROR, **options
            )
    except (OSError, OverflowError, RuntimeError, ValueError) as error:
        raise DeviceError(f"Cannot join the Ray cluster at {address}: {error}") from error
    return True


def _probe(address: str) -> None:
    host, _, port = address.rpartition(":")
    socket.create_connection((host.strip("[]"), int(port)), 5).close()


def is_down(address: str) -> bool:
    """Tell whether the head's machine says that no head runs there. One that is silent may be cut off."""
    try:
        _probe(address)
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return False


@contextmanager
def _without_uv() -> Iterator[None]:
    """Keep Ray from starting our workers through `uv run`, as it does when this process is under that.

    It would upload the working folder, and build an environment from it. Ours need that of `ray start`.
    Ray reads its switch when it is imported, which the user may have done.
    """
    constants = import_module("ray._private.ray_constants")
    before = getattr(constants, _UV_SWITCH, False)
    setattr(constants, _UV_SWITCH, False)
    try:
        yield
    finally:
        setattr(constants, _UV_SWITCH, before)


@contextmanager
def connected(address: str) -> Iterator[Any]:
    """Join a cluster for the length of the block, and yield Ray. An earlier connection stays open.

    The connection is kept short because Ray ends a process whose cluster goes away, which may be a notebook.
    """
    with _LOCK:
        ours, ray = connect(address), library()
        try:
            yield ray
        finally:
            if ours:
                ray.shutdown()


def machines() -> dict[str, Node]:
    """Return the machines that are alive, by id."""
    return {node["NodeID"]: node for node in library().nodes() if node["Alive"]}


def was_stopped(node: Node) -> bool:
    """Tell whether a dead machine's raylet reported its own end, as on `ray stop`.

    If it did not, the machine may only be cut off.
    """
    return node.get("DeathReason") == _EXPECTED_TERMINATION


def failures() -> tuple[type[Exception], ...]:
    """Return the errors that a call to Ray's head raises when the head does not answer."""
    return library().exceptions.RayError, OSError, RuntimeError


def placed_on(machine: str) -> dict[str, Any]:
    """Return the Ray options that put a task or an actor on this machine, and reserve no CPU for it."""
    strategy = import_module("ray.util.scheduling_strategies").NodeAffinitySchedulingStrategy
    return {"num_cpus": 0, "scheduling_strategy": strategy(machine, soft=False)}


def check_protocol(callers: int) -> None:
    """Raise DeviceError unless this machine has its caller's protocol. A remote call begins with this."""
    if callers != PROTOCOL:
        raise DeviceError(
            f"This machine's tensorshare has protocol {PROTOCOL}, and the lab's has {callers}. "
            "Install the same version on each machine."
        )


def call_on(machine: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """Start a function on a machine without waiting, and return the call to pass to `answer`."""
    return library().remote(function).options(**placed_on(machine), max_retries=0).remote(*arguments)


def answer(call: Any, timeout_s: float | None = PATIENCE_S) -> Any:
    """Wait for a remote call, and return its result. With a timeout of None, wait without limit.

    Raises:
        InputError: The remote function raised it.
        DeviceError: The remote function failed in another way, or its machine did not answer.
    """
    errors = library().exceptions
    try:
        return library().get(call, timeout=timeout_s)
    except errors.RayError as error:
        if isinstance(cause := getattr(error, "cause", None), InputError | DeviceError):
            raise cause from None
        if not (isinstance(error, errors.RayTaskError) or getattr(error, "actor_init_failed", False)):
            raise DeviceError(f"A machine does not answer: {type(error).__name__}") from error
        last = str(error).strip().splitlines()[-1]
        raise DeviceError(f"A machine failed: {last} Each needs this version of tensorshare.") from error
