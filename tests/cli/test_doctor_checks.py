"""Each check of `doctor --full` passes sound figures, and tells of each way in which they can be wrong."""

from dataclasses import replace

import pytest

from tensorshare.cli.checkup import checks
from tensorshare.cli.checkup.checks import Account, Outcome, Step
from tensorshare.core.records import DeviceInfo, Status
from tensorshare.runtime.mps.attachment import UNATTACHED

CARD, CORE = DeviceInfo("cuda:0", "GPU-a", "Fake GPU"), DeviceInfo("cpu:0", "CPU-3", "CPU core")
PROFILE = {"step_s": 0.041, "busy_share": 0.42, "peak_memory_mib": 1200.0}


def steps(since=0.0, until=10.0, step_s=0.04, still=(0.0, 0.0)):
    ends = [since + count * step_s for count in range(round((until - since) / step_s))]
    return [Step(at, 0.016, 1) for at in ends if not still[0] < at < still[1]]


OWN = Account(
    steps(), cards=["a"], validations=2, pids=[1, 2, 3], resident_mib=[400, 300, 300], reserved_mib=600
)
ON_CORE = replace(OWN, cards=[], cores=[3], reserved_mib=None)
PAUSED = replace(OWN, steps=steps(still=(2.1, 6.1)))
SLOWED = replace(OWN, steps=steps(step_s=0.06))
CROWDED = replace(OWN, steps=[*steps(0, 2, 0.08), *steps(2, 6), *steps(6, 10, 0.08)])
TWO_EPOCHS = replace(OWN, steps=[*steps(0, 1), *(step._replace(epoch=2) for step in steps(1.98, 3))])
REFUSED = Account(granted_mib=128, refused_mib=512)


def job(own=OWN, **changes):
    sound = Status("done", steps_done=len(own.steps), partners=("a",), paused_s=4.0, slowdown=1.05)
    return Outcome("a", replace(sound, **changes), own)


def crashed(own=OWN, error="exited with code 1. Last output:\nTraceback\nRuntimeError: worker killed"):
    return job(own, state="failed", error=error)


