"""The types, protocols and errors that all layers share. This package imports no other of tensorshare's."""
