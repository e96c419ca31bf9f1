"""The variables that tell a job's processes on one machine who they are, as torchrun would."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tensorshare.hook._tensorshare_hook import CORES_VARIABLE, ROLE_VARIABLE

if TYPE_CHECKING:  # Keepers import this module, and must stay small.
    from tensorshare.core.device import RankAssignment


def described(assignment: "RankAssignment") -> dict[str, Any]:
    """Describe a rank assignment as JSON data, which a job's first device on a machine gives its keeper."""
    machines = list(dict.fromkeys(info.machine for info in assignment.devices))
    return {
        "workers": len(assignment.devices),
        "first": assignment.rank,
        "machines": len(machines),
        "machine": machines.index(assignment.devices[assignment.rank].machine),
        "addresses": [info.address for info in assignment.here],
        "indices": [info.index for info in assignment.here],
        "cores": [info.core for info in assignment.here if info.core is not None],
    }


def processes(
    assignment: Mapping[str, Any], spawns: bool, as_numbers: bool
) -> list[tuple[dict[str, str], list[int]]]:
    """Return the variables and the CPU cores of each process that a keeper is to start.

    Args:
        assignment: The rank assignment, as `described` returns it.
        spawns: Whether the command starts its own ranks. There is then one process, not one for each rank.
        as_numbers: Whether to name cards by their indices rather than their UUIDs, if all have one.
    """
    count, cores = len(assignment["addresses"]), assignment["cores"]
    numbered = as_numbers and None not in assignment["indices"]
    shared = {
        CORES_VARIABLE: ",".join(map(str, cores)),
        "CUDA_VISIBLE_DEVICES": ""
        if cores
        else ",".join(map(str, assignment["indices" if numbered else "addresses"])),
    }
    if spawns:
        layout = {
            "PET_NPROC_PER_NODE": count,
            "PET_NNODES": assignment["machines"],
            "PET_NODE_RANK": assignment["machine"],
        }
        return [(shared | _text(layout) | {ROLE_VARIABLE: "launcher"}, cores)]
    sizes = {
        "WORLD_SIZE": assignment["workers"],
        "LOCAL_WORLD_SIZE": count,
        "GROUP_RANK": assignment["machine"],
        "NODE_RANK": assignment["machine"],
        ROLE_VARIABLE: "rank",
    }
    return [
        (shared | _text(sizes | {"RANK": assignment["first"] + at, "LOCAL_RANK": at}), cores[at : at + 1])
        for at in range(count)
    ]


def _text(variables: Mapping[str, object]) -> dict[str, str]:
    return {name: str(value) for name, value in variables.items()}
