"""The names under which these types are pickled for a Ray actor, in every release."""

from tensorshare.runtime.keeper.folder import Launch, Stop

__all__ = ["Launch", "Stop"]
