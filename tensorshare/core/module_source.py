"""Reads from the source of a user's module what it imports, and which values a fresh import would give."""

import ast
import dis
import functools
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from importlib.machinery import PathFinder
from importlib.util import resolve_name
from pathlib import Path
from types import CodeType
from typing import Any

_INSTALLED = tuple({sys.prefix + "/lib", sys.base_prefix + "/lib"})
_OURS = ("__main__", "__mp_main__", "tensorshare", "_tensorshare", "hydra_plugins")
# An assignment that calls nothing else has no side effect, so it can be run again.
_HARMLESS = frozenset(
    """int float str bool len min max dict list tuple set get getenv lower upper strip split join Path resolve
    absolute dirname abspath realpath expanduser getcwd cwd home cpu_count device is_available
    device_count""".split()  # noqa: SIM905
)
_MUTATORS = frozenset(("append", "extend", "insert", "add", "update", "setdefault"))


def is_own(file: str) -> bool:
    """Tell whether a file is Python source of the user's own, and not part of an installed library."""
    return file.endswith(".py") and not file.startswith(_INSTALLED) and "-packages/" not in file


def own_file(name: str) -> str | None:
    """Return the file of a module of the user's own, without importing it, or None for any other name."""
    top = name.partition(".")[0]
    if top in _OURS:
        return None
    if name in sys.modules:
        file = getattr(getattr(sys.modules[name], "__spec__", None), "origin", None)
    else:
        folders, file = sys.path, None
        for part in name.split("."):
            spec = PathFinder.find_spec(part, folders)
            folders, file = list((spec and spec.submodule_search_locations) or ()), spec and spec.origin
    return file if file and is_own(file) else None


def all_code(code: CodeType) -> Iterator[CodeType]:
    """Yield some code, and that of all the functions and classes which it defines."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from all_code(constant)


@functools.lru_cache(maxsize=4096)
def imports_of(code: CodeType, package: str = "") -> tuple[str, ...]:
    """Return the names that some code may import. Those after `from x import` may not be modules."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    names = []
    for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname == "IMPORT_NAME":
            with suppress(ImportError):  # The import is relative, and the package is unknown.
                name = resolve_name("." * level.argval + step.argval, package)
                names += [name, *(f"{name}.{member}" for member in members.argval or ())]
    if {"import_module", "__import__"}.intersection(code.co_names):
        texts = (text.strip(".") for text in code.co_consts if isinstance(text, str))
        names += [text for text in texts if all(map(str.isidentifier, text.split(".")))]
    return tuple(names)


class Source:
    """What the text of a module says.

    Attributes:
        code: The code of the module, and of all that it defines.
        written: The variables and attributes that it fills or changes after they are first made.
        placed: Its variables that follow from the environment or its own path, which may differ in a job.
        computed: The parameters whose defaults it works out from other variables.
        opened: By variable, the name of each file that it opens under a fixed name.
    """

    def __init__(self, text: bytes, file: str) -> None:
        tree = ast.parse(text)
        self.code = list(all_code(compile(tree, file, "exec", dont_inherit=True)))
        self.written = {name for node in ast.walk(tree) for name in _written_by(node)}
        self._stored = Counter(name for code in self.code for name in _stored_by(code, code is self.code[0]))
        self._hides_names = bool({"globals", "exec", "setattr"}.intersection(self.code[0].co_names)) or any(
            isinstance(node, ast.alias) and node.name == "*" for node in ast.walk(tree)
        )
        self._imports = [each for each in tree.body if isinstance(each, ast.Import | ast.ImportFrom)]
        self._assignments = [
            compile(ast.Module([each], []), file, "exec", dont_inherit=True)
            for each in tree.body
            if _is_harmless(each)
        ]
        self.placed = {"environ", "getenv", "__file__"}
        for assignment in self._assignments:
            if self.placed.intersection(assignment.co_names):
                self.placed.update(_stored_by(assignment))
        self.computed = {
            name
            for node in ast.walk(tree)
            for name, default in _defaults_in(node)
            if (names := set(map(_last_name, ast.walk(default))) - {""}) and self.placed.isdisjoint(names)
        }
        self.opened = {}
        for statement in tree.body:
            match statement:
                case ast.Assign([ast.Name(name)], ast.Call(ast.Name("open"), [ast.Constant(path), *_])):
                    self.opened[name] = path

    def may_define(self, name: str) -> bool:
        """Tell whether the module's own code may give it this attribute."""
        return self._hides_names or name in self._stored

    def has_other(self, code: CodeType) -> bool:
        """Tell whether the module defines a function of this code's name, and none with this very code."""
        namesakes = [each for each in self.code if each.co_qualname == code.co_qualname]
        return bool(namesakes) and _meaning(code) not in map(_meaning, namesakes)

    def initial_values(self, file: str) -> dict[str, Any]:
        """Return those of the module's variables that can be worked out without running the rest of it."""
        values: dict[str, Any] = {"__file__": file}
        for statement in self._imports:
            for alias in statement.names:
                with suppress(KeyError, AttributeError):
                    if isinstance(statement, ast.Import):
                        name = alias.name if alias.asname else alias.name.partition(".")[0]
                        if not own_file(name):
                            values[alias.asname or name] = sys.modules[name]
                    elif not (statement.level or own_file(name := statement.module or "")):
                        values[alias.asname or alias.name] = vars(sys.modules[name])[alias.name]
        elsewhere = self._stored - Counter(name for each in self._assignments for name in _stored_by(each))
        for assignment in self._assignments:
            try:
                exec(assignment, values)
            except Exception:  # It needs a value that is not known.
                elsewhere.update(_stored_by(assignment))
            for name in elsewhere.keys() & _stored_by(assignment):
                values.pop(name, None)
        return values


