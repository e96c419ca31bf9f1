"""Timing pairs on request. To the supervisor, a series of pairs is one job that has its device alone."""
