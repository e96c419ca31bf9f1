"""Stands in for scikit-learn 1.9, whose `_fit_context` validates each `fit` and the first `partial_fit`."""
