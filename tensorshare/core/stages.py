"""A job's place in a list of commands whose lines wait for each other."""

from typing import NamedTuple


class Stage(NamedTuple):
    """Where a job stands between the barriers of its list, such as `wait`.

    It names no other job. So its size does not grow with the list, and jobs may be renamed or left out.

    Attributes:
        source: A key for the list. Jobs of different lists do not wait for each other.
        number: How many barriers come before the job.
        until: The first number whose jobs wait for this job to end, or None if no job does.
    """

    source: str
    number: int
    until: int | None

    def precedes(self, other: "Stage | None") -> bool:
        """Tell whether a job of this stage must end before a job of the other starts."""
        if other is None or self.until is None:
            return False
        return self.source == other.source and self.until <= other.number
