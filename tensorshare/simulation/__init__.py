"""The simulator, which runs the live engine and policies on a virtual clock.

The *truth* is how fast jobs really are, alone and in pairs (`world.py`). The simulated devices (`device.py`)
act on it, and the engine sees only their samples. To follow one simulation, start at `scenario.py`.
"""
