"""Real devices, and the processes that run on them."""
