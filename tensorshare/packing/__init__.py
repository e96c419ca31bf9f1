"""The packing of jobs onto devices by their utilisation over time. Start reading at `methods.py`."""
