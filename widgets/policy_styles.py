"""The colour, marker and dash of each policy, which are the same in every chart."""

from collections.abc import Sequence
from typing import Any

import altair as alt

from tensorshare.widgets.drawing import BLUE, ORANGE

_SHAPES = [
    *(
        "circle",
        "square",
        "diamond",
        "triangle-up",
        "triangle-down",
        "cross",
        "triangle-right",
        "triangle-left",
    ),
    "M0,-1L.25,-.3L1,-.3L.4,.15L.6,.9L0,.45L-.6,.9L-.4,.15L-1,-.3L-.25,-.3Z",  # This is a star.
    "M-.9,-.9H.9L-.9,.9H.9Z",  # This is an hourglass.
    "M-1,-.3H1V.3H-1Z",  # This is a flat bar.
    "M-.3,-1H.3V1H-.3Z",  # This is an upright bar.
    "M-1,-.6L-.6,-1L1,.6L.6,1ZM.6,-1L1,-.6L-.6,1L-1,.6Z",  # This is an X.
    "M-.9,-.9V.9L.9,-.9V.9Z",  # This is a bow tie.
    "M-1,.5A1,1 0 0 1 1,.5Z",  # This is a dome.
    "M-.9,-.9H.9V-.3H.3V.9H-.3V-.3H-.9Z",  # This is a T.
    "M-.9,-.9H-.3V.3H.9V.9H-.9Z",  # This is an L.
    "M-1,-.5A1,1 0 0 0 1,-.5Z",  # This is a bowl.
]
_COLOURS = {
    "tensorshare": BLUE,
    "dedicated": "#8c8c8c",
    "blind": ORANGE,
    "oracle": "#009e73",
    "shortest-first": "#8fd0f5",
    "reactive": "#cc79a7",
    "paper": "#b8a000",
    "lucid": "#9a62b8",
    "fine-grained": "#17becf",
    "themis": "#d62728",
    "least-attained": "#a5705f",
    "shortest-remaining": "#86c440",
    "gpucolo": "#5b6ee1",
    "corrgpu": "#f5b041",
    "kube-knots": "#2e8b8b",
}
_SPARE_COLOURS = ["#e0218a", "#6b8e23", "#b09cf0"]  # Users' own policies take these in turn.
_DASHES = [[1, 0], [6, 3], [2, 2], [8, 3, 2, 3], [12, 4], [2, 5]]


def policy_scales(labels: Sequence[str], policies: Sequence[str]) -> dict[str, Any]:
    """Return the scales for "color", "shape" and "strokeDash", given each label's policy.

    Labels of one policy share its colour and marker, and differ in their dashes.
    """
    order = list(dict.fromkeys([*_COLOURS, *policies]))
    spare = [order.index(policy) - len(_COLOURS) for policy in policies]
    ranges: dict[str, list[Any]] = {
        "color": [
            _COLOURS.get(policy) or _SPARE_COLOURS[at % len(_SPARE_COLOURS)]
            for policy, at in zip(policies, spare, strict=True)
        ],
        "shape": [_SHAPES[order.index(policy) % len(_SHAPES)] for policy in policies],
        "strokeDash": [
            _DASHES[(order.index(policy) + policies[:at].count(policy)) % len(_DASHES)]
            for at, policy in enumerate(policies)
        ],
    }
    return {channel: alt.Scale(domain=list(labels), range=values) for channel, values in ranges.items()}
