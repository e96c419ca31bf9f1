"""The objects and functions that a user calls: `Lab`, `Run`, sweeps, simulations and their results."""
