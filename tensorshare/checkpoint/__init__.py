"""Saves and restores a training script from inside. It needs the standard library alone."""
