"""Types, protocols and errors. Imports nothing else of ours."""
