"""NVIDIA's Multi-Process Service (MPS): a private daemon, and the rules that keep its clients safe."""
