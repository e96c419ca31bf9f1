"""Runs `tensorshare.runtime.supervisor` for a process of an earlier release."""

import runpy

if __name__ == "__main__":
    runpy.run_module("tensorshare.runtime.supervisor", run_name="__main__")
