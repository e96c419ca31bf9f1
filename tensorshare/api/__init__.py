"""What a user holds and calls: `Lab`, `Run`, sweeps, simulations and their result tables."""
