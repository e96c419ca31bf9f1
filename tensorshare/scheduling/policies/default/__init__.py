"""The "tensorshare" policy: try a job, measure it, and keep it or put it back. Start at `controller.py`."""