def source_of(file: str) -> Source | None:
    """Return what a module's file says, or None if it cannot be read. A job's import then reports that."""
    try:
        return _source(Path(file).read_bytes(), file)
    except (OSError, SyntaxError, ValueError):
        return None


_source = functools.lru_cache(maxsize=1024)(Source)


@functools.lru_cache(maxsize=4096)
def _meaning(code: CodeType) -> tuple[object, ...]:
    """Return what some code does, which a comment or a move within its file does not change."""
    meaning: list[object] = []
    for step in dis.get_instructions(code):
        value = None if step.opcode in dis.hasjrel else step.argval
        # IPython's autoreload compiles a function by itself, and Python then calls methods in another way.
        if step.opname not in ("NOP", "EXTENDED_ARG", "PUSH_NULL"):
            name = step.opname.replace("LOAD_METHOD", "LOAD_ATTR")
            meaning.append((name, _meaning(value) if isinstance(value, CodeType) else value))
    return tuple(meaning)


def _last_name(node: ast.AST) -> str:
    return getattr(node, "id", None) or getattr(node, "attr", "")


@functools.lru_cache(maxsize=4096)
def _stored_by(code: CodeType, is_top_level: bool = True) -> tuple[str, ...]:
    """Return the name in each assignment that some code makes to a variable of its module."""
    stores = ("STORE_GLOBAL", "STORE_NAME") if is_top_level else ("STORE_GLOBAL",)
    return tuple(step.argval for step in dis.get_instructions(code) if step.opname in stores)


def _defaults_in(node: ast.AST) -> list[tuple[str, ast.expr]]:
    if isinstance(node, ast.AnnAssign) and node.value:  # This may be a field of a dataclass.
        return [(_last_name(node.target), node.value)]
    if not isinstance(node, ast.arguments):
        return []
    positional = zip(reversed([*node.posonlyargs, *node.args]), reversed(node.defaults), strict=False)
    pairs = [*positional, *zip(node.kwonlyargs, node.kw_defaults, strict=True)]
    return [(parameter.arg, default) for parameter, default in pairs if default]


def _is_harmless(statement: ast.stmt) -> bool:
    nodes = list(ast.walk(statement))
    if not all(isinstance(n, ast.Assign | ast.AnnAssign | ast.If) for n in nodes if isinstance(n, ast.stmt)):
        return False
    return not any(map(_changes_a_part, nodes)) and all(
        _last_name(node.func) in _HARMLESS for node in nodes if isinstance(node, ast.Call)
    )


def _changes_a_part(node: ast.AST) -> bool:
    return isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store)


def _written_by(node: ast.AST) -> list[str]:
    if isinstance(node, ast.Global):
        return node.names
    if isinstance(node, ast.Attribute) and node.attr in _MUTATORS:
        return [_last_name(node.value)]
    if isinstance(node, ast.FunctionDef) and "cached_property" in map(_last_name, node.decorator_list):
        return [node.name]
    if _changes_a_part(node):
        return [_last_name(node.value if isinstance(node, ast.Subscript) else node)]
    return []
