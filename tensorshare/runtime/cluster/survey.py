"""Which devices a cluster has, and who is using them."""

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from tensorshare.core.errors import DeviceError, InputError
from tensorshare.core.records import DeviceInfo, JobOnDevice, Occupancy
from tensorshare.runtime.cluster import connection, environment
from tensorshare.runtime.cluster.connection import Node
from tensorshare.runtime.cluster.lease import lease_s
from tensorshare.runtime.cluster.places import as_local, lab_key, node_folder
from tensorshare.runtime.hardware import occupancy
from tensorshare.runtime.hardware.discovery import find_devices, under_mps
from tensorshare.runtime.protocol import PROTOCOL

SLOW_CALL_S = 300.0


def find(address: str, shared: str | os.PathLike[str] | None, mps: bool = False) -> tuple[DeviceInfo, ...]:
    """Return a cluster's GPUs, which are under MPS if `mps` is set, or else a core of each machine.

    Raises:
        InputError: The address or the lease is not valid, or a machine cannot write to `shared`.
        DeviceError: The cluster or a machine does not answer, or lacks MPS, or none offers a device.
    """
    lease_s()  # A bad setting must be refused here, and not in the supervisor.
    folder = "" if shared is None else str(Path(shared).expanduser().absolute())
    with connection.connected(address) as ray:
        found = of_machines(connection.machines(), ray.get_runtime_context().gcs_address, folder, mps)
    if not found:
        raise DeviceError(f"No machine of the Ray cluster at {address} offers a GPU or a CPU.")
    return tuple([info for info in found if info.core is None] or found)


def of_machines(machines: Iterable[str], address: str, shared: str, mps: bool) -> list[DeviceInfo]:
    """Return the devices of those of these machines that are alive, with cluster-wide names and addresses.

    A machine gives as many GPUs as it offers to Ray, or else a core. This process must have joined already.
    """
    nodes, found = connection.machines(), []
    for node, infos in _ask([nodes[machine] for machine in machines if machine in nodes], _here, shared, mps):
        machine, label = node["NodeID"], _label(node)
        gpus = [info for info in infos if info.core is None][: int(node["Resources"].get("GPU", 0))]
        for info in gpus or [info for info in infos if info.core is not None]:
            named = replace(info, name=f"{info.name}@{label}", address=f"{info.address}@{machine}")
            found.append(replace(named, machine=machine, cluster=address, shared=shared))
    return sorted(found, key=lambda info: info.name.partition("@")[2])


def on_each(address: str, function: Callable[[], Any]) -> dict[str, Any]:
    """Call a function on each machine that offers a device. It may be as slow as a first import of torch.

    Returns:
        The results, by the label that ends the names of each machine's devices.
    """
    with connection.connected(address):
        answers = _ask(connection.machines().values(), function, timeout_s=SLOW_CALL_S)
        return {_label(node): answer for node, answer in answers}


def _ask(
    nodes: Iterable[Node],
    function: Callable[..., Any],
    *arguments: Any,
    timeout_s: float = connection.PATIENCE_S,
) -> list[tuple[Node, Any]]:
    """Call a function on those of these machines that offer a device, and return each with its answer."""
    offering, answers = [node for node in nodes if node["Resources"].keys() & {"CPU", "GPU"}], []
    calls = [connection.call_on(node["NodeID"], _run, PROTOCOL, function, *arguments) for node in offering]
    for node, call in zip(offering, calls, strict=True):
        try:
            answers.append((node, connection.answer(call, timeout_s)))
        except (DeviceError, InputError) as error:
            raise type(error)(f"On {_label(node)}: {error}") from error
    return answers


def _label(node: Node) -> str:
    return f"{node['NodeManagerHostname']}-{node['NodeID'][:4]}"


def _run(protocol: int, function: Callable[..., Any], *arguments: Any) -> Any:
    connection.check_protocol(protocol)
    environment.restore()  # Ray may hide the GPUs from a task that has asked for none.
    return function(*arguments)


def _here(shared: str, mps: bool) -> tuple[DeviceInfo, ...]:
    if shared and not os.access(shared, os.W_OK | os.X_OK):
        raise InputError(f"The shared folder {shared} is missing, or cannot be written to.")
    return under_mps(find_devices(None)) if mps else find_devices(None)


def read(
    infos: Sequence[DeviceInfo], lab: Path, running: Sequence[JobOnDevice], seconds: float
) -> list[Occupancy]:
    """Measure each device's occupancy over the next `seconds`. A machine that is silent gets only a note."""
    with connection.connected(infos[0].cluster):
        calls = {
            machine: connection.call_on(machine, _read, here, lab_key(lab), running, seconds)
            for machine in {info.machine for info in infos}
            for here in [[info for info in infos if info.machine == machine]]
        }
        found: dict[str, Occupancy] = {}
        for call in calls.values():
            with suppress(DeviceError):  # The other machines may still answer.
                found |= connection.answer(call, seconds + connection.PATIENCE_S)
    return [found.get(info.address, Occupancy(note="its machine does not answer")) for info in infos]


def _read(
    infos: list[DeviceInfo], key: str, running: Sequence[JobOnDevice], seconds: float
) -> dict[str, Occupancy]:
    local, folder = [as_local(info) for info in infos], node_folder(key, infos[0].machine)
    found = occupancy.read(local, folder, lambda: _jobs_on(running, infos[0].machine), seconds)
    return {info.address: each for info, each in zip(infos, found, strict=True)}


def available_mib(info: DeviceInfo, lab: Path, running: Sequence[JobOnDevice]) -> float | None:
    """Return the memory that other programs leave available on a device, or None if that is not known."""
    with connection.connected(info.cluster):
        mib: float | None = connection.answer(
            connection.call_on(info.machine, _available_mib, info, lab_key(lab), running)
        )
    return mib


def _available_mib(info: DeviceInfo, key: str, running: Sequence[JobOnDevice]) -> float | None:
    return occupancy.available_mib(
        as_local(info), node_folder(key, info.machine), _jobs_on(running, info.machine)
    )


def _jobs_on(running: Sequence[JobOnDevice], machine: str) -> list[JobOnDevice]:
    """Return the running jobs that are on this machine, with their local addresses."""
    here = [job for job in running if job.address.endswith(f"@{machine}")]
    return [replace(job, address=job.address.partition("@")[0]) for job in here]
