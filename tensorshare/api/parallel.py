"""The simulation of one scenario under many settings: in turn, on several cores, or on a Ray cluster."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tensorshare.core.errors import TensorShareError
from tensorshare.runtime.cluster import connection
from tensorshare.simulation.result import Simulation
from tensorshare.simulation.scenario import Scenario

Setting = tuple[Any, int, float, int]  # These are the policy, the number of devices, the limit and the seed.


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
    if cluster is not None:
        played = _on_ray(scenario, settings, cluster)
    elif processes > 1:
        from joblib import Parallel, delayed

        parallel = Parallel(min(processes, len(settings)), return_as="generator")
        played = parallel(delayed(_play)(scenario, setting) for setting in settings)
    else:
        return [scenario.play(*setting, on_end) for setting in settings]
    results = []
    for result in played:
        results.append(result)
        for _ in range(len(scenario)):
            on_end()
    return results


def _play(scenario: Scenario, setting: Setting) -> Simulation:
    return scenario.play(*setting, lambda: None)


def _on_ray(scenario: Scenario, settings: Sequence[Setting], cluster: str) -> Iterator[Simulation]:
    with connection.connected(cluster) as ray:
        play, stored = ray.remote(_play), ray.put(scenario)
        for call in [play.remote(stored, setting) for setting in settings]:
            try:
                yield ray.get(call)
            except ray.exceptions.RayTaskError as error:
                raise (error.cause if isinstance(error.cause, TensorShareError) else error) from None
