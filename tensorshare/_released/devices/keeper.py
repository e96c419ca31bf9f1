"""Runs `tensorshare.runtime.keeper.main` for a process of an earlier release."""

import runpy

if __name__ == "__main__":
    runpy.run_module("tensorshare.runtime.keeper.main", run_name="__main__")
