"""The runtime, which steps the engine on the real clock, with real processes, devices and files."""
