"""Hydra's own suites for launcher plugins."""

import pytest
from hydra.core.plugins import Plugins
from hydra.test_utils.launcher_common_tests import (
    BatchedSweeperTestSuite,
    IntegrationTestSuite,
    LauncherTestSuite,
)

ON_A_CORE = ["hydra.launcher.devices=cpu:0"]
Plugins.instance()  # The suites restore the state that they find, so the plugins must be in it.


@pytest.fixture(autouse=True)
def _own_default_lab(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("data")))


@pytest.fixture
def launcher_name():
    return "tensorshare"


class TestLauncher(LauncherTestSuite):
    @pytest.fixture
    def overrides(self):
        return [*ON_A_CORE]


class TestBatches(BatchedSweeperTestSuite):
    @pytest.fixture
    def overrides(self):
        return [*ON_A_CORE, "hydra.sweeper.max_batch_size=2"]


@pytest.mark.parametrize(
    ("task_launcher_cfg", "extra_flags"), [({}, ["-m", "hydra/launcher=tensorshare", *ON_A_CORE])]
)
class TestIntegration(IntegrationTestSuite):
    test_custom_task_name = None  # Its cases try how Hydra names a task, in which a launcher has no part.
