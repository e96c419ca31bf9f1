"""Turns a Python function and its arguments into the command of a job."""

import base64
import functools
import hashlib
import inspect
import os
import re
import shlex
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any

from tensorshare.core.errors import InputError
from tensorshare.core.secrets import secrets_among
from tensorshare.core.slots import SLOT, mark_of

RUNNER = ("-P", "-m", "_tensorshare_call")  # These words follow the Python in the command of a function.
LONGEST_LABEL = 60
_FINGERPRINT = re.compile(r"=[0-9a-f]{20}$")  # This is the value of an argument that is not shown.


class Call(tuple[str, ...]):
    """The command that calls a function, with the pickles that the job needs.

    After `RUNNER` come the function's name, its fingerprint, and a `name=value` for each argument. Only those
    words are stored, so that calls are told apart, and found to be siblings, just as other commands are.

    Attributes:
        label: The call as a person would write it, such as "train(lr=0.1)".
        parameters: By name, the arguments that are plain enough to be shown.
        function_digest: A digest of the function's pickle, which the jobs of a sweep share.
        function, arguments: The pickles, in Base64.
        secrets: The secrets among the arguments.
        more_files: By name, any other files of an earlier job that this one is to repeat, in Base64.
    """

    label: str
    parameters: dict[str, Any]
    function_digest: str
    function: str
    arguments: str
    secrets: frozenset[str]
    more_files: Mapping[str, str] = MappingProxyType({})


def is_call(cmd: str | Sequence[str]) -> bool:
    """Tell whether a command calls a function. One that comes from the store has no pickles."""
    return tuple(cmd[1 : 1 + len(RUNNER)]) == RUNNER


def line_of(cmd: str | Sequence[str]) -> str:
    """Return a stored command as a person would write it, which for a function is "train(lr=0.1)"."""
    if isinstance(cmd, str) or not is_call(cmd):
        return cmd if isinstance(cmd, str) else shlex.join(cmd)
    name, _, *words = cmd[1 + len(RUNNER) :]
    return f"{name}({', '.join(_FINGERPRINT.sub('=...', word) for word in words)})"


class Function:
    """A function that is pickled once, as it is now, for any number of calls that run in `cwd`.

    Attributes:
        name: The function's own name.
        identity: Words that change whenever the function, or anything that it refers to, does.

    Raises:
        InputError: The function cannot be sent to a job, or would do no work when called.
    """

    def __init__(self, function: Callable[..., Any], cwd: Path) -> None:
        from tensorshare.core import pickling  # The supervisor has no need of cloudpickle.

        self._args: tuple[Any, ...] = ()
        self._kwargs: dict[str, Any] = {}
        while type(function) is functools.partial:
            self._args, self._kwargs = (*function.args, *self._args), function.keywords | self._kwargs
            function = function.func
        self.name = str(getattr(function, "__name__", type(function).__name__)).strip("<>")
        lazy = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
        if any(is_lazy(function) for is_lazy in lazy):
            raise InputError(
                f"{self.name} is async or a generator, so a call would not run it. Wrap it in a def."
            )
        self._packer = pickling.Packer(function, cwd, self.name)
        self._encoded, self._digest, self._text = b"", "", ""
        self._named, self._actual = _signature(function, True), _signature(function, False)
        self.identity = (self.name, self._packer.identity())

    def fingerprint(self, argument: object) -> str:
        """Return a digest that changes with the value of an argument."""
        return self._packer.fingerprint(argument)

    def check(self, kwargs: Mapping[str, Any]) -> None:
        """Raise `InputError` unless the function can be called with just these keyword arguments."""
        try:
            self._actual.bind(*self._args, **self._kwargs | dict(kwargs))
        except TypeError as error:
            given = f"with {', '.join(kwargs)}" if kwargs else "without arguments"
            hint = "" if kwargs else " Give them with functools.partial, or use ts.sweep."
            raise InputError(f"{self.name} cannot be called {given}: {error}.{hint}") from None

    def arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Return all of a call's arguments by name. One that has no name is called "arg0" or the like."""
        parameters = self._named.parameters.values()
        names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        given = enumerate((*self._args, *args))
        named = {names[at] if at < len(names) else f"arg{at}": value for at, value in given}
        return named | self._kwargs | dict(kwargs)

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
        """Return the command for one call. Raise `InputError` if an argument cannot be sent to a job."""
        named, keywords = self.arguments(args, kwargs), self._kwargs | dict(kwargs)
        marked = tuple(map(_marked, (*self._args, *args))), {key: _marked(v) for key, v in keywords.items()}
        data = self._packer.arguments(marked, named)
        if self._encoded is not self._packer.data:
            self._encoded = self._packer.data
            self._digest = hashlib.sha256(self._encoded).hexdigest()[:20]
            self._text = base64.b64encode(self._encoded).decode()
        shown = {name: plain(value) for name, value in named.items() if may_be_shown(name, value)}
        words = [
            f"{name}={shown[name] if name in shown else self.fingerprint(value)}"
            for name, value in named.items()
        ]
        call = Call((sys.executable, *RUNNER, *self.identity, *words))
        listed = ", ".join(f"{name}={shown[name]!r}" if name in shown else f"{name}=..." for name in named)
        call.label, call.parameters = f"{self.name}({listed})" if named else self.name, shown
        call.function_digest, call.function = self._digest, self._text
        call.arguments = base64.b64encode(data).decode()
        call.secrets = frozenset(secrets_among(named))
        return call


def _marked(value: object) -> object:
    """Return an argument with a mark in place of a folder's slot that it begins with."""
    slot = SLOT.match(value) if type(value) is str else None
    return mark_of(slot["key"]) + slot.string[slot.end() :] if slot else value


def plain(value: Any) -> Any:
    """Return a parameter's value as data that JSON can hold. Other objects become short text."""
    if getattr(value, "shape", None) == () and hasattr(value, "item"):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list | tuple) and len(value) <= LONGEST_LABEL:
        return [plain(each) for each in value]
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    text = value.__name__ if isinstance(getattr(value, "__name__", None), str) else str(value)
    text = " ".join(re.sub(r"( object)? at 0x[0-9a-f]+", "", text).split())
    return text if len(text) <= LONGEST_LABEL else f"{text[: LONGEST_LABEL - 3]}..."


def may_be_shown(name: str, value: object) -> bool:
    """Tell whether an argument is a number, short text that looks like no secret, or a few of those."""
    if isinstance(value, list | tuple):
        return len(value) <= 8 and all(
            not isinstance(v, list | tuple) and may_be_shown(name, v) for v in value
        )
    if isinstance(value, str):
        harmless = value.isprintable() and "@" not in value and not secrets_among({name: value})
        return bool(SLOT.match(value)) or (harmless and len(value) <= LONGEST_LABEL)
    if isinstance(value, int):
        return value.bit_length() <= 64
    return value is None or isinstance(value, float) or getattr(value, "shape", None) == ()


def _signature(function: Callable[..., Any], follow_wrapped: bool) -> inspect.Signature:
    try:
        return inspect.signature(function, follow_wrapped=follow_wrapped)
    except (TypeError, ValueError):  # Some built-in functions have none.
        return inspect.signature(lambda *args, **kwargs: None)
