"""Estimates of how much one workload slows another."""
