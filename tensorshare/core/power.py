"""The one power model behind every figure of energy that was not measured."""

from typing import Any, NamedTuple

from tensorshare.core.arguments import is_number
from tensorshare.core.errors import InputError


class Power(NamedTuple):
    """A device's power draw, as a straight line from idle to busy. A device with no job counts as off.

    Attributes:
        idle_w: The watts that an idle device draws. The default is an assumption.
        busy_w: The watts that a busy device draws. The default is the rating of an A100 SXM.
    """

    idle_w: float = 60.0
    busy_w: float = 400.0

    def kwh(self, held_s: float, busy_s: float) -> float:
        """Return the energy of devices that had jobs for `held_s` in all, and worked for `busy_s` of that."""
        return (self.idle_w * held_s + (self.busy_w - self.idle_w) * busy_s) / 3.6e6

    def __str__(self) -> str:
        return f"a device in use draws {self.idle_w:g} W idle, rising in a line to {self.busy_w:g} W"


def power_of(power_w: Any) -> Power:
    """Return the model for a user's pair of idle and busy watts. Raise `InputError` for anything else."""
    both = list(power_w) if isinstance(power_w, tuple | list) else []
    if len(both) != 2 or not all(map(is_number, both)) or not 0 <= both[0] <= both[1] < float("inf"):
        raise InputError(f"power_w must be watts when idle and when busy, as in (60, 400), not {power_w!r}.")
    return Power(*map(float, both))
