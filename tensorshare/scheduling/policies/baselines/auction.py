"""The partial-allocation auction by which the "themis" policy divides devices among owners."""

import math
from collections.abc import Mapping, Sequence

# A bid has a positive value for each number of devices that the bidder can use, and for 0.
Bid = Mapping[int, float]
# Such a table has the highest sum of the logarithms of values, indexed by the number of devices.
_Best = list[float]


def auction(bids: Sequence[Bid], devices: int) -> tuple[list[int], list[float]]:
    """Return the number of devices that each bidder wins, and the fraction of them that it keeps.

    The allocation has the largest product of values. A bidder's fraction is the product of the others'
    values, over what that product would be with the bidder absent.
    """
    if sum(wanted := [max(bid, key=bid.__getitem__) for bid in bids]) <= devices:
        return wanted, [1.0] * len(bids)
    logs = [{count: math.log(value) for count, value in bid.items() if count <= devices} for bid in bids]
    before, after = _best(logs, devices), _best(logs[::-1], devices)[::-1]
    counts, fractions, left = [], [], devices
    for at, values in enumerate(logs):
        count = max((n for n in values if n <= left), key=lambda n: (values[n] + after[at + 1][left - n], n))
        left -= count
        counts.append(count)
        absent = max(map(sum, zip(before[at], reversed(after[at + 1]), strict=True))) if count else None
        fractions.append(1.0 if absent is None else min(1.0, math.exp(after[0][-1] - values[count] - absent)))
    return counts, fractions


def _best(logs: Sequence[Mapping[int, float]], devices: int) -> list[_Best]:
    """Return a table of the best sums for the first 0, 1, 2 and so on of the bidders."""
    tables = [[0.0] * (devices + 1)]
    for values in logs:
        last = tables[-1]
        table = [total + values[0] for total in last]
        for count, value in values.items():
            if count:
                table[count:] = map(max, table[count:], [total + value for total in last])
        tables.append(table)
    return tables
