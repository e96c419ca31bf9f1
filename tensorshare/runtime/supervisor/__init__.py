"""The detached process that steps the engine. Clients reach it through the store alone."""
