import json
import os
import signal
import sys
from importlib.metadata import version

import pytest
from helpers import TESTS
from hypothesis import settings

import tensorshare as ts
from tensorshare.runtime.devices import nvml

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

LONGEST = (
    "01-quickstart",
    "test_cluster",
    "test_doctor",
    "test_same_training",
    "08-distributed",
    "test_distributed",
    "test_browser",
    "test_reading_panels",
    "test_panels",
    "test_real_scripts",
    "test_hook_on_cuda",
    "test_stock_script",
    "test_iterations",
    "test_models",
    "test_booked_card",
    "test_survival",
    "test_suspending",
    "05-suspending-and-fairness",
    "06-serving",
    "09-tuning",
    "test_workloads",
    "test_simulation",
    "test_engine",
    "test_hook",
    "03-scheduling",
)


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.stem not in LONGEST)  # so that no worker starts one last


@pytest.fixture(autouse=True)
def _own_bookings(tmp_path_factory, monkeypatch):
    """Tests that run side by side must not wait for each other's labs."""
    monkeypatch.setenv("TENSORSHARE_BOOKINGS", str(tmp_path_factory.mktemp("bookings")))


@pytest.fixture
def open_lab(tmp_path):
    """Makes labs, and ends whatever they still run when the test is over."""
    labs = []

    def make(devices=("cpu:0",), folder="lab", **options):
        labs.append(ts.Lab(tmp_path / folder, devices, **options))
        return labs[-1]

    yield make
    for lab in labs:
        for run in lab.runs():
            run.cancel()


@pytest.fixture
def lab(open_lab):
    return open_lab()


@pytest.fixture
def ctrl_c():
    """Lets SIGINT interrupt this process and its children, which ignore it if started in the background."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def fake_gpus(tmp_path, monkeypatch):
    """Call it with cards, as described in fakes/fake_cards.py and pynvml.py, or with None for no driver."""
    state = tmp_path / "nvml.json"
    monkeypatch.setenv("FAKE_NVML", str(state))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.syspath_prepend(TESTS / "fakes")

    def install(cards):
        state.with_suffix(".new").write_text(json.dumps(cards))
        state.with_suffix(".new").replace(state)

    def forget():
        sys.modules.pop("pynvml", None)
        nvml._library.cache_clear()

    forget()
    yield install
    forget()


@pytest.fixture
def fake_cuda(fake_gpus, monkeypatch):
    """Like `fake_gpus`, and torch in every job then takes those cards for real ones."""
    if "+cpu" not in version("torch"):
        pytest.skip("the stand-in for CUDA goes under torch's CPU build")
    paths = [TESTS / "fakes" / "cuda", TESTS / "fakes", *filter(None, [os.environ.get("PYTHONPATH")])]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, paths)))
    monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)
    return fake_gpus
