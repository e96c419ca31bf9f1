"""What one of the doctor's checks has found."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    check: str
    state: Literal["ok", "warning", "fault"]
    detail: str
    fix: str = ""

    def __str__(self) -> str:
        return f"{self.state:8}{self.check}: {self.detail}" + (f"\n{'':8}{self.fix}" if self.fix else "")
