import json
import os
import signal
import sys
import tempfile
from importlib.metadata import version

import pytest
from helpers import TESTS
from hypothesis import Phase, settings

import tensorshare as ts
from tensorshare.runtime.hardware import nvml

# Shrinking a failure of a whole simulation can take longer than a test may last.
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    phases=(Phase.explicit, Phase.generate),
)
settings.load_profile("seeded")

# The files that take longest, roughly in that order.
LONGEST = (
    "test_cluster",
    "test_doctor",
    "test_same_training",
    "test_suspending",
    "08-distributed",
    "test_distributed",
    "01-quickstart",
    "test_manual",
    "test_hook_on_cuda",
    "test_engine",
    "test_real_scripts",
    "06-serving",
    "test_stock_script",
    "test_simulation",
    "test_iterations",
    "10-groups",
    "test_launcher",
    "test_browser",
    "09-tuning",
    "11-experiments",
    "test_reading_panels",
    "test_models",
    "test_booked_card",
    "test_hydras_suites",
    "test_mps_training",
    "test_workloads",
    "test_survival",
    "05-suspending-and-fairness",
    "test_panels",
    "03-scheduling",
    "test_results_panel",
    "test_hook",
)


def pytest_configure(config):
    # Each process that imports numpy would otherwise start threads that spin for a tenth of a second.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Notebooks get no fixtures, and would queue for the same core from different workers.
    bookings = tempfile.TemporaryDirectory(prefix="bookings-", ignore_cleanup_errors=True)
    os.environ["TENSORSHARE_BOOKINGS"] = bookings.name
    config.add_cleanup(bookings.cleanup)


def pytest_collection_modifyitems(items):
    """Start the long files early, so that no worker ends on one.

    They mostly compute, and the others mostly wait. So the two kinds alternate, to keep the cores full.
    """
    others = list(dict.fromkeys(item.path for item in items if item.path.stem not in LONGEST))

    def turn(item):
        stem = item.path.stem
        return (LONGEST.index(stem), 0) if stem in LONGEST else (others.index(item.path), 1)

    items.sort(key=turn)


@pytest.fixture(autouse=True)
def _own_cores(request):
    """Quiet tests that run side by side divide the cores, so that each has another as its "cpu:0"."""
    worker = os.environ.get("PYTEST_XDIST_WORKER")
    if not (worker and request.node.get_closest_marker("quiet")):
        yield
        return
    cores = sorted(os.sched_getaffinity(0))
    shares = min(len(cores), int(os.environ["PYTEST_XDIST_WORKER_COUNT"]))
    os.sched_setaffinity(0, cores[int(worker.removeprefix("gw")) % shares :: shares])
    yield
    os.sched_setaffinity(0, cores)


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
    from fake_cards import serving

    with serving(os.environ["FAKE_NVML"]) as name:
        monkeypatch.setenv("FAKE_CARDS_SERVER", name)
        yield fake_gpus
