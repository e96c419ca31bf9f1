"""The names by which Ray knows a device's actor and its messages, in every release."""

from tensorshare.runtime.cluster.actor import DesiredState as Wish
from tensorshare.runtime.cluster.actor import DeviceActor as Station
from tensorshare.runtime.cluster.actor import Reply

__all__ = ["Reply", "Station", "Wish"]
