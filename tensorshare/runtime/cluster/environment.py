"""Gives a Ray worker the environment of `ray start`, so that jobs inherit no worker's settings."""

import os

import psutil

_JEMALLOC_MARK = "RAY_LD_PRELOAD_ON_WORKERS"


def restore() -> None:
    """Undo Ray's OMP_NUM_THREADS, CUDA_VISIBLE_DEVICES and the rest. A worker's parent is the raylet."""
    original = psutil.Process(os.getppid()).environ()
    # Unless the user preloads a library, Ray preloads jemalloc into the raylet, and sets this mark.
    if original.get(_JEMALLOC_MARK) == "0" and "jemalloc" in original.get("LD_PRELOAD", ""):
        del original[_JEMALLOC_MARK], original["LD_PRELOAD"]
    for name in os.environ.keys() - original.keys():
        del os.environ[name]
    os.environ.update({name: value for name, value in original.items() if os.environ.get(name) != value})
