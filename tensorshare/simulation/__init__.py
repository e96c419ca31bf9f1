"""The live engine and policies on a virtual clock. Only `device.py` reads the truth."""
