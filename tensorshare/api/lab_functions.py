"""The methods of `Lab` that run Python functions for other libraries."""


class FunctionMethods:
    """The part of `Lab` that serves `concurrent.futures` and Optuna."""
