"""The table of solo profiles that `Lab.profile` returns."""

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tensorshare.core.errors import InputError
from tensorshare.core.records import Profile, Rank
from tensorshare.core.table import Table

if TYPE_CHECKING:
    import pandas

_FIGURES = {
    "step_s": "float64",
    "step_std_s": "float64",
    "busy_share": "float64",
    "host_share": "float64",
    "peak_memory_mib": "float64",
    "workers": "Int64",
    "startup_s": "float64",
    "steps": "int64",
    "workload": "str",
    "note": "str",
    "comm_share": "float64",
}
_WORTH_SAVING = 0.05  # A smaller share of a step is no reason to edit a script.


class Profiles(Table):
    """How jobs run alone, with a row for each job on each kind of device.

    Example:
        >>> profiles = lab.profile(jobs)
        >>> profiles.to_frame()[["name", "step_s", "busy_share"]]
    """

    def __init__(self, profiles: Sequence[tuple[str, Profile]], notes: Sequence[str] = ()) -> None:
        self._profiles = profiles
        kinds = list(dict.fromkeys(profile.device_kind for _, profile in profiles))
        rows = [
            {"name": name, "device": p.device_kind} | {figure: getattr(p, figure) for figure in _FIGURES}
            for name, p in profiles
        ]
        shown = ["name", "step_s", "step_std_s", "busy_share", "peak_memory_mib", "workers", "startup_s"]
        shown += ["comm_share"] * any(profile.ranks for _, profile in profiles)
        noted = defaultdict(list)
        for name, profile in profiles:
            if profile.note:
                noted[profile.note].append(name)
            if profile.scheduling_saves:
                noted[_about_the_network(profile, *profile.scheduling_saves)].append(name)
        super().__init__(
            f"Each job alone, measured on {' and '.join(kinds)}" if kinds else "No profiles",
            {"name": "str", "device": "str", **_FIGURES},
            rows,
            [*shown, "device"] if len(kinds) > 1 else shown,
            [*(f"{', '.join(names)}: {note}." for note, names in noted.items()), *notes],
        )

    def ranks(self) -> "pandas.DataFrame":
        """Return a row for each rank of each multi-worker job.

        A rank's `comm_share` includes the time that it waits for the other ranks.

        Example:
            >>> lab.profile(jobs).ranks()
        """
        rows = [
            {"name": name, "device": profile.device_kind, "rank": at, **rank._asdict()}
            for name, profile in self._profiles
            for at, rank in enumerate(profile.ranks)
        ]
        columns = {"name": "str", "device": "str", "rank": "int64"} | dict.fromkeys(Rank._fields, "float64")
        return Table("", columns, rows).to_frame()

    def utilisation(self) -> "pandas.DataFrame":
        """Return each job's busy share over time.

        `time_s` counts from the job's launch, so its first step is at its profile's `startup_s`.

        Example:
            >>> lab.profile(jobs).utilisation().groupby("name").busy_share.max()
        """
        rows = [
            {"name": name, "device": profile.device_kind, "time_s": time_s, "busy_share": share}
            for name, profile in self._profiles
            for time_s, share in profile.utilisation
        ]
        columns = {"name": "str", "device": "str", "time_s": "float64", "busy_share": "float64"}
        return Table("", columns, rows).to_frame()

    def series(self) -> "pandas.DataFrame":
        """Return utilisation in percent, with a column for each job, as `ts.pack` takes it.

        Each column starts at its job's first step. Shorter ones repeat to the length of the longest.

        Raises:
            InputError: The profiles are from several kinds of device, or one has no utilisation.

        Example:
            >>> ts.pack(lab.profile(jobs).series())
        """
        import numpy as np
        import pandas

        if len(kinds := {profile.device_kind for _, profile in self._profiles}) > 1:
            raise InputError(
                f"These profiles are from {' and '.join(sorted(kinds))}. Use a lab with one kind of device."
            )
        traces = {}
        for name, profile in self._profiles:
            stepping = [point for point in profile.utilisation if point[0] >= (profile.startup_s or 0.0)]
            if not stepping:
                why = f": {profile.note}" if profile.note else ""
                raise InputError(f"The profile of {name!r} has no utilisation{why}.")
            times, shares = np.array(stepping).T
            traces[name] = times - times[0], 100 * shares
        gaps = [gap for times, _ in traces.values() for gap in np.diff(times) if gap > 0]
        step_s = float(np.median(gaps)) if gaps else 1.0
        lengths = {name: round(times[-1] / step_s) + 1 for name, (times, _) in traces.items()}
        ticks = np.arange(max(lengths.values(), default=0))
        columns = {name: np.interp(ticks % lengths[name] * step_s, *trace) for name, trace in traces.items()}
        return pandas.DataFrame(columns, pandas.Index(ticks * step_s, name="time_s"))


def _about_the_network(profile: Profile, least: float, most: float) -> str:
    waits = f"{profile.comm_share:.0%} of a step waits for the network"
    if most < _WORTH_SAVING:
        return f"{waits}, and ts.schedule_gradients would save little"
    share = " to ".join(dict.fromkeys([f"{least:.0%}", f"{most:.0%}"]))
    return f"{waits}. ts.schedule_gradients would save an estimated {share} of a step"
