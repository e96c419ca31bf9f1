"""Decides which jobs run where, and which must pause. Nothing here reads a clock or touches a process."""
