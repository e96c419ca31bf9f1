"""The keeper, which is the parent process of one job, and the supervisor's handle on it."""
