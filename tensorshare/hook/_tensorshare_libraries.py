"""Carries the libraries' global settings and random numbers from a notebook to a function's job.

Neither side imports a library for this. The notebook reads those that it has loaded, and the job sets each
if it comes to load it. Threads and devices are left out, since the lab chooses them.
"""

from __future__ import annotations

import sys
import zlib
from contextlib import suppress
from functools import partial
from operator import attrgetter

from ._tensorshare_patching import Importer

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    Setting = tuple[Callable[[Any], Any], Callable[[Any, Any], Any]]  # A library's getter and setter.

_TORCH_FLAGS = """cudnn.enabled cudnn.benchmark cudnn.deterministic cudnn.allow_tf32 mkldnn.enabled
    mkldnn.deterministic cuda.matmul.allow_fp16_reduced_precision_reduction cuda.matmul.allow_tf32
    cuda.matmul.allow_bf16_reduced_precision_reduction fp32_precision cuda.matmul.fp32_precision
    cudnn.fp32_precision cudnn.conv.fp32_precision cudnn.rnn.fp32_precision"""
_JAX_OPTIONS = """enable_x64 default_matmul_precision default_prng_impl threefry_partitionable debug_nans
    debug_infs numpy_rank_promotion numpy_dtype_promotion disable_jit"""


def _calls(getter: str, setter: str) -> Setting:
    return lambda lib: attrgetter(getter)(lib)(), lambda lib, value: attrgetter(setter)(lib)(value)


def _attribute(path: str) -> Setting:
    owner, _, name = path.rpartition(".")
    return attrgetter(path), lambda lib, value: setattr(attrgetter(owner)(lib), name, value)


def _jax_option(name: str) -> Setting:
    return lambda jax: jax.config.values[name], lambda jax, value: jax.config.update(name, value)


def _pandas_options(pandas: Any) -> dict[str, Any]:
    """Return the options that have been changed, less those for display. No public call lists them."""
    config = pandas._config.config
    return {
        name: value
        for name, option in config._registered_options.items()
        if name not in config._deprecated_options and not name.startswith(("display", "styler", "plotting"))
        if (value := pandas.get_option(name)) != option.defval
    }


# By library, these are the settings that can change a result, in the order in which they are set.
_SETTINGS: dict[str, list[Setting]] = {
    "torch": [
        (
            lambda torch: str(torch.get_default_dtype()).removeprefix("torch."),
            lambda torch, name: torch.set_default_dtype(getattr(torch, name)),
        ),
        (
            lambda torch: (
                torch.are_deterministic_algorithms_enabled(),
                torch.is_deterministic_algorithms_warn_only_enabled(),
            ),
            lambda torch, modes: torch.use_deterministic_algorithms(modes[0], warn_only=modes[1]),
        ),
        _calls("get_float32_matmul_precision", "set_float32_matmul_precision"),
        _calls("is_grad_enabled", "set_grad_enabled"),
        _calls("is_anomaly_enabled", "set_anomaly_enabled"),
        *(_attribute(f"backends.{flag}") for flag in _TORCH_FLAGS.split()),
        *(
            _calls(f"backends.cuda.{kernel}_sdp_enabled", f"backends.cuda.enable_{kernel}_sdp")
            for kernel in ("flash", "mem_efficient", "math", "cudnn")
        ),
    ],
    "numpy": [(lambda numpy: numpy.geterr(), lambda numpy, modes: numpy.seterr(**modes))],
    "pandas": [(_pandas_options, lambda pandas, given: [pandas.set_option(*each) for each in given.items()])],
    "sklearn": [(lambda sklearn: sklearn.get_config(), lambda sklearn, given: sklearn.set_config(**given))],
    "jax": [_jax_option(f"jax_{name}") for name in _JAX_OPTIONS.split()],
    "keras": [
        *(_calls(f"backend.{name}", f"backend.set_{name}") for name in ("floatx", "image_data_format")),
        (
            lambda keras: keras.mixed_precision.global_policy().name,
            lambda keras, name: keras.mixed_precision.set_global_policy(name),
        ),
    ],
    "decimal": [_calls("getcontext", "setcontext")],
    "sys": [_calls("getrecursionlimit", "setrecursionlimit")],
}
# By module, this is the path of the generator behind its own functions, such as `random.random`.
_GLOBAL_GENERATORS = {"random": "_inst", "numpy.random": "mtrand._rand", "torch": "default_generator"}


def settings() -> dict[str, dict[int, bytes]]:
    """Return the settings of the loaded libraries. Each is pickled, so that it imports nothing until used."""
    import pickle

    found: dict[str, dict[int, bytes]] = {name: {} for name in _SETTINGS if sys.modules.get(name)}
    for name, values in found.items():
        for at, (getter, _) in enumerate(_SETTINGS[name]):
            with suppress(Exception):  # This release of the library lacks the setting.
                values[at] = pickle.dumps(getter(sys.modules[name]))
    return found


def _set(name: str, values: dict[int, bytes], library: Any) -> None:
    import pickle

    for at, data in values.items():
        getter, setter = _SETTINGS[name][at]
        with suppress(RuntimeError):  # torch will not read some flags while others disagree with them.
            if pickle.dumps(getter(library)) == data:  # Some setters are slow.
                continue
        setter(library, pickle.loads(data))


def global_generators() -> dict[tuple[str, str], Any]:
    """Return the global generator of each loaded library, by its module and its path in there."""
    found = {}
    for name, path in _GLOBAL_GENERATORS.items():
        with suppress(KeyError, AttributeError):
            found[name, path] = attrgetter(path)(sys.modules[name])
    return found


def generator_types() -> tuple[type, ...]:
    """Return the loaded libraries' classes of random generators."""
    modern = getattr(sys.modules.get("numpy.random"), "Generator", None)
    return (*map(type, global_generators().values()), *filter(None, [modern]))


def draw(generator: Any) -> int:
    """Take a seed from a generator. It is the same on every run only if the generator has been seeded."""
    if hasattr(generator, "getrandbits"):
        return int(generator.getrandbits(62))
    if hasattr(generator, "bytes"):
        return int.from_bytes(generator.bytes(8), "little")
    return int(sys.modules["torch"].randint(2**62, (), generator=generator, device=generator.device))


def _mixed(seed: int, stream: str) -> int:
    """Return a seed of 32 bits, which is all that some generators use, and differs from stream to stream."""
    return zlib.crc32(f"{seed} {stream}".encode())


def branch(generator: Any, stream: str) -> None:
    """Move a generator to numbers that depend only on its state and on the name of a stream."""
    seed = _mixed(draw(generator), stream)
    if bits := getattr(generator, "bit_generator", None):
        bits.state = type(bits)(seed).state
    else:
        _seed(seed, generator)


def _seed(seed: int, target: Any) -> None:
    (getattr(target, "manual_seed", None) or target.seed)(seed)


def adopt(given: dict[str, dict[int, bytes]], seeds: dict[str, int], stream: str) -> None:
    """Give each library the notebook's settings and a seed, at once or as soon as it is imported."""
    importer = Importer(lambda name, path: None)
    for name, values in given.items():
        importer.when_loaded(name, partial(_set, name, values))
    for name, seed in seeds.items():
        importer.when_loaded(name, partial(_seed, _mixed(seed, f"{name} {stream}")))
    sys.meta_path.insert(0, importer)
