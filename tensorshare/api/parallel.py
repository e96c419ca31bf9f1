"""The simulation of one scenario under many settings: in turn, on several cores, or on a Ray cluster."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tensorshare.core.errors import TensorShareError
from tensorshare.runtime.cluster import connection
from tensorshare.simulation.result import Simulation
from tensorshare.simulation.scenario import Scenario

Setting = tuple[Any, ...]  # A setting holds the policy, the number of devices, the limit and the seed.


def play_all(
    scenario: Scenario,
    settings: Sequence[Setting],
    processes: int,
    cluster: str | None,
    on_end: Callable[[], object],
) -> list[Simulation]:
    """Simulate the scenario under each setting, and return the results in the same order.

    `on_end` is called once for each simulated job. In parallel, the calls come as each result arrives.
    """
    if processes == 1 and cluster is None:
        return [
            scenario.play(policy, devices, limit, seed, on_end) for policy, devices, limit, seed in settings
        ]
    results = []
    for result in (
        _on_cores(scenario, settings, processes) if cluster is None else _on_ray(scenario, settings, cluster)
    ):
        results.append(result)
        for _ in range(len(scenario)):
            on_end()
    return results


def _play(scenario: Scenario, setting: Setting) -> Simulation:
    policy, devices, limit, seed = setting
    return scenario.play(policy, devices, limit, seed, lambda: None)


def _on_cores(scenario: Scenario, settings: Sequence[Setting], processes: int) -> Iterator[Simulation]:
    from joblib import Parallel, delayed

    parallel = Parallel(min(processes, len(settings)), return_as="generator")
    yield from parallel(delayed(_play)(scenario, setting) for setting in settings)


def _on_ray(scenario: Scenario, settings: Sequence[Setting], cluster: str) -> Iterator[Simulation]:
    with connection.connected(cluster) as ray:
        play, stored = ray.remote(_play), ray.put(scenario)
        for call in [play.remote(stored, setting) for setting in settings]:
            try:
                yield ray.get(call)
            except ray.exceptions.RayTaskError as error:
                raise (error.cause if isinstance(error.cause, TensorShareError) else error) from None
