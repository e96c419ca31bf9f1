"""A Ray cluster's devices. Ray is imported only when one is used."""
