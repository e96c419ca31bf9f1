"""Saving and restoring a script's random generators, without importing a library that the script has not."""

import random
import sys
from typing import Any


def is_generator(part: object) -> bool:
    """Tell whether `part` is a random generator: Python's, either of numpy's two kinds, or torch's."""
    return any(hasattr(part, name) for name in ("setstate", "set_state", "bit_generator"))


def generators_of(loader: object) -> list[Any]:
    """Return the random generators that a torch loader and its sampler were given."""
    owners = (loader, getattr(loader, "sampler", None))
    return [generator for owner in owners if is_generator(generator := getattr(owner, "generator", None))]


def state(generators: list[Any]) -> list[Any]:
    """Return the global random states of Python, numpy, torch and CUDA, and then those of `generators`.

    The state of a library that is not in use is None.
    """
    numpy, torch = sys.modules.get("numpy.random"), sys.modules.get("torch")
    return [
        random.getstate(),
        numpy and numpy.get_state(),
        torch and torch.get_rng_state(),
        torch.cuda.get_rng_state() if torch and torch.cuda.is_initialized() else None,
        *map(_state_of, generators),
    ]


def restore(states: list[Any], generators: list[Any]) -> None:
    """Set the global random states, and those of the same `generators`, to what `state` returned."""
    of_python, of_numpy, of_torch, of_cuda, *others = states
    random.setstate(of_python)
    if of_numpy is not None:
        sys.modules["numpy"].random.set_state(of_numpy)
    if of_torch is not None:
        sys.modules["torch"].set_rng_state(of_torch)
    if of_cuda is not None and sys.modules["torch"].cuda.is_available():
        sys.modules["torch"].cuda.set_rng_state(of_cuda)
    for generator, saved in zip(generators, others, strict=True):
        if hasattr(generator, "bit_generator"):
            generator.bit_generator.state = saved
        else:
            (getattr(generator, "setstate", None) or generator.set_state)(saved)


def _state_of(generator: Any) -> Any:
    if hasattr(generator, "bit_generator"):
        return generator.bit_generator.state
    return (getattr(generator, "getstate", None) or generator.get_state)()
