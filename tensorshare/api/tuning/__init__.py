"""`lab.optimize`, which runs the trials of an Optuna study as jobs. The study stays in the caller."""
