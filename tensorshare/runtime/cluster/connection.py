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

PATIENCE_S = 60.0  # with a machine that is alive
_EXPECTED_TERMINATION = 1  # This is Ray's NodeDeathInfo.Reason for a raylet that has shut itself down.
_LOCK = threading.RLock()

Node = dict[str, Any]  # Ray's record of a machine


def library() -> Any:
    try:
        return import_module("ray")
    except ImportError as error:
        raise DeviceError("A cluster needs Ray. Install tensorshare with its [ray] extra.") from error


def connect(address: str, **options: Any) -> bool:
    """True unless this process had joined the cluster already."""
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
        if address != "auto":  # Ray would keep trying for minutes
            host, _, port = address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), 5).close()
        ray.init(
            address, namespace="tensorshare", log_to_driver=False, logging_level=logging.ERROR, **options
        )
    except (OSError, OverflowError, RuntimeError, ValueError) as error:
        raise DeviceError(f"Cannot join the Ray cluster at {address}: {error}") from error
    return True


@contextmanager
def connected(address: str) -> Iterator[Any]:
    """Only for so long: Ray ends a process whose cluster goes away, and that may be a notebook."""
    with _LOCK:
        ours, ray = connect(address), library()
        try:
            yield ray
        finally:
            if ours:
                ray.shutdown()


def machines() -> dict[str, Node]:
    """Those that are alive, by id."""
    return {node["NodeID"]: node for node in library().nodes() if node["Alive"]}


def was_stopped(node: Node) -> bool:
    """Whether the raylet reported its own end, as on `ray stop`. Otherwise it may only be cut off."""
    return node.get("DeathReason") == _EXPECTED_TERMINATION


def failures() -> tuple[type[Exception], ...]:
    """What a call to Ray's head raises when the head does not answer."""
    return library().exceptions.RayError, OSError, RuntimeError


def placed_on(machine: str) -> dict[str, Any]:
    strategy = import_module("ray.util.scheduling_strategies").NodeAffinitySchedulingStrategy
    return {"num_cpus": 0, "scheduling_strategy": strategy(machine, soft=False)}


def call_on(machine: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """Returns at once, with what `answer` takes."""
    return library().remote(function).options(**placed_on(machine), max_retries=0).remote(*arguments)


def answer(call: Any, timeout_s: float | None = PATIENCE_S) -> Any:
    errors = library().exceptions
    try:
        return library().get(call, timeout=timeout_s)
    except errors.RayTaskError as error:
        if isinstance(error.cause, InputError | DeviceError):
            raise error.cause from None
        last = str(error).strip().splitlines()[-1]
        raise DeviceError(f"A machine failed: {last} Each needs this version of tensorshare.") from error
    except errors.RayError as error:
        raise DeviceError(f"A machine does not answer: {type(error).__name__}") from error
