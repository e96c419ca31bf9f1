"""An extension for Griffe, with which the site shows each docstring's "Example:" as code."""

import griffe


class Examples(griffe.Extension):
    """Griffe reads doctests only under the heading "Examples:"."""

    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        if obj.docstring:
            obj.docstring.value = obj.docstring.value.replace("\nExample:\n", "\nExamples:\n")
