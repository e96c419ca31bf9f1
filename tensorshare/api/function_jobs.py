"""Makes the jobs that call one function, for a sweep, an executor, a search or a Hydra multirun."""

from collections.abc import Mapping
from typing import Any

from tensorshare.core.errors import InputError
from tensorshare.core.functions import Call, Function
from tensorshare.core.job import Job


def template_of(options: Mapping[str, Any], taker: str) -> Job:
    """Return a job that has these options, in order to check them. `taker` names who was given them."""
    try:
        return Job("template", **{"name": taker, **options})
    except TypeError as error:
        raise InputError(f"{taker} takes the arguments of ts.Job: {error}.") from None


class FunctionJobs:
    """The jobs of one function. They have one family and one owner, and are siblings if their work agrees.

    Args:
        options: The user's arguments for every `Job`.

    Attributes:
        prefix: The start of a numbered job's name, which is the user's `name` or else the function's.
    """

    def __init__(self, function: Function, options: Mapping[str, Any]) -> None:
        self.function, self.prefix = function, options.get("name") or function.name
        self._key = Job(function.identity, **options).profile_key
        self._options: dict[str, Any] = {
            **options,
            "family": options.get("family") or function.name,
            "owner": options.get("owner") or self.prefix,
        }

    def job(
        self, call: Call, name: str, work: Mapping[str, Any], parameters: Mapping[str, Any] | None
    ) -> Job:
        """Return the job for a call.

        Args:
            work: The settings that change the job's speed or memory, and so go into its profile's key.
            parameters: What `run.results()` lists after the user's own, or None for the call's arguments.
        """
        fingerprint = self.function.fingerprint
        words = [f"{key}={v if isinstance(v, int | float) else fingerprint(v)}" for key, v in work.items()]
        own: dict[str, Any] = {"name": name, "workload": " ".join([self._key, *words])}
        if parameters is not None:
            own["parameters"] = {**(self._options.get("parameters") or {}), **parameters}
        return Job(call, **self._options | own)
