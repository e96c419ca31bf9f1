"""Seeded simulations give the results that are on record."""

import json

import pytest
import recorded

RECORD = json.loads(recorded.RECORD.read_text())


@pytest.mark.parametrize("case", recorded.cases())
def test_a_simulation_gives_its_recorded_result(case):
    assert recorded.play(case) == pytest.approx(RECORD[case], rel=1e-7)
