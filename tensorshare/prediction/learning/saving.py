"""The zip file of a saved model. Each part is in its library's own format, and opening it runs no code.

The completion and the calibration are solved again, so a change to them or the features needs a new VERSION.
"""

import io
import json
import os
import zipfile
import zlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from tensorshare.core.errors import InputError
from tensorshare.core.files import replace_files
from tensorshare.datasets.tables.measurements import Measurements
from tensorshare.datasets.tables.reading import read_measurements
from tensorshare.prediction.learning.conformal import Method
from tensorshare.prediction.learning.learners import MODELS, Learner, library
from tensorshare.prediction.learning.trials import Trials, Validation

VERSION = 2
# The formats hold the same parts, and differ in how a model is calibrated from them.
METHODS = {1: Method(floor=0.3, selective=False, falls_back=False), VERSION: Method()}
MOST_MIB = 512  # A file that unpacks to more than this is refused.
_MANIFEST, _TRIALS, _PREDICTED = "model.json", "trials.npz", "predicted.npz"
_TABLE = ("solo.csv", "pairs.csv")

Built = TypeVar("Built")


class ModelParts(NamedTuple):
    """What a file holds of a model, in the order of `Model`'s arguments."""

    table: Measurements
    name: str
    coverage: float
    learners: Mapping[str, Learner]
    validation: Validation | None
    version: int


def save(model: ModelParts, path: str | os.PathLike[str]) -> None:
    """Write a model's parts to one zip file, which replaces any earlier one only once it is whole."""
    manifest = {
        "version": model.version,
        "model": model.name,
        "coverage": model.coverage,
        "credit": model.table.credit,
    }
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(_MANIFEST, json.dumps(manifest, indent=1))
        for name, text in zip(_TABLE, model.table.csv_texts(), strict=True):
            archive.writestr(name, text)
        for name, learner in model.learners.items():
            archive.writestr(library(name).FILE, learner.to_bytes())
        if validation := model.validation:
            trials = replace(validation.trials, features=validation.trials.features[:, :0])
            for name, arrays in ((_TRIALS, vars(trials)), (_PREDICTED, dict(validation.predicted))):
                with archive.open(name, "w") as file:
                    np.savez(file, **arrays)
    replace_files([(path, packed.getvalue())])


def load(path: str | os.PathLike[str], build: Callable[..., Built]) -> Built:
    """Read a model's parts and pass them to `build`. Parts that it cannot use count as a damaged file."""
    try:
        with zipfile.ZipFile(Path(path).expanduser()) as archive:
            return build(*_unpack(archive))
    except InputError as error:
        raise InputError(f"Cannot open the model {path}: {error}") from error
    except ImportError as error:
        raise InputError(f"The model {path} needs {error.name}, which is not installed.") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except (zipfile.BadZipFile, zlib.error, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is not a saved model, or is damaged: {error}") from error


def _unpack(archive: zipfile.ZipFile) -> ModelParts:
    if sum(entry.file_size for entry in archive.infolist()) > MOST_MIB << 20:
        raise InputError(f"it unpacks to over {MOST_MIB} MiB.")
    manifest = json.loads(archive.read(_MANIFEST))
    if manifest["version"] > VERSION:
        raise InputError(
            f"it has format version {manifest['version']}, and this tensorshare reads up to {VERSION}. "
            "Upgrade tensorshare."
        )
    table = read_measurements(*(io.StringIO(archive.read(name).decode()) for name in _TABLE))
    table.credit, name = manifest["credit"], manifest["model"]
    if _TRIALS not in archive.namelist():
        return ModelParts(table, name, manifest["coverage"], {}, None, manifest["version"])
    trials, predicted = (
        dict(np.load(io.BytesIO(archive.read(part)), allow_pickle=False)) for part in (_TRIALS, _PREDICTED)
    )
    learners = {each: library(each).from_bytes(archive.read(library(each).FILE)) for each in MODELS[name]}
    validation = Validation(Trials(**trials), predicted)
    return ModelParts(table, name, manifest["coverage"], learners, validation, manifest["version"])
