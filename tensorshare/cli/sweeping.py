"""Turns the flags that describe a sweep or a search into the arguments of `ts.sweep` or `lab.search`."""

import shlex
from argparse import Namespace
from contextlib import suppress
from typing import Any

import tensorshare as ts
from tensorshare.api.sweep_commands import HYDRA, JOINED, SPACED
from tensorshare.api.sweep_text import configurations_of, space_of, split_values
from tensorshare.api.tuning.searching import NewSearch
from tensorshare.api.tuning.space import is_distribution

STYLES = {"space": SPACED, "equals": JOINED, "hydra": HYDRA}


def is_sweep(args: Namespace) -> bool:
    """Tell whether the flags ask for a sweep. A flag that only a sweep takes is refused without one."""
    if args.grid or args.configuration:
        return True
    for name in (name for name in ("style", "flags", "lists") if getattr(args, name) is not None):
        raise ts.InputError(f"--{name} is for a sweep, so it needs --grid or --configuration.")
    return False


def sweep(args: Namespace, command: str | list[str], options: dict[str, Any]) -> list[ts.Job]:
    """Return a job for each `--configuration` with each combination of the `--grid` values."""
    listed, grid = list(map(_configuration, args.configuration or [""])), _grid(args.grid or [])
    for name in (name for configuration in listed for name in configuration if name in grid):
        raise ts.InputError(f"{name} is both in a --grid and in a --configuration.")
    return ts.sweep(command, configurations_of(grid, listed), **_writing(args), **options)


def is_search(args: Namespace) -> bool:
    """Tell whether the flags ask for a search. A flag that only a search takes is refused without one."""
    if not getattr(args, "sample", None):
        for name in (
            n for n in ("trials", "prune", "seed", "mode", "at") if getattr(args, n, None) is not None
        ):
            raise ts.InputError(
                f"--{name} is for a search, so it needs --sample. A flag of the script's goes after its name."
            )
        return False
    if args.grid or args.configuration:
        raise ts.InputError(
            "A search takes no --grid or --configuration. Give choices as --sample model=a,b."
        )
    return True


def search(args: Namespace, command: str | list[str], options: dict[str, Any]) -> NewSearch:
    """Return the search that `--sample` and its like describe."""
    if "name" in options:
        raise ts.InputError("A search names its jobs itself. To name the run, write --to.")
    space = space_of(_axes("--sample", args.sample))
    goal = (args.metric, args.mode, args.at or "last")
    return NewSearch(command, space, goal, bool(args.prune), args.seed, options | _writing(args))


def trials(args: Namespace) -> int:
    """Return how many trials a search is to have."""
    return 30 if args.trials is None else int(args.trials)


def _writing(args: Namespace) -> dict[str, Any]:
    """Return the arguments that say how values are written into the command, and which get a profile."""
    names = {"flags": _names(args.flags), "lists": _names(args.lists)}
    return {"profile_by": args.profile_by, "style": STYLES.get(args.style), **names}


def _grid(axes: list[str]) -> dict[str, list[str]]:
    """Return the texts of each `--grid`'s values."""
    grid = _axes("--grid", axes)
    for name, texts in grid.items():
        for text in filter(is_distribution, texts):
            raise ts.InputError(
                f"--grid takes values, and {text} is a distribution. To sample it, write "
                f"--sample '{name}={text}' --trials 30 --metric val_loss."
            )
    return grid


def _axes(flag: str, axes: list[str]) -> dict[str, list[str]]:
    found = {name: split_values(text) for name, _, text in (axis.partition("=") for axis in axes)}
    if len(found) < len(axes) or "" in found or not all(map(all, found.values())):
        raise ts.InputError(f"Give each {flag} once, with its values, as in {flag} lr=0.1,0.01.")
    return found


def _configuration(text: str) -> dict[str, str]:
    with suppress(ValueError):  # A quote is not closed.
        settings = [word.partition("=") for word in shlex.split(text)]
        if all(name and equals for name, equals, _ in settings):
            return {name: value for name, _, value in settings}
    raise ts.InputError(f'A --configuration looks like "lr=0.1 model=vit", not {text!r}.')


def _names(given: list[str] | None) -> list[str] | None:
    return None if given is None else [name for text in given for name in text.split(",") if name]
