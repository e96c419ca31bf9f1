"""A program that has a lab open reads, copies or deletes the store's files."""

import gc
import shutil
import subprocess
import sys

import psutil
import pytest

from tensorshare.runtime.store import Store


def name_elsewhere(folder, name):
    """Adds a workload from another process, which then closes the store."""
    code = (
        "import pathlib, sys; from tensorshare.runtime.store import Store; "
        "Store(pathlib.Path(sys.argv[1])).measurements.name_workload(sys.argv[2], sys.argv[2], 'family')"
    )
    subprocess.run([sys.executable, "-c", code, folder, name], check=True)


def names(store):
    return list(store.measurements.workloads())


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "lab").mkdir()
    return tmp_path / "lab"


def test_a_program_that_copies_its_open_lab_loses_no_write_of_its_own_or_of_others(folder, tmp_path):
    store, closed_early = Store(folder), Store(folder)
    store.measurements.name_workload("a", "a", "family")
    del closed_early
    gc.collect()
    shutil.copytree(folder, tmp_path / "copy")
    name_elsewhere(folder, "b")
    name_elsewhere(folder, "c")
    store.measurements.name_workload("d", "d", "family")
    name_elsewhere(folder, "e")
    assert names(store) == list("abcde")
    assert not store.db.faults()
    assert names(Store(tmp_path / "copy")) == ["a"]


def test_a_closed_store_is_one_whole_file_and_keeps_no_descriptor(folder):
    stores = [Store(folder), Store(folder)]
    stores[0].measurements.name_workload("a", "a", "family")
    stores.clear()
    gc.collect()
    assert [file.name for file in folder.glob("lab.sqlite*")] == ["lab.sqlite"]
    assert not [file for file in psutil.Process().open_files() if file.path.startswith(str(folder))]
    assert names(Store(folder)) == ["a"]


def test_a_store_that_was_deleted_while_open_can_be_made_again(folder):
    old = Store(folder)
    for name in "abc":
        old.measurements.name_workload(name, name, "family")
    (folder / "lab.sqlite").unlink()
    new = Store(folder)
    new.measurements.name_workload("d", "d", "family")
    del old
    gc.collect()
    name_elsewhere(folder, "e")
    assert names(new) == ["d", "e"]
    assert not new.db.faults()
