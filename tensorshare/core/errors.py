"""The errors that tensorshare raises on purpose."""


class TensorShareError(Exception):
    """The base of all of them."""


class InputError(TensorShareError, ValueError):
    """An argument cannot be used. Nothing was started or stored."""


class DeviceError(TensorShareError, ValueError):
    """A device does not exist, or has stopped answering."""


class JobFailed(TensorShareError, RuntimeError):
    """A job failed while it was being profiled. The message ends with its last output."""
