"""What the scheduler asks of a predictor, and what it tells one. `prediction/` has the real one."""

from collections.abc import Sequence
from typing import Protocol

from tensorshare.core.records import CoRun, Estimate, GroupRun, OomPair, Peak, Profile


class Predictor(Protocol):
    """The source of a policy's profiles and slowdown estimates.

    Attributes:
        oom_pairs: The known OOM pairs, each as a device kind and two workloads that ran out of memory on it.
    """

    oom_pairs: set[tuple[str, str, str]]

    def profile(self, device_kind: str, workload: str) -> Profile | None:
        """Return a workload's profile on this kind of device, or None if it has none."""

    def predict(self, device_kind: str, pairs: Sequence[tuple[str, str]]) -> list[Estimate]:
        """Return, for each pair of a workload and its partner, the workload's estimated slowdown."""

    def predict_group(self, device_kind: str, workload: str, partners: tuple[str, ...]) -> Estimate:
        """Return a workload's estimated slowdown beside all of `partners`, which are in sorted order."""

    def timed_size(self, device_kind: str, workload: str) -> int:
        """Return the size of the largest group in which a workload has been timed. Alone counts as 1."""

    def ran_out(self, device_kind: str, workloads: Sequence[str]) -> bool:
        """Tell whether a job has run out of memory in a group of three or more of these workloads."""


class LearningPredictor(Predictor, Protocol):
    """A predictor that the engine can tell what it has measured."""

    def add(self, record: Profile | CoRun | Peak | OomPair) -> None:
        """Take note of a new measurement."""

    def add_group_run(self, run: GroupRun) -> GroupRun:
        """Take note of a timing in a group, and return all that is now known of that group."""

    def retime(self, device_kind: str, workload: str, step_s: float, seconds: float) -> None:
        """Correct a profile with a step time that was measured over `seconds` alone."""
