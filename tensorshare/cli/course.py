"""The `lessons` command, which copies the course and the manual out of the installed package."""

import shutil
from argparse import Namespace
from pathlib import Path

import tensorshare as ts
from tensorshare.cli.output import Answer

_COURSE = Path(ts.__file__).with_name("_course")


def lessons(args: Namespace) -> Answer:
    """Copy the lessons, with the manual that they link to, into a new folder."""
    folder = Path(args.folder)
    try:
        shutil.copytree(_COURSE, folder, ignore=shutil.ignore_patterns(".*", "__pycache__"))
    except FileExistsError:
        raise ts.InputError(f"{folder} exists, and may hold your work. Name a new folder.") from None
    except OSError as error:
        raise ts.InputError(f"Cannot copy the lessons to {folder}: {error}") from None
    return Answer(
        {"folder": str(folder)}, f"Start `jupyter lab` in {folder}, and open notebooks/01-quickstart.ipynb."
    )
