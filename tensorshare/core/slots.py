"""The slots in a job that stand for folders: `{out}`, `{parent}` and `{best}`."""

import re

from tensorshare.hook._tensorshare_files import BEST_MARK, OUT_MARK, PARENT_MARK

# The best job may be chosen as in `{best:val_acc}` or `{best:score:max}`. `${out}` is left to the shell.
SLOT = re.compile(
    r"(?<!\$)\{(?P<key>out|parent|best(?::(?P<metric>[^\W\d][^{}:]*)(?::(?P<mode>max|min))?)?)\}"
)


def mark_of(key: str) -> str:
    """Return the mark that takes the place of a slot until its folder is known."""
    return {"out": OUT_MARK, "parent": PARENT_MARK}.get(key, BEST_MARK)
