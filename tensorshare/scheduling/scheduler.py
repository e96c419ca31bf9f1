"""Assembles the scheduler that ships. The supervisor, the forecast and the simulator all run this one."""

from collections.abc import Mapping

from tensorshare.core.predictor import LearningPredictor
from tensorshare.core.records import Refusal
from tensorshare.core.scheduling import Policy
from tensorshare.scheduling.engine import Engine
from tensorshare.scheduling.policies import POLICIES
from tensorshare.scheduling.policies.beside_services import BesideServices
from tensorshare.scheduling.policies.by_run import ByRun


class Scheduler:
    """An engine that has every built-in policy. Each job is placed by the one that its `policy` names.

    Args:
        more_policies: Further policies by name, such as a user's own.
    """

    def __init__(
        self,
        predictor: LearningPredictor,
        more_policies: Mapping[str, Policy] | None = None,
    ) -> None:
        self.by_run = ByRun({name: make() for name, make in POLICIES.items()})
        self.by_run.policies |= more_policies or {}
        self._services = BesideServices(self.by_run)
        self.engine = Engine(self._services, predictor)

    @property
    def holds(self) -> dict[str, str]:
        """The reason why each device, by address, takes no waiting job for now despite a free slot."""
        return self._services.refusals | self.engine.holds

    def refusals(self) -> list[tuple[int, str, Refusal]]:
        """List the job's id, the device's address and the refusal, for each recorded one that still stands.

        The address is empty where a job was passed over for all devices.
        """
        engine, found = self.engine, []
        for address, refusals in engine.refusals.items():
            for job, refusal in refusals.items() if not address or engine.has_jobs(address) else ():
                if engine.waiting.get(job) or (job in engine.running and engine.running[job].put_back):
                    found.append((job, address, refusal))
        return found
