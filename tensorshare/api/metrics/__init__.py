"""Finds, names and compares the metrics of a run's jobs.

| Module | Job |
|---|---|
| numbers, printed, patterns | Find values in a line of a log, by name or by a user's pattern. |
| sources, reading | Read each of a job's files once, and keep an index of it. |
| names, settings | Decide what metrics and parameters are called, and which one a user means. |
| best, ranking | Compare jobs, or settings over their seeds. |
| tables | Put those together for `Run`. |
"""
