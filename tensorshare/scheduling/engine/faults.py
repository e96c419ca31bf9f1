"""Keeps track of the devices that do not answer."""

OUT_OF_SERVICE_S = 30.0


class Faults:
    """The devices that have a fault.

    A faulty device takes no job, and is asked again at every poll. It is back as soon as it answers.
    """

    def __init__(self) -> None:
        self._since: dict[str, float] = {}
        # By address, this has the error of each device that has stayed faulty for `OUT_OF_SERVICE_S`.
        self.out_of_service: dict[str, str] = {}

    def hold(self, address: str, error: str, now: float) -> str:
        """Take note of a device's latest error, or of none. Return why no job may start on it, if so."""
        if not error:
            if self._since.pop(address, None) is not None:
                self.out_of_service.pop(address, None)
            return ""
        if now < self._since.setdefault(address, now) + OUT_OF_SERVICE_S:
            return f"it has a fault, which may pass: {error.rstrip('.')}"
        self.out_of_service[address] = error
        return f"it is out of service until this fault passes: {error.rstrip('.')}"
