"""Imports the modules that its arguments name, and prints as JSON where each function in Python is from.

Under the hook, it also prints the listed patches, and which of them do not pass for the originals.
"""

import functools
import importlib
import inspect
import json
import os
import pickle
import sys
from types import FunctionType, MethodType, ModuleType


def origin(value):
    """Return the file that defines a function, or else the module that defines a value's class."""
    if type(value) is ModuleType:
        is_copy = vars(value).get("__name__") == "time" and value is not sys.modules["time"]
        return "a copy by _tensorshare" if is_copy else "a module"
    function = value.__func__ if type(value) is MethodType else value
    return function.__code__.co_filename if type(function) is FunctionType else str(type(value).__module__)


def attributes():
    """Yield the dotted path and the value of each attribute of a module, and of each class at its home."""
    for name, module in modules.items():
        for key, value in list(vars(module).items()):
            yield f"{name}.{key}", value
            if issubclass(type(value), type) and value.__module__ in (name, "torch._C._distributed_c10d"):
                yield from ((f"{name}.{key}.{inner}", each) for inner, each in vars(value).items())


def signature(function):
    try:
        return inspect.signature(function)
    except ValueError:  # Some functions of C have none.
        return None


def passes_for_original(stand_in):
    original = stand_in.__wrapped__
    return (
        pickle.loads(pickle.dumps(stand_in)) is stand_in
        and (stand_in.__name__, stand_in.__doc__) == (original.__name__, original.__doc__)
        and signature(stand_in) == signature(original)
    )


for name in sys.argv[1:]:
    importlib.import_module(name)
modules = {
    name: module
    for name, module in sys.modules.items()
    if isinstance(module, ModuleType) and not name.startswith(("_tensorshare", "sitecustomize", "__main__"))
}
listed = {}
for name, patches in getattr(sys.modules.get("_tensorshare._tensorshare_patches"), "PATCHES", {}).items():
    for path in patches if name in modules else ():
        value = functools.reduce(lambda owner, key: getattr(owner, key, None), path.split("."), modules[name])
        listed[f"{name}.{path}"] = value
# A stand-in may be known by several names, as `torch.save` is. It is reported by the one in the list.
names = {id(value): path for path, value in listed.items() if "_tensorshare" in origin(value)}
found = {
    "origins": {names.get(id(value), path): origin(value) for path, value in attributes()},
    "listed": sorted(listed),
    "unlike": [
        path for path in names.values() if callable(listed[path]) and not passes_for_original(listed[path])
    ],
    "supports_fd": os.execve in os.supports_fd,
}
print(json.dumps(found))
