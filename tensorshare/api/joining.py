"""The settings with which jobs join a run that the lab already has."""

from dataclasses import replace

from tensorshare.api.submitting import Submission
from tensorshare.core.errors import InputError
from tensorshare.runtime.store import Store


def into(store: Store, number: int, given: Submission) -> Submission:
    """Return a submission into an earlier run, which keeps that run's settings."""
    run, wanted = (
        store.run(number),
        {"policy": "tensorshare", "max_jobs_per_device": None, "fail_fast": False},
    )
    for name, default in wanted.items():
        if getattr(given, name) not in (default, getattr(run, name)):
            raise InputError(
                f"Run {run.name or number} has {name}={getattr(run, name)!r}, which added jobs keep. "
                f"Leave {name} out, or start a run of another name."
            )
    if given.devices[0].mps and not run.devices[0].mps:
        raise InputError(f"Run {run.name or number} is not under MPS. Leave mps out, or start another run.")
    return replace(given, run=number, policy=run.policy, devices=run.devices, name=run.name)