CASES = [
    ("ok", "2 of 2", checks.loaders, job(), 2),
    ("fault", "worker killed", checks.loaders, crashed(), 2),
    ("fault", "--shm-size", checks.loaders, crashed(), 2),
    ("fault", "1 of 2", checks.loaders, job(replace(OWN, validations=1)), 2),
    ("fault", "0 loader workers", checks.loaders, job(replace(OWN, pids=[1])), 2),
    ("ok", "had GPU-a", checks.placement, OWN, CARD),
    ("fault", "GPU-a was booked, and the job had GPU-b", checks.placement, replace(OWN, cards=["b"]), CARD),
    ("fault", "saw 2", checks.placement, replace(OWN, cards=["a", "b"]), CARD),
    ("fault", "saw 0", checks.placement, ON_CORE, CARD),
    ("warning", "cannot tell", checks.placement, replace(OWN, cards=[""]), CARD),
    ("warning", "cannot tell", checks.placement, OWN, replace(CARD, address="MIG-a")),
    ("ok", "core 3", checks.placement, ON_CORE, CORE),
    ("fault", "[2, 3]", checks.placement, replace(ON_CORE, cores=[2, 3]), CORE),
    ("fault", "1 GPUs", checks.placement, replace(ON_CORE, cards=["a"]), CORE),
    ("ok", "250 reported, 250", checks.step_count, job()),
    ("fault", "251 reported, 250", checks.step_count, job(steps_done=251)),
    ("fault", "0 reported, 0", checks.step_count, job(Account())),
    ("ok", "41.0 ms reported, 40.0 ms", checks.step_time, PROFILE, OWN),
    ("ok", "40.0 ms by", checks.step_time, PROFILE, TWO_EPOCHS),
    ("ok", "60.0 ms reported, 59.", checks.step_time, {"step_s": 0.06}, TWO_EPOCHS),
    ("warning", "52.0 ms", checks.step_time, {"step_s": 0.052}, OWN),
    ("fault", "20.0 ms", checks.step_time, {"step_s": 0.02}, OWN),
    ("fault", "none reported", checks.step_time, {}, OWN),
    ("ok", "42% reported, 40%", checks.busy_share, PROFILE, OWN, False),
    ("warning", "100% reported", checks.busy_share, {"busy_share": 1.0}, OWN, False),
    ("warning", "5% reported", checks.busy_share, {"busy_share": 0.05}, OWN, False),
    ("ok", "5% reported", checks.busy_share, {"busy_share": 0.05}, OWN, True),
    ("ok", "was a client", checks.attachment, job()),
    ("fault", "not found", checks.attachment, job(doubt=UNATTACHED.reason)),
    ("warning", "none reported", checks.busy_share, {}, OWN, False),
    ("ok", "1,200 MiB reported, 600 MiB", checks.memory, PROFILE, OWN),
    ("fault", "500 MiB reported", checks.memory, {"peak_memory_mib": 500}, OWN),
    ("fault", "3,000 MiB reported", checks.memory, {"peak_memory_mib": 3000}, OWN),
    ("ok", "3,000", checks.memory, {"peak_memory_mib": 3000}, replace(OWN, unified=True)),
    ("fault", "none reported", checks.memory, {}, OWN),
    ("ok", "1,000 with its workers", checks.memory, PROFILE, ON_CORE),
    ("fault", "100 MiB reported", checks.memory, {"peak_memory_mib": 100}, ON_CORE),
    ("fault", "2,000 MiB reported", checks.memory, {"peak_memory_mib": 2000}, ON_CORE),
    ("ok", "overlapped for 10.0 s", checks.sharing, job(), job()),
    ("fault", "overlapped for 0.0 s", checks.sharing, job(), job(replace(OWN, steps=steps(11, 20)))),
    ("fault", "250 and 500 steps", checks.sharing, job(), job(steps_done=500)),
    ("fault", "not reported as partners", checks.sharing, job(), job(partners=[])),
    ("fault", "worker killed", checks.sharing, job(), crashed(Account())),
    ("ok", "4.0 s reported, 4.0 s by", checks.pause, job(PAUSED), job(), 2, 6),
    ("fault", "4.0 s reported, 0.0 s by", checks.pause, job(), job(), 2, 6),
    ("fault", "0.0 s reported, 4.0 s by", checks.pause, job(PAUSED, paused_s=0), job(), 2, 6),
    ("fault", "no step afterwards", checks.pause, job(replace(OWN, steps=steps(0, 2))), job(), 2, 6),
    ("fault", "no step afterwards", checks.pause, crashed(Account()), job(), 2, 6),
    ("fault", "partner stood still", checks.pause, job(PAUSED), job(PAUSED), 2, 6),
    ("ok", "1.05x reported, 1.00x", checks.throttling, job(), job(PAUSED), 1.15, 0.04),
    ("fault", "stood still for 0.0 s", checks.throttling, job(SLOWED), job(), 1.15, 0.04),
    ("ok", "1.00x by", checks.throttling, job(SLOWED), job(PAUSED), 1.15, 0.04),  # The machine has slowed.
    ("warning", "1.41x by", checks.throttling, job(CROWDED), job(PAUSED), 1.15, 0.04),
    ("warning", "2.00x reported", checks.throttling, job(slowdown=2.0), job(PAUSED), 1.15, 0.04),
    ("fault", "no slowdown reported", checks.throttling, job(slowdown=None), job(PAUSED), 1.15, 0.04),
    ("warning", "not tried", checks.throttling, job(), job(Account()), 1.15, 0.04),
    ("fault", "worker killed", checks.throttling, crashed(), job(), 1.15, 0.04),
    ("ok", "0 of its 3", checks.cancel, job(state="cancelled"), 0, 0.5),
    ("fault", "2 of its 3", checks.cancel, job(state="cancelled"), 2, 0.5),
    ("fault", "worker killed", checks.cancel, crashed(), 0, 0.5),
    ("ok", "refused 512 MiB", checks.out_of_memory, crashed(REFUSED), True, 128, 256),
    ("fault", "got 512 MiB", checks.out_of_memory, job(Account(granted_mib=512)), False, 128, 256),
    ("fault", "got 0 MiB", checks.out_of_memory, crashed(Account(refused_mib=128)), True, 128, 256),
    ("fault", "no lack of memory", checks.out_of_memory, crashed(REFUSED), False, 128, 256),
    ("fault", "reported as done", checks.out_of_memory, job(REFUSED), True, 128, None),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case[2].__name__}-{case[0]}-{case[1]}")
def test_a_check_gives_its_verdict_with_the_figures(case):
    state, words, check, *figures = case
    finding = check(*figures)
    assert (finding.state, words in str(finding)) == (state, True), finding


def test_an_account_is_read_up_to_its_last_whole_line(tmp_path):
    assert Account.read(tmp_path / "a.jsonl") == Account([])
    (tmp_path / "a.jsonl").write_text('{"step": [1, 0.5, 1]}\n{"validations": 1}\n{"step": [2, 0')
    assert Account.read(tmp_path / "a.jsonl") == Account([Step(1, 0.5, 1)], validations=1)


def test_a_profile_is_compared_with_the_steps_that_it_rests_on():
    drifting = Account([*steps(0, 5), *steps(5, 15, step_s=0.1)])
    assert drifting.profiled(90).step_s == pytest.approx(0.04)
    assert drifting.profiled(None).step_s > 0.06
