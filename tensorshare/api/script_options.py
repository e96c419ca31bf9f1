"""Finds how a script's argparse or click options take their values, by reading it and never running it."""

import ast
import shlex
from pathlib import Path

from tensorshare.core.job import Job

_MOST_BYTES = 2**20  # A larger script is not read.


def declared_options(job: Job) -> dict[str, str]:
    """Return the kind of each `--name` that the job's script declares in its own file, by that name.

    A "flag" takes no value, and a "negatable" one also has `--no-name`. A "list" takes several words, a
    "bool" has `type=bool`, and a "word" is any other. An option whose kind is not certain is left out.
    """
    try:
        script = _script(job)
        if script is None or script.stat().st_size > _MOST_BYTES:
            return {}
        tree = ast.parse(script.read_bytes())
    except (OSError, SyntaxError, ValueError, RecursionError):
        return {}
    kinds: dict[str, set[str | None]] = {}
    for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
        if isinstance(call.func, ast.Attribute) and call.func.attr in ("add_argument", "option"):
            settings = {keyword.arg: ast.unparse(keyword.value) for keyword in call.keywords}
            for name in (str(arg.value) for arg in call.args if isinstance(arg, ast.Constant)):
                if name.startswith("--"):
                    kinds.setdefault(name[2:], set()).add(_kind(settings))
    return {name: kind for name, found in kinds.items() if len(found) == 1 and (kind := found.pop())}


def _script(job: Job) -> Path | None:
    """Return the file of the script or module that the command ends with, if that is certain."""
    if isinstance(job.cmd, str) and "cd" in job.cmd.split():
        return None
    words = shlex.split(job.cmd.rpartition("&&")[2]) if isinstance(job.cmd, str) else job.cmd
    for before, word in zip(["", *words], words, strict=False):
        if word.endswith(".py"):
            return job.cwd / word
        if before == "-m" and (module := job.cwd / f"{word.replace('.', '/')}.py").is_file():
            return module
    return None


def _kind(settings: dict[str | None, str]) -> str | None:
    action, nargs = settings.get("action", "'store'"), settings.get("nargs", "'?'")
    if action in ("'store_true'", "'store_false'", "'store_const'") or settings.get("is_flag") == "True":
        return "flag"
    if action.endswith("BooleanOptionalAction"):
        return "negatable"
    if nargs in ("'+'", "'*'") or nargs.isdigit():
        # With a parser of its own, such as json.loads, each word may be a whole list.
        return "list" if settings.get("type", "str") in ("int", "float", "str", "Path") else None
    if None in settings or action != "'store'" or nargs != "'?'":
        return None
    return "bool" if settings.get("type") == "bool" else "word"
