"""The errors that tensorshare raises on purpose."""


class TensorShareError(Exception):
    """The base of all of them."""


class InputError(TensorShareError, ValueError):
    """An argument cannot be used. Nothing was started or stored."""


class DeviceError(TensorShareError, ValueError):
    """A device does not exist, or has stopped answering."""


class DataError(TensorShareError, OSError):
    """A public dataset cannot be fetched, or is not the file that its checksum names."""


class PolicyError(TensorShareError, RuntimeError):
    """A user's policy raised an error, or made a plan that cannot be carried out."""


class JobFailed(TensorShareError, RuntimeError):
    """A job failed while it was being profiled or timed. The message ends with its last output."""
