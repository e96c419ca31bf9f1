"""Wraps a library's functions once the script has imported it. _tensorshare_patches.py says which."""

from __future__ import annotations

import functools
import sys

from . import _tensorshare_remarks as remarks

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from typing import Any

    Wrap = Callable[[Any], Any]  # It takes an original, and returns its stand-in.

# By its `Wrap`, this has a patch's owner and attribute, the original and the stand-in.
_applied: dict[Wrap, tuple[Any, str, Any, Any]] = {}


def before(note: Callable[..., Any]) -> Wrap:
    """Have `note`, which must not raise, called with the arguments of each call before that runs."""

    def wrap(function: Any) -> Any:
        def note_and_call(*args: Any, **kwargs: Any) -> Any:
            note(*args, **kwargs)
            return function(*args, **kwargs)

        return note_and_call

    return wrap


def after(note: Callable[..., Any]) -> Wrap:
    """Have `note`, which must not raise, called with the arguments of each call once that has returned."""

    def wrap(function: Any) -> Any:
        def call_and_note(*args: Any, **kwargs: Any) -> Any:
            result = function(*args, **kwargs)
            note(*args, **kwargs)
            return result

        return call_and_note

    return wrap


def apply(patches: dict[str, Wrap], module: Any) -> None:
    """Replace each attribute at a dotted path in a module, if this release of the library has it."""
    for path, wrap in patches.items():
        *owners, name = path.split(".")
        try:
            owner = functools.reduce(getattr, owners, module)
            original = getattr(owner, name)
        except AttributeError:
            continue
        stand_in = wrap(original)
        if stand_in is original:
            continue
        if callable(stand_in):
            functools.update_wrapper(stand_in, original)
            # Pickle looks a function up by these names, and the original may have its home elsewhere.
            in_class = isinstance(owner, type)
            stand_in.__module__ = owner.__module__ if in_class else owner.__name__
            stand_in.__qualname__ = f"{owner.__qualname__}.{name}" if in_class else name
        setattr(owner, name, stand_in)
        _applied[wrap] = owner, name, original, stand_in


def undo(*wraps: Wrap) -> None:
    """Put back the originals of these patches, unless another library has wrapped a stand-in since."""
    for wrap in _applied.keys() & wraps:
        owner, name, original, stand_in = _applied.pop(wrap)
        if getattr(owner, name) is stand_in:
            setattr(owner, name, original)


class Importer:
    """An import finder that acts on modules as the script imports them, so that no other process pays.

    Args:
        on_import: It is called with the name and the search path of every module that is looked for.
    """

    def __init__(self, on_import: Callable[[str, Any], None]) -> None:
        self._on_import, self._busy = on_import, False
        self._actions: dict[str, list[Callable[[Any], None]]] = {}

    def when_loaded(self, name: str, action: Callable[[Any], None]) -> None:
        """Have `action` called with the module of this name, at once if that is loaded already."""
        action = remarks.harmless(action)
        self._actions.setdefault(name, []).append(action)
        if name in sys.modules:
            action(sys.modules[name])

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """Return the spec that the other finders give, with the actions added to its loader, or None."""
        if name not in self._actions:
            self._on_import(name, path)
            return None
        if self._busy:
            return None
        self._busy = True  # This finder is asked again below, and another that wraps loaders may ask it too.
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        finally:
            self._busy = False
        loader: Any = spec and spec.loader
        if loader is None:
            return None
        load = loader.exec_module

        def load_and_act(module: Any) -> None:
            load(module)
            if module.__name__ == name:  # The modules of a zip file share one loader.
                for action in self._actions[name]:
                    action(module)

        loader.exec_module = load_and_act
        return spec


def compiling() -> bool:
    """Tell whether `torch.compile` is tracing the caller."""
    compiler: Any = sys.modules.get("torch.compiler")
    return bool(hasattr(compiler, "is_compiling") and compiler.is_compiling())


def never_compiled(hook: Any) -> Any:
    """Under `torch.compile`, run the hook as plain Python: tracing it would recompile on every step."""
    torch = sys.modules["torch"]
    if not hasattr(torch, "_disable_dynamo"):
        return hook
    plain = torch._disable_dynamo(hook)
    is_compiling = getattr(getattr(torch, "compiler", None), "is_compiling", None)

    def run(*args: Any) -> None:
        # Switching the compiler off and on costs more than the hook, so do it only where it is needed.
        (plain if is_compiling is None or is_compiling() else hook)(*args)

    return run
