"""Traces: when jobs arrived and how long they were, as DataFrames of one layout."""
