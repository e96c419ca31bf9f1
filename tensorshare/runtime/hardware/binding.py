"""Binds a job's processes to its devices, by variables and CPU cores, and numbers them as torchrun would."""

import socket
from collections.abc import Mapping

from tensorshare.core.device import RankAssignment
from tensorshare.core.records import DeviceInfo
from tensorshare.hook._tensorshare_files import CORES_VARIABLE, ROLE_VARIABLE
from tensorshare.runtime.keeper.folder import Launch, Rank
from tensorshare.runtime.mps.daemon import may_attach


def ranks_of(
    launch: Launch,
    info: DeviceInfo,
    assignment: RankAssignment | None,
    defaults: Mapping[str, str],
    overrides: Mapping[str, str],
) -> list[Rank]:
    """Return the variables and the CPU cores of each process that a keeper is to start.

    Args:
        info: The job's first device on this machine.
        defaults: The device's variables that the job gets unless it sets them itself.
        overrides: Those that replace the job's own.
    """
    port = str(free_port())  # Otherwise two torchrun jobs would both want port 29500.
    meeting = {"MASTER_PORT": port, "PET_MASTER_PORT": port}
    if assignment:
        meeting["MASTER_ADDR"] = "127.0.0.1"
    shared = {name: value for name, value in {**defaults, **meeting}.items() if name not in launch.env}
    env = {**launch.env, **shared, **overrides}
    # A device has a default order only if its index is unambiguous. An MPS daemon renumbers the cards.
    unambiguous = defaults.get("CUDA_DEVICE_ORDER") == env.get("CUDA_DEVICE_ORDER", "")
    as_numbers = launch.device_as_number or (unambiguous and not may_attach(env))
    here = assignment.here if assignment else [info]
    cores = [each.core for each in here if each.core is not None]
    if as_numbers and all(each.index is not None for each in here):
        cards = [str(each.index) for each in here]
        shared["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
    else:
        cards = [] if cores else [each.address for each in here]
    shared |= {**overrides, "CUDA_VISIBLE_DEVICES": ",".join(cards)}
    if assignment is None:
        return [(shared, cores)]
    shared[CORES_VARIABLE] = ",".join(map(str, cores))
    machines = list(dict.fromkeys(each.machine for each in assignment.devices))
    machine = machines.index(info.machine)
    if launch.spawns:  # The command starts its own ranks.
        layout = _text(PET_NPROC_PER_NODE=len(here), PET_NNODES=len(machines), PET_NODE_RANK=machine)
        return [(shared | layout | {ROLE_VARIABLE: "launcher"}, cores)]
    shared |= _text(WORLD_SIZE=len(assignment.devices), LOCAL_WORLD_SIZE=len(here))
    shared |= _text(GROUP_RANK=machine, NODE_RANK=machine) | {ROLE_VARIABLE: "rank"}
    return [
        (shared | _text(RANK=assignment.rank + at, LOCAL_RANK=at), cores[at : at + 1])
        for at in range(len(here))
    ]


def free_port() -> int:
    """Return a TCP port that is free on this machine at the moment. It is not reserved."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def _text(**variables: int) -> dict[str, str]:
    return {name: str(value) for name, value in variables.items()}
