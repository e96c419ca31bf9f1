"""The ways in which a script prints a number."""

import re
from contextlib import suppress

from tensorshare.hook._tensorshare_metrics import MOST_CHARACTERS

# This matches a whole number in any of the ways in which one is printed, but no part of a date, time or list.
NUMBER = (
    r"(?>(?:(?<![^\W_])[-+\u2212])?"
    r"(?:(?:(?<!\d,)[1-9]\d{0,2}(?:,\d{3})+(?!,?\d)|\d+)(?:\.\d+|\.(?=[eE][-+]?\d))?|\.\d+)(?:[eE][-+]?\d+)?"
    r"|[-+\u2212]?(?<![A-Za-z])(?i:nan|inf(?:inity)?)(?![A-Za-z]))(?![-.:]\d)"
)
# A number may be printed in quotes or as a library's scalar, as in "tensor(0.5)" and "np.float32(0.5)".
CALL = r"(?:tensor|tf\.Tensor|[Aa]rray|np\.\w+)\("
OPENING = rf"""(?:{CALL}|['"])?"""
# A wide group such as `(\S+)` also catches what follows a number, as in "0.5]" and "0.5,lr=0.1".
_NUMBER_AND_MORE = re.compile(rf"""{OPENING}({NUMBER})[.,;:%|)\]}}'"]*(?:(?<=[,;|])[A-Za-z].*)?""")


def number(text: str) -> float:
    """Return the value of a match of `NUMBER`."""
    try:
        return int(text) if text.isdigit() and len(text) < 20 else float(text)
    except ValueError:
        return number(text.replace(",", "").replace("\N{MINUS SIGN}", "-"))


def number_or_text(text: str) -> float | str:
    """Return printed text as a number if it is one. Punctuation around it is not part of it."""
    found = _NUMBER_AND_MORE.fullmatch(text)
    plain = found[1].replace(",", "").replace("\N{MINUS SIGN}", "-") if found else text
    for convert in (int, float):
        with suppress(ValueError):
            return convert(plain)
    return text[:MOST_CHARACTERS]
