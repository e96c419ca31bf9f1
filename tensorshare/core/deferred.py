"""Puts off the import of a module until it is used, which keeps each job's keeper small."""

from importlib import import_module
from typing import Any


class Deferred:
    """A stand-in for the module of this name, which imports it when one of its attributes is first read."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        return getattr(import_module(self._name), attribute)
