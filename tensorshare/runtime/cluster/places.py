"""Where a lab's things are on a cluster's machines."""

import secrets
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import platformdirs

from tensorshare.core.records import DeviceInfo


def lab_key(lab: Path) -> str:
    """Random, since a lab that is made anew in the same folder gives out the same job ids."""
    with suppress(FileExistsError), (lab / "cluster.key").open("x") as file:
        file.write(secrets.token_hex(6))
    return (lab / "cluster.key").read_text()


def node_folder(key: str, machine: str) -> Path:
    """Called on that machine."""
    folder = platformdirs.user_data_path("tensorshare") / "nodes" / f"{key}-{machine[:8]}"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


def as_local(info: DeviceInfo) -> DeviceInfo:
    return replace(info, address=info.local_address, cluster="")
