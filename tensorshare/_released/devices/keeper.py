"""Runs `tensorshare.runtime.devices.keeper` for a process of an earlier release."""

import runpy

if __name__ == "__main__":
    runpy.run_module("tensorshare.runtime.devices.keeper", run_name="__main__")
