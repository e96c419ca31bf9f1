"""`ts.simulate`, and `ts.compare` and `ts.devices_needed`, which each run many simulations."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from tensorshare.api.parallel import play_all
from tensorshare.core.arguments import check_count, check_positive, listed
from tensorshare.core.errors import InputError
from tensorshare.core.power import Power
from tensorshare.core.progress import Progress, reporting
from tensorshare.datasets.tables.measurements import Measurements
from tensorshare.prediction.estimates import Estimates
from tensorshare.prediction.learning.model import Model
from tensorshare.scheduling.policies import SHARING_POLICIES
from tensorshare.simulation.comparison import Comparison
from tensorshare.simulation.loads import Given
from tensorshare.simulation.result import Simulation
from tensorshare.simulation.scenario import MOST_DEVICES, ORACLE, Scenario, check_setting
from tensorshare.simulation.world import Imperfections


def simulate(
    trace: Any,
    truth: Measurements,
    predictor: Model | Estimates | None = None,
    devices: int = 8,
    policy: Any = "tensorshare",
    max_slowdown: float = 1.3,
    seed: int = 0,
    *,
    max_jobs_per_device: int | None = None,
    hide_lengths: bool = False,
    imperfect: bool | Imperfections = True,
    poll_s: float = math.inf,
    suspendable: bool | None = None,
    per_machine: int = 8,
    series: Any = None,
    memory: Any = None,
    device_memory_mib: float | None = None,
    power_w: tuple[float, float] = Power(),
    progress: Progress = True,
) -> Simulation:
    """Play a trace through the live engine, on simulated devices that behave as `truth` says.

    Args:
        trace: A path or DataFrame with `arrival_s`, and either `job` and `steps` or `duration_s`.
        truth: Each workload's speed and each pair's slowdown. Only the simulated devices read it.
        predictor: What the policy knows at the start. With None, nothing is measured, not even profiles.
        devices: The number of devices.
        policy: A policy's name, or a function from a view to a plan.
        max_slowdown: The limit for jobs that have none in the trace.
        seed: It decides the noise, and the workloads of jobs that name none. One seed gives one result.
        max_jobs_per_device: The most jobs that may share a device, as in `ts.Lab`.
        hide_lengths: Keep each job's `steps` from the policy.
        imperfect: False for no noise and no costs, or a `ts.Imperfections` to choose them.
        poll_s: Ask the policy at least this often. A policy of your own that goes by the clock needs this.
        suspendable: Whether the jobs can be suspended. By default they can, except under "tensorshare" and
            "oracle", which are then simulated for unmodified scripts.
        per_machine: The number of devices in a machine. A multi-worker job takes as few machines as it can.
        series, memory, device_memory_mib: The data from which "corrgpu", "kube-knots" and "gpucolo" decide,
            by workload and as for `ts.pack`. A workload that is left out has its flat figures in `truth`.
        power_w: The watts that a device draws when idle, and at 100%.
        progress: Whether to show a bar, or a function of (done, total, doing) that may raise to cancel.

    Raises:
        PolicyError: If a policy of your own fails.

    Example:
        >>> trace, truth = ts.synthetic_trace(jobs=30), ts.datasets.gavel("v100")
        >>> result = ts.simulate(trace, truth, devices=4, max_slowdown=1.5)
        >>> result.summary()
    """
    check_setting(policy, devices, max_slowdown, seed)
    given = Given(series, memory, device_memory_mib)
    scenario = Scenario(
        trace,
        truth,
        predictor,
        hide_lengths,
        imperfect,
        poll_s,
        suspendable,
        per_machine,
        given,
        power_w,
        max_jobs_per_device,
    )
    with _counting(len(scenario), progress) as on_end:
        return scenario.play(policy, devices, max_slowdown, seed, on_end)


def compare(
    trace: Any,
    truth: Measurements,
    predictor: Model | Estimates | None = None,
    devices: int | Iterable[int] = 8,
    policy: Any = (*SHARING_POLICIES, ORACLE),
    max_slowdown: float | Iterable[float] = 1.3,
    seed: int | Iterable[int] = 0,
    *,
    processes: int = 1,
    cluster: str | None = None,
    progress: Progress = True,
    **options: Any,
) -> Comparison:
    """Simulate each combination of `devices`, `policy`, `max_slowdown` and `seed`, which all take lists.

    The result has a row for each simulation. The other arguments are those of `ts.simulate`.

    Args:
        processes: How many of this machine's cores to spread the simulations over.
        cluster: The address of a Ray cluster to spread them over instead, or "auto".
        options: Any keyword argument of `ts.simulate`, such as `max_jobs_per_device` or `hide_lengths`.

    Example:
        >>> trace, truth = ts.synthetic_trace(jobs=30), ts.datasets.gavel("v100")
        >>> ts.compare(trace, truth, devices=[2, 4], policy=["dedicated", "tensorshare"])
    """
    check_count(most=1024, processes=processes)
    values = {"policy": policy, "devices": devices, "max_slowdown": max_slowdown, "seed": seed}
    settings = list(itertools.product(*(listed(name, value) for name, value in values.items())))
    for setting in settings:
        check_setting(*setting)
    scenario = Scenario(trace, truth, predictor, **_scenario_arguments(options))
    with _counting(len(scenario) * len(settings), progress) as on_end:
        results = play_all(scenario, settings, int(processes), cluster, on_end)
        return Comparison("Simulated", results, _dedicated_hours(scenario, results))


def devices_needed(
    trace: Any,
    truth: Measurements,
    predictor: Model | Estimates | None = None,
    policy: Any = ("dedicated", "tensorshare"),
    max_slowdown: float = 1.3,
    seed: int = 0,
    *,
    p95_wait_s: float = 600.0,
    progress: Progress = True,
    **options: Any,
) -> Comparison:
    """Find, for each policy, the fewest devices on which 95% of jobs take a first step within `p95_wait_s`.

    The search bisects, so it assumes that more devices never mean more waiting. The other arguments and
    `options` are those of `ts.simulate`, and `policy` takes a list.

    Raises:
        InputError: If no number of devices is enough, as when start-up alone takes longer than that.

    Example:
        >>> trace, truth = ts.synthetic_trace(jobs=30), ts.datasets.gavel("v100")
        >>> ts.devices_needed(trace, truth, p95_wait_s=600).to_frame()[["policy", "devices"]]
    """
    policies = listed("policy", policy)
    check_positive(p95_wait_s=p95_wait_s)
    for each in policies:
        check_setting(each, 1, max_slowdown, seed)
    scenario, results = Scenario(trace, truth, predictor, **_scenario_arguments(options)), []
    most = min(max(1, len(scenario)) * scenario.most_workers, MOST_DEVICES)
    with _counting(None, progress) as on_end:
        for each in policies:
            too_few, enough = scenario.most_workers - 1, None
            while enough is None or enough.setting.devices > too_few + 1:
                count = (too_few + enough.setting.devices) // 2 if enough else min(max(1, 2 * too_few), most)
                result = scenario.play(each, count, max_slowdown, seed, on_end)
                wait_s = result.summary()["p95_wait_s"]
                too_few, enough = (count, enough) if wait_s > p95_wait_s else (too_few, result)
                if too_few == most:
                    raise InputError(
                        f"Even on {most:,} devices the wait is {wait_s:.3g} s, start-up included. "
                        f"Raise p95_wait_s from {p95_wait_s:g}."
                    )
            results.append(enough)
        heading = f"The fewest devices on which 95% of jobs start within {p95_wait_s:g} s, simulated"
        return Comparison(heading, results, _dedicated_hours(scenario, results))


def _scenario_arguments(options: Mapping[str, Any]) -> dict[str, Any]:
    """Turn keyword arguments of `simulate` into those of `Scenario`, with the former's defaults."""
    defaults = {name: value for name, value in (simulate.__kwdefaults__ or {}).items() if name != "progress"}
    for name in options.keys() - defaults:
        raise InputError(f"Unknown argument {name!r}. The options are {', '.join(defaults)}.")
    arguments = defaults | dict(options)
    given = Given(*map(arguments.pop, ("series", "memory", "device_memory_mib")))
    return arguments | {"given": given}


def _dedicated_hours(scenario: Scenario, results: Iterable[Simulation]) -> dict[int, float]:
    """Return the GPU-hours under "dedicated" for each seed, simulating any that `results` lacks.

    The seed decides the workloads. The number of devices and the limits change only the noise.
    """
    hours = {r.setting.seed: r.summary()["gpu_hours"] for r in results if r.setting.policy == "dedicated"}
    for _, devices, limit, seed in (result.setting for result in results):
        if seed not in hours:
            alone = scenario.play("dedicated", devices, limit, seed, lambda: None)
            hours[seed] = alone.summary()["gpu_hours"]
    return hours


@contextmanager
def _counting(jobs: int | None, progress: Progress) -> Iterator[Callable[[], object]]:
    """Yield a function that reports progress, to be called each time that a simulated job ends."""
    ended = itertools.count(1)
    with reporting(progress) as report:
        yield lambda: report(next(ended), jobs, "Simulating jobs")
