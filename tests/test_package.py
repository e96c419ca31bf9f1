import ast
import doctest
import inspect
import subprocess
import sys
import tomllib

from helpers import TESTS

import tensorshare as ts

ROOT = TESTS.parent
SOURCES = [*ROOT.glob("tensorshare/**/*.py"), *ROOT.glob("hydra_plugins/**/*.py")]


def test_every_package_is_listed_for_the_wheel():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {".".join(init.parent.relative_to(ROOT).parts) for init in SOURCES if init.name == "__init__.py"}
    assert set(listed) == found | {"tensorshare.widgets", "hydra_plugins"}
    assert "hydra_plugins" not in found  # An __init__.py there would hide every other Hydra plugin.


def test_importing_loads_nothing_else_of_ours_and_no_library():
    code = "import sys; before = set(sys.modules); import tensorshare; print(*set(sys.modules) - before)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert [name for name in loaded if name.partition(".")[0] not in sys.stdlib_module_names] == [
        "tensorshare"
    ]


def test_every_export_resolves_and_nothing_else_does():
    typed = {}
    [block] = (node for node in ast.parse(inspect.getsource(ts)).body if isinstance(node, ast.If))
    exec(ast.unparse(block.body), {}, typed)
    assert {name: getattr(ts, name) for name in ts.__all__} == typed
    assert not hasattr(ts, "Engine")


def undocumented(node, public=True):
    for child in node.body:
        if isinstance(child, ast.ClassDef):
            yield from [child.name] * (not ast.get_docstring(child))
            yield from undocumented(child, public and not child.name.startswith("_"))
        elif isinstance(child, ast.FunctionDef) and public and not child.name.startswith("_"):
            yield from [child.name] * (not ast.get_docstring(child))


def test_every_module_class_and_public_function_has_a_docstring():
    trees = {path: ast.parse(path.read_text()) for path in [*SOURCES, *ROOT.glob("widgets/*.py")]}
    assert [path for path, tree in trees.items() if not ast.get_docstring(tree)] == []
    assert [(path.name, name) for path, tree in trees.items() for name in undocumented(tree)] == []


def test_whatever_is_exported_shows_an_example_that_parses():
    exported = [
        getattr(module, name)
        for module in (ts, ts.datasets, ts.widgets, ts.workloads)
        for name in module.__all__
    ]
    exported += [each for name, each in vars(ts.Lab).items() if inspect.isfunction(each) and name[0] != "_"]
    examples = {
        each: doctest.DocTestParser().get_examples(inspect.getdoc(each))
        for each in exported
        if callable(each)
    }
    assert [each for each, lines in examples.items() if not lines] == []
    assert all(ast.parse(line.source) for lines in examples.values() for line in lines)
