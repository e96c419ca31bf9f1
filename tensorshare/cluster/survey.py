"""Which devices a cluster has, and who is using them."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import psutil

from tensorshare.cluster import connection
from tensorshare.cluster.places import as_local, lab_key, node_folder
from tensorshare.core.errors import DeviceError, InputError
from tensorshare.core.records import DeviceInfo, Occupancy, Tenant
from tensorshare.devices import occupancy
from tensorshare.devices.discovery import find_devices


def find(address: str, shared: str | os.PathLike[str] | None) -> tuple[DeviceInfo, ...]:
    """Its GPUs, or if it has none, a core of each machine."""
    folder = "" if shared is None else str(Path(shared).expanduser().absolute())
    with connection.connected(address) as ray:
        found = of_machines(connection.machines(), ray.get_runtime_context().gcs_address, folder)
    if not found:
        raise DeviceError(f"No machine of the Ray cluster at {address} offers a GPU or a CPU.")
    return tuple([info for info in found if info.core is None] or found)


def of_machines(machines: Iterable[str], address: str, shared: str) -> list[DeviceInfo]:
    nodes, found = connection.machines(), []
    offering = [m for m in machines if m in nodes and nodes[m]["Resources"].keys() & {"CPU", "GPU"}]
    for machine, call in [(machine, connection.call_on(machine, _here, shared)) for machine in offering]:
        label = f"{nodes[machine]['NodeManagerHostname']}-{machine[:4]}"
        try:
            infos = connection.answer(call)
        except (DeviceError, InputError) as error:
            raise type(error)(f"On {label}: {error}") from error
        gpus = [info for info in infos if info.core is None][: int(nodes[machine]["Resources"].get("GPU", 0))]
        for info in gpus or [info for info in infos if info.core is not None]:
            named = replace(info, name=f"{info.name}@{label}", address=f"{info.address}@{machine}")
            found.append(replace(named, machine=machine, cluster=address, shared=shared))
    return sorted(found, key=lambda info: info.name.partition("@")[2])


def _here(shared: str) -> tuple[DeviceInfo, ...]:
    if shared and not os.access(shared, os.W_OK | os.X_OK):
        raise InputError(f"The shared folder {shared} is missing, or cannot be written to.")
    # Ray may hide the GPUs from a task that has asked for none. Its own process sees those that it offers.
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    if (visible := psutil.Process(os.getppid()).environ().get("CUDA_VISIBLE_DEVICES")) is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = visible
    return find_devices(None)


def read(
    infos: Sequence[DeviceInfo], lab: Path, running: Sequence[Tenant], seconds: float
) -> list[Occupancy]:
    with connection.connected(infos[0].cluster):
        calls = {
            machine: connection.call_on(machine, _read, here, lab_key(lab), running, seconds)
            for machine in {info.machine for info in infos}
            for here in [[info for info in infos if info.machine == machine]]
        }
        found: dict[str, Occupancy] = {}
        for call in calls.values():
            try:
                found |= connection.answer(call, seconds + connection.PATIENCE_S)
            except DeviceError:  # the others still answer
                continue
    return [found.get(info.address, Occupancy(note="its machine does not answer")) for info in infos]


def _read(
    infos: list[DeviceInfo], key: str, running: Sequence[Tenant], seconds: float
) -> dict[str, Occupancy]:
    local, folder = [as_local(info) for info in infos], node_folder(key, infos[0].machine)
    found = occupancy.read(local, folder, lambda: _tenants(running, infos[0].machine), seconds)
    return {info.address: each for info, each in zip(infos, found, strict=True)}


def room_mib(info: DeviceInfo, lab: Path, running: Sequence[Tenant]) -> float | None:
    with connection.connected(info.cluster):
        room: float | None = connection.answer(
            connection.call_on(info.machine, _room_mib, info, lab_key(lab), running)
        )
    return room


def _room_mib(info: DeviceInfo, key: str, running: Sequence[Tenant]) -> float | None:
    return occupancy.room_mib(as_local(info), node_folder(key, info.machine), _tenants(running, info.machine))


def _tenants(running: Sequence[Tenant], machine: str) -> list[Tenant]:
    here = [job for job in running if job.address.endswith(f"@{machine}")]
    return [replace(job, address=job.address.partition("@")[0]) for job in here]
