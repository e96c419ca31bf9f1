"""The methods of `Run` that give what its jobs produced."""

from tensorshare.runtime.store import Store


class ResultMethods:
    """The part of `Run` that reads return values, metrics and output folders."""

    _store: Store
    id: int
