"""Steps the engine on the real clock, with real processes, devices and files."""
