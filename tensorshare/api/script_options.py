"""Finds how a script's argparse or click options take their values, by reading it and never running it."""

import ast
import shlex
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from tensorshare.core.job import Job

_MOST_BYTES = 2**20  # A larger script is not read.
_PLAIN_TYPES = ("int", "float", "str", "bool", "Path", "pathlib.Path")
_STORES = {"'store_true'": True, "'store_false'": False}

Kind = Literal["flag", "list", "repeated", "bool", "word"]


class Option(NamedTuple):
    """How an option takes its value.

    Attributes:
        name: The option as it is written, such as "--batch-size".
        kind: A "flag" takes no value, a "list" takes several words, and a "repeated" option is given once for
            each. A "bool" has argparse's `type=bool`, and a "word" is any other. None means uncertain.
        switches: For a flag, the words that give each truth value that it can have.
        default: The source code of the value that the script has without the option.
        reader: The source code of the option's `type`.
    """

    name: str
    kind: Kind | None = None
    switches: Mapping[bool, Sequence[str]] = {}
    default: str = "None"
    reader: str = "str"


class Script(NamedTuple):
    """What a script's own file says about its arguments.

    Attributes:
        options: Its options, by each name as written, and by the variable that each one sets.
        uses_hydra: True if Hydra reads all of its arguments.
        knows_none: True if it may take the word None to mean None.
    """

    options: Mapping[str, Option] = {}
    uses_hydra: bool = False
    knows_none: bool = False

    def option(self, key: str) -> Option | None:
        """Return the option that takes a sweep's parameter, if the script declares one."""
        named, variable = self.options.get(f"--{key}"), self.options.get(key.replace("-", "_"))
        return variable if variable and (not named or named.kind == variable.kind == "flag") else named

    def reads_none(self, option: Option | None) -> bool:
        """Tell whether the word None may give an option the value None."""
        if option is None:
            return self.knows_none
        return option.reader not in _PLAIN_TYPES or (self.knows_none and option.reader == "str")


def read_script(job: Job, snapshot: str = "") -> Script:
    """Return what the job's script declares, as a snapshot has it if one does. It may be nothing."""
    try:
        if (file := _script(job)) and (copy := Path(f"{snapshot}{file.resolve()}")).exists():
            file = copy
        if file is None or file.stat().st_size > _MOST_BYTES:
            return Script()
        nodes = list(ast.walk(ast.parse(file.read_bytes())))
    except (OSError, SyntaxError, ValueError, RecursionError):
        return Script()
    calls = defaultdict(list)
    for node in nodes:
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            calls[node.func.attr].append(node)
    defaults = {name: value for call in calls["set_defaults"] for name, value in _settings(call).items()}
    declared = defaultdict(list)
    for call in [*calls["add_argument"], *calls["option"]]:
        for key, option in _declared(call, defaults).items():
            declared[key].append(option)
    options = {key: _merged(found) for key, found in declared.items()}
    uses_hydra = not options and any(ast.unparse(call.func) == "hydra.main" for call in calls["main"])
    has_word = any(isinstance(node, ast.Constant) and node.value in ("None", "none") for node in nodes)
    # Fire and tyro read the word None themselves.
    return Script(options, uses_hydra, (has_word and bool(options)) or bool(calls["Fire"] or calls["cli"]))


def _script(job: Job) -> Path | None:
    """Return the file of the script or module that the command ends with, if that is certain."""
    words = shlex.split(job.cmd.rpartition("&&")[2]) if isinstance(job.cmd, str) else list(job.cmd)
    if "-c" in words[1:2]:  # The script is named in a line for another shell.
        words = words[2].split() if words[2:] else []
    if "cd" in (job.cmd.split() if isinstance(job.cmd, str) else []) + words:
        return None
    for before, word in zip(["", *words], words, strict=False):
        if word.endswith(".py"):
            return job.cwd / word
        if before == "-m" and (module := job.cwd / f"{word.replace('.', '/')}.py").is_file():
            return module
    return None


def _settings(call: ast.Call) -> dict[str | None, str]:
    return {keyword.arg: ast.unparse(keyword.value) for keyword in call.keywords}


def _declared(call: ast.Call, defaults: Mapping[str | None, str]) -> dict[str, Option]:
    """Return the option that a call declares, by each of its names and by its variable."""
    words = [str(arg.value) for arg in call.args if isinstance(arg, ast.Constant)]
    names = {on.strip(): off.strip() for on, _, off in (w.partition("/") for w in words) if on[:1] == "-"}
    if not names:
        return {}
    settings, first = _settings(call), next((name for name in names if name[:2] == "--"), next(iter(names)))
    variable = settings.get("dest", next((word for word in words if word.isidentifier()), first))
    variable = variable.strip("'-").replace("-", "_")
    action = settings.get("action", "")
    stores = _STORES.get(action, True)
    default = defaults.get(
        variable, settings.get("default", str(not stores) if action in _STORES else "None")
    )
    if settings.get("required") == "True":
        default = "required"
    kind = "flag" if any(names.values()) else _kind(settings, ast.unparse(call.func).endswith("add_argument"))
    found = {}
    for name, opposite in names.items():
        off = f"--no-{name[2:]}" if action.endswith("BooleanOptionalAction") else opposite
        switches = {True: [name], False: [off] if off else []}
        found[name] = Option(name, kind, switches, default, settings.get("type", "str"))
    found[variable] = found[first]
    if action in _STORES:  # Leaving the flag out gives the other truth value, unless the default is this one.
        switches = {stores: [first]} | ({} if default == str(stores) else {not stores: []})
        found[variable] = found[first]._replace(switches=switches)
    return found


def _merged(options: Sequence[Option]) -> Option:
    """Return one option for several with one name, or one variable, as --amp and --no-amp have."""
    if len({option.kind for option in options}) > 1:
        return options[0]._replace(kind=None)
    switches = [switch for option in options for switch in option.switches.items()]
    return options[0]._replace(switches=dict(sorted(switches, key=lambda switch: len(switch[1]))))


def _kind(settings: Mapping[str | None, str], is_argparse: bool) -> Kind | None:
    action, nargs = settings.get("action", "'store'"), settings.get("nargs", "'?'")
    is_flag = action in (*_STORES, "'store_const'") or action.endswith("BooleanOptionalAction")
    if is_flag or settings.get("is_flag") == "True":
        return "flag"
    # With a parser of its own, such as json.loads, each word may be a whole list.
    is_plain = settings.get("type", "str") in _PLAIN_TYPES
    if nargs in ("'+'", "'*'") or nargs.isdigit():
        return "list" if is_plain else None
    if action == "'append'" or settings.get("multiple") == "True":
        return "repeated" if is_plain else None
    if None in settings or action != "'store'" or nargs != "'?'":
        return None
    return "bool" if is_argparse and settings.get("type") == "bool" else "word"
