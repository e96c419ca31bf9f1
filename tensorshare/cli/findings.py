"""The record of what one of the doctor's checks has found."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    """The result of one check, which prints as a line of the doctor's output.

    Attributes:
        check: The name of what was checked.
        detail: What the check saw.
        fix: Advice that is printed on a second line, or an empty string.
    """

    check: str
    state: Literal["ok", "warning", "fault"]
    detail: str
    fix: str = ""

    def __str__(self) -> str:
        return f"{self.state:8}{self.check}: {self.detail}" + (f"\n{'':8}{self.fix}" if self.fix else "")
