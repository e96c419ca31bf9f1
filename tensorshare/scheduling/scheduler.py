"""Assembles the scheduler that ships. The supervisor, the forecast and the simulator all run this one."""

from collections.abc import Mapping

from tensorshare.core.scheduling import MAX_JOBS_PER_DEVICE, LearningPredictor, Policy
from tensorshare.scheduling.engine import Engine
from tensorshare.scheduling.policies import POLICIES
from tensorshare.scheduling.policies.beside_services import BesideServices
from tensorshare.scheduling.policies.by_run import ByRun


class Scheduler:
    """An engine that has every built-in policy. Each job is placed by the one that its `policy` names.

    Args:
        more_policies: Further policies by name, such as a user's own.
        max_jobs_per_device: The size limit of a group.
    """

    def __init__(
        self,
        predictor: LearningPredictor,
        more_policies: Mapping[str, Policy] | None = None,
        max_jobs_per_device: int = MAX_JOBS_PER_DEVICE,
    ) -> None:
        self.by_run = ByRun({name: make() for name, make in POLICIES.items()})
        self.by_run.policies |= more_policies or {}
        self._services = BesideServices(self.by_run)
        self.engine = Engine(self._services, predictor, max_jobs_per_device)

    @property
    def holds(self) -> dict[str, str]:
        """The reason why each device, by address, takes no waiting job for now despite a free slot."""
        return self._services.refusals | self.engine.holds
