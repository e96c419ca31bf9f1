"""Public production traces, in the layout that `ts.simulate` takes. They include multi-worker jobs."""

import io
import tarfile
from typing import TYPE_CHECKING

from tensorshare.core.arguments import check_count
from tensorshare.core.errors import InputError
from tensorshare.datasets.sources import GAVEL, ITP

if TYPE_CHECKING:
    import pandas

PHILLY = ("b436b2", "ed69ec", "0e4a51")
ITP_CLUSTERS = 10


def philly(cluster: str = "b436b2") -> "pandas.DataFrame":
    """Return real arrivals and GPU counts from Microsoft's Philly cluster, with models chosen for Gavel.

    The trace is downloaded once, or read from the folder `TENSORSHARE_DATA`.

    Args:
        cluster: "b436b2", "ed69ec" or "0e4a51".

    Example:
        >>> trace = ts.datasets.philly("ed69ec")
        >>> ts.simulate(trace.head(50), ts.datasets.gavel())
    """
    from tensorshare.datasets.traces.reading import read_trace

    if cluster not in PHILLY:
        raise InputError(f"Unknown Philly trace {cluster!r}. Choose from: {', '.join(PHILLY)}.")
    trace = read_trace(GAVEL.fetch(f"{cluster}.trace"), "gavel")
    trace.attrs["origin"] = f"Philly trace {cluster}, as prepared by the authors of Gavel (MIT licence)"
    return trace


def itp(cluster: int | None = None) -> "pandas.DataFrame":
    """Return the jobs of Microsoft's ITP clusters as a trace. They have durations, but name no model.

    The trace is downloaded once, or read from the folder `TENSORSHARE_DATA`.

    Args:
        cluster: A cluster's number, from 1 to 10. The default merges all ten into one trace.

    Example:
        >>> trace = ts.datasets.itp(cluster=3)
    """
    import pandas

    from tensorshare.datasets.traces.reading import read_trace

    if cluster is not None:
        check_count(most=ITP_CLUSTERS, cluster=cluster)
    parts = []
    with tarfile.open(ITP.fetch("raw-traces.tar.gz")) as archive:
        for number in [int(cluster)] if cluster else range(1, ITP_CLUSTERS + 1):
            file = archive.extractfile(f"cluster{number:02}.csv")
            assert file
            parts.append(read_trace(io.TextIOWrapper(file, encoding="utf-8"), "itp"))
    trace = pandas.concat(parts).sort_values("arrival_s", kind="stable", ignore_index=True)
    which = f"cluster {cluster}" if cluster else "clusters"
    trace.attrs["origin"] = f"Microsoft's ITP {which} (MIT licence)"
    return trace
