"""The two ways to tune with Optuna.

- `lab.search` (space, plan, searching, sampling) runs from the queue, and its study is in the run's agent.
- `lab.optimize` (optimizing, trial_thread, remote_trial, wire) runs the user's own study, in the caller.
"""
