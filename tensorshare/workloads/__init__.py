"""Small, real torch training jobs that need no download. Only running one imports torch.

`NAMES` lists the models that `job` can train.

Example:
    >>> jobs = [ts.workloads.job(name, steps=200) for name in ts.workloads.NAMES[:3]]
"""

import os
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tensorshare.core.arguments import check_count, check_pipeline, check_positive, is_number
from tensorshare.core.errors import InputError
from tensorshare.core.job import Job
from tensorshare.core.objective import Objective

__all__ = ["NAMES", "examples", "job", "pipeline", "service"]

LLMS = ("gpt", "lora")  # No bundled slowdown model is trained on these workloads, so that they can test it.
NAMES = ("cnn", "resnet", "transformer", "lstm", "embedding", "gan", "vae", "gnn", "mlp", "loader", *LLMS)
PROBES = ("probe-light", "probe-medium", "probe-heavy")
GPU_SIZE = 8
_ENDLESS = 10**9  # A job with so many steps never ends by itself.
BLOCKS = 4  # The pipelined GPT has so many blocks on each stage.


def job(model: str, *, steps: int = 500, size: int = 1, input_wait_s: float = 0.0, **options: Any) -> Job:
    """Return a job that trains a bundled model on generated data.

    Args:
        model: One of `NAMES`.
        steps: How many steps to train for.
        size: A factor on width and batch. 1 suits a CPU core, and about 8 is meant to fill a large GPU.
        input_wait_s: A wait before each step, as for a slow disk.
        options: Arguments for `Job`, such as `name` and `max_slowdown`. With `workers`, the job is
            data-parallel.

    Example:
        >>> job = ts.workloads.job("resnet", steps=200, max_slowdown=1.2)
    """
    if model not in (*NAMES, *PROBES):
        raise InputError(f"No bundled workload is called {model!r}. Choose from: {', '.join(NAMES)}.")
    check_count(size=size)
    if not is_number(input_wait_s) or not input_wait_s >= 0:
        raise InputError(f"input_wait_s must be a number of at least 0, not {input_wait_s!r}.")
    return _training(f"{model} --size {int(size)} --input-wait {input_wait_s:g}", steps, **options)


def pipeline(
    stages: int = 2,
    microbatches: int = 4,
    chunks: int = 1,
    *,
    steps: int = 100,
    size: int = 1,
    **options: Any,
) -> Job:
    """Return a job that trains a small GPT with the 1F1B schedule, one stage on each device.

    The job needs torch 2.5.

    Args:
        stages: The number of stages, which are the job's workers. There must be at least 2.
        microbatches: The microbatches in a step. There must be at least as many as stages.
        chunks: The chunks of the model on each stage: 1, or 2 or 4 for the interleaved schedule.
        steps, size, options: These are as in `job`, but `workers` may not be given.

    Example:
        >>> job = ts.workloads.pipeline(stages=2, microbatches=8, chunks=2)
    """
    check_pipeline(stages, microbatches, chunks)
    check_count(size=size)
    if stages < 2 or microbatches < stages or BLOCKS % chunks or "workers" in options:
        raise InputError(
            "A pipeline takes at least 2 stages, which are its workers, at least as many microbatches, "
            "and 1, 2 or 4 chunks."
        )
    key = f"pipeline --microbatches {int(microbatches)} --chunks {int(chunks)} --size {int(size)}"
    return _training(key, steps, workers=stages, **options)


def service(
    objective: Objective,
    arrivals: str | os.PathLike[str] | None = None,
    *,
    per_s: float = 20.0,
    seconds: float = 60.0,
    size: int = 1,
    seed: int = 0,
    **options: Any,
) -> Job:
    """Return a service that labels images under an open-loop load. It ends with its last request.

    Args:
        objective: The latency that the service must keep.
        arrivals: A table with each request's arrival in the column `arrival_s`, or just a number a line.
        per_s, seconds, seed: The rate, duration and seed of Poisson arrivals, if there is no such file.
        size: A factor on width and batch, as in `job`.
        options: Arguments for `Job`, such as `name`.

    Example:
        >>> job = ts.workloads.service(ts.Objective(latency_s=0.05), per_s=10, seconds=30)
    """
    from tensorshare.workloads.load import read_arrivals

    check_positive(per_s=per_s, seconds=seconds)
    check_count(size=size)
    check_count(0, seed=seed)
    if objective is None:
        raise InputError("A service needs an objective, as in ts.Objective(latency_s=0.05).")
    if arrivals is None:
        load: list[Any] = ["--per-s", per_s, "--seconds", seconds, "--seed", int(seed)]
    elif isinstance(arrivals, str | os.PathLike):
        load = ["--arrivals", Path(arrivals).expanduser().resolve()]
        read_arrivals(load[1])
    else:
        raise InputError("arrivals must be a path. Save a trace with frame.to_csv(path, index=False).")
    options = {"name": "service", "workload": f"service --size {size}", **options}
    command: list[Any] = [sys.executable, "-m", "tensorshare.workloads.serve", "--size", int(size), *load]
    return Job(command, objective=objective, **options)


def examples(max_slowdown: float = 1.3) -> list[Job]:
    """Return four jobs that take a minute in all. One keeps the device busy, and three often wait for input.

    Example:
        >>> jobs = ts.workloads.examples(max_slowdown=1.5)
    """
    return [
        job("transformer", steps=400, max_slowdown=max_slowdown),
        job("gan", steps=150, input_wait_s=0.1, max_slowdown=max_slowdown),
        job("loader", steps=400, name="loader-a", max_slowdown=max_slowdown),
        job("loader", steps=400, name="loader-b", max_slowdown=max_slowdown),
    ]


def probes(on_gpu: bool) -> list[Job]:
    """Return the jobs that `Lab.profile` runs others beside. They never end by themselves.

    Raises:
        InputError: torch is not installed.
    """
    if find_spec("torch") is None:
        raise InputError("The bundled probes need torch. Install it, or give jobs of your own as probes.")
    if on_gpu:  # A probe that sizes its steps to the card is another load, so it has a key of its own.
        return [_training(f"{name} --size {GPU_SIZE} --calibrate", _ENDLESS) for name in PROBES]
    return [job(name, steps=_ENDLESS) for name in PROBES]


def _training(key: str, steps: int, /, **options: Any) -> Job:
    """Return the training job for a workload's key, which is a model's name and then its script's options."""
    model, *settings = key.split()
    script = ["tensorshare.workloads.pipelined"] if model == "pipeline" else ["tensorshare.workloads", model]
    command = [sys.executable, "-m", *script, *settings, "--steps", str(steps)]
    options = {"name": model, "workload": key, "family": model, **options}
    return Job(command, steps=steps, **options)
