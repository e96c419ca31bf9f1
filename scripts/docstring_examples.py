"""An extension for Griffe, with which the site lists the exports and shows each "Example:" as code."""

import griffe

import tensorshare


class Examples(griffe.Extension):
    """Griffe reads doctests only under the heading "Examples:"."""

    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        if obj.docstring:
            obj.docstring.value = obj.docstring.value.replace("\nExample:\n", "\nExamples:\n")

    def on_module_members(self, *, mod: griffe.Module, **_: object) -> None:
        if mod.path == "tensorshare":  # Its `__all__` is computed, which Griffe cannot follow.
            mod.exports = list(tensorshare.__all__)
