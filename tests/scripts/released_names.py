"""Pickles what a user's policy could hold. The upgrade test runs this under a release.

That is a model with its answers, some plain records, and the path of every class and function that the
release exports or, by its annotations, returns.
"""

import inspect
import pickle
import re
import sys

import tensorshare as ts

found = {}


def visit(thing):
    if not (inspect.isclass(thing) or inspect.isfunction(thing)):
        return
    if thing in found or not thing.__module__.startswith("tensorshare"):
        return
    found[thing] = (thing.__module__, thing.__qualname__)
    if inspect.isfunction(thing):
        follow(thing.__module__, thing.__annotations__.get("return"))
        return
    for base in (base for base in thing.__mro__ if base.__module__.startswith("tensorshare")):
        for name, annotation in inspect.get_annotations(base).items():
            if not name.startswith("_"):
                follow(base.__module__, annotation)
        for name, member in vars(base).items():
            if not name.startswith("_") and inspect.isfunction(function := getattr(member, "fget", member)):
                follow(base.__module__, function.__annotations__.get("return"))


def follow(module, annotation):
    """Visit each class that an annotation names, whether that is a type or a string."""
    for path in re.findall(r"[\w.]+", str(annotation)):
        home, _, name = path.rpartition(".")
        visit(getattr(sys.modules.get(home or module), name, None))


for package in (ts, ts.datasets, ts.workloads):
    for name in set(package.__all__) - {"widgets"}:
        visit(getattr(package, name))
table = ts.datasets.bundled()
model = ts.fit(table.hold_out(table.families[table.jobs[0]], []), "completion")
records = [ts.Job("true"), ts.Objective(0.1), ts.Placement("a")]
held = (model, model.predict(), model.predict().to_frame().upper.tolist(), records)
pickle.dump((sorted(found.values()), pickle.dumps(held)), sys.stdout.buffer)
