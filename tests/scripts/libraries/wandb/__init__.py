"""Stands in for wandb 0.32, whose `init` makes `wandb.log` the bound method of the new run."""

from wandb.sdk.wandb_run import Run


def init():
    globals()["log"] = (run := Run()).log
    return run
