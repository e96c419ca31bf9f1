"""The stored format is the codec's alone, whatever the records call their fields."""

import json
from dataclasses import fields
from typing import get_type_hints

import pytest
from virtual import Cluster, Sim

from tensorshare.runtime.store.codec import FIELDS, decode, decode_tracker, to_json
from tensorshare.scheduling.engine.tracker import Tracker
from tensorshare.scheduling.engine.views import job_view

# These fields are kept in a column, are stored under other keys, or start afresh in a new supervisor.
NOT_KEYS = {
    "Status": {"state"},
    "StepTime": {"blocks", "squares"},
    "Checks": {"just_ended"},
    "Company": {"meeting", "neighbours", "rivalry"},
    "Readings": {"busy_share"},
    "Tracker": {"task", "addresses", "phase", "service", "kind", "sample", "profiler", "ranks"},
}


@pytest.mark.parametrize("kind", FIELDS)
def test_every_field_of_a_stored_record_has_a_key(kind):
    assert {field.name for field in fields(kind)} == set(FIELDS[kind].values()) | NOT_KEYS.get(
        kind.__name__, set()
    )


def test_the_parts_that_are_stored_among_a_records_own_keys_share_no_key():
    def keys(kind):
        hints = get_type_hints(kind)
        return [k for key, name in FIELDS[kind].items() for k in (keys(hints[name]) if "*" in key else [key])]

    assert {"run_s", "ledger"} < set(keys(Tracker))
    assert [kind for kind in FIELDS if len(set(keys(kind))) < len(keys(kind))] == []


def test_records_come_back_as_they_were_stored():
    cluster = Cluster([Sim("a"), Sim("b")]).run(until=20)
    tracker, profile = cluster.engine.running[0], cluster.predictor.profile("test", "a")
    status = tracker.status()
    assert decode(type(status), json.loads(to_json(status)), state=status.state) == status
    assert decode(type(profile), json.loads(to_json(profile))) == profile
    restored = decode_tracker(tracker.task, json.loads(to_json(tracker)))
    assert (restored.status(), job_view(restored)) == (status, job_view(tracker)._replace(busy_share=None))
