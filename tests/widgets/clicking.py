"""Drives panels through their widgets, with no browser."""

import threading

import ipywidgets
import pytest
from helpers import until

from tensorshare.widgets import panel as panels


@pytest.fixture(autouse=True)
def closed_afterwards():
    yield
    for panel in list(panels._open):
        panel.close()


def inside(widget):
    yield widget
    for child in getattr(widget, "children", ()):
        yield from inside(child)


def control(panel, label):
    return next(w for w in inside(panel) if getattr(w, "description", None) == label)


def press(panel, label):
    until(lambda: not any(thread.name == f"tensorshare {label}" for thread in threading.enumerate()))
    button = control(panel, label)
    until(lambda: not button.disabled and button.layout.display is None)
    button.click()


def shown(panel):
    texts = [w.value for w in inside(panel) if isinstance(w, ipywidgets.HTML)]
    return " ".join([*texts, *(spec for w in inside(panel) for spec in getattr(w, "specs", ()))])


def sees(panel, text):
    until(lambda: text in shown(panel), 60)
