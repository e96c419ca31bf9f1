import subprocess
import sys
import tomllib

from helpers import TESTS

import tensorshare as ts

ROOT = TESTS.parent


def test_every_package_is_listed_for_the_wheel():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {
        ".".join(init.parent.relative_to(ROOT).parts) for init in ROOT.glob("tensorshare/**/__init__.py")
    }
    assert set(listed) == found | {"tensorshare.widgets"}


def test_importing_loads_nothing_else_of_ours_and_no_library():
    code = "import sys; before = set(sys.modules); import tensorshare; print(*set(sys.modules) - before)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert [name for name in loaded if name.partition(".")[0] not in sys.stdlib_module_names] == [
        "tensorshare"
    ]


def test_every_export_resolves_and_nothing_else_does():
    assert all(getattr(ts, name) for name in ts.__all__)
    assert not hasattr(ts, "Engine")
