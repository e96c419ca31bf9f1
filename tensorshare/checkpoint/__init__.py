"""Saving and restoring a training script from inside. This package needs only the standard library."""
