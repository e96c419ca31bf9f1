"""Packs jobs onto devices by their utilisation over time. Start at `methods.py`."""
