"""Models of slowdown, fitted to a table of measurements. `fitting.py` shows how the parts go together."""
