"""Small, real torch training jobs that need no download. Only running one imports torch."""

import sys
from importlib.util import find_spec
from typing import Any

from tensorshare.core.errors import InputError
from tensorshare.core.job import Job

__all__ = ["NAMES", "examples", "job"]

LLMS = ("gpt", "lora")  # no bundled model is trained on these, so that they can test it
NAMES = ("cnn", "resnet", "transformer", "lstm", "embedding", "gan", "vae", "gnn", "mlp", "loader", *LLMS)
PROBES = ("probe-light", "probe-medium", "probe-heavy")
GPU_SIZE = 8


def job(model: str, *, steps: int = 500, size: int = 1, input_wait_s: float = 0.0, **options: Any) -> Job:
    """A job that trains a bundled model on generated data.

    Args:
        model: One of `NAMES`.
        steps: How many steps to train for.
        size: Scales width and batch. 1 suits a CPU core; about 8 is meant to fill a large GPU.
        input_wait_s: A wait before each step, as for a slow disk.
        options: Passed to `Job`, such as `name` and `max_slowdown`.
    """
    if model not in (*NAMES, *PROBES):
        raise InputError(f"No bundled workload is called {model!r}. Choose from: {', '.join(NAMES)}.")
    if not isinstance(size, int) or size < 1:
        raise InputError(f"size must be a whole number of at least 1, not {size!r}.")
    if not input_wait_s >= 0:
        raise InputError(f"input_wait_s cannot be negative, got {input_wait_s!r}.")
    settings = [model, "--size", str(size), "--input-wait", f"{input_wait_s:g}"]
    options = {"name": model, "workload": " ".join(settings), "family": model, **options}
    command = [sys.executable, "-m", "tensorshare.workloads", *settings, "--steps", str(steps)]
    return Job(command, steps=steps, **options)


def examples(max_slowdown: float = 1.3) -> list[Job]:
    """Four jobs that take a minute in all. One keeps the device busy, and three often wait for input."""
    return [
        job("transformer", steps=400, max_slowdown=max_slowdown),
        job("gan", steps=150, input_wait_s=0.1, max_slowdown=max_slowdown),
        job("loader", steps=400, name="loader-a", max_slowdown=max_slowdown),
        job("loader", steps=400, name="loader-b", max_slowdown=max_slowdown),
    ]


def probes(on_gpu: bool) -> list[Job]:
    """The jobs that `Lab.profile` runs others beside. They never end by themselves."""
    if find_spec("torch") is None:
        raise InputError("The bundled probes need torch. Install it, or give jobs of your own as probes.")
    return [job(name, steps=10**9, size=GPU_SIZE if on_gpu else 1) for name in PROBES]
