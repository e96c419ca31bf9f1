"""Runs `tensorshare.runtime.measuring.process` for a process of an earlier release."""

import runpy

if __name__ == "__main__":
    runpy.run_module("tensorshare.runtime.measuring.process", run_name="__main__")
