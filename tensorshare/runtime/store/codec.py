"""Converts between records and what the store keeps of them.

`_FORMATS` defines the stored format. A field can be renamed freely: give it its stored key there.

cattrs has been tried in the place of `_decoder`. It adds 2 MB and 35 ms to every supervisor and command, and
it converts or refuses values by their declared types, where a stored value must come back as it was.
"""

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from types import UnionType
from typing import Any, TypeVar, Union, get_args, get_origin, get_type_hints

from tensorshare.core.history import History
from tensorshare.core.lengths import WholeRun
from tensorshare.core.objective import Objective
from tensorshare.core.phases import Phase
from tensorshare.core.queue import DryRun, Task
from tensorshare.core.records import CoRun, DeviceInfo, Estimate, OomPair, Profile, Refusal, Status, Timing
from tensorshare.core.serving import Serving
from tensorshare.scheduling.budget.account import Account, RunHistory
from tensorshare.scheduling.budget.checks import Checks
from tensorshare.scheduling.budget.course import Course
from tensorshare.scheduling.budget.ledger import Ledger
from tensorshare.scheduling.budget.step_time import RunningStepTime, StepTime
from tensorshare.scheduling.engine.clock import Clock
from tensorshare.scheduling.engine.company import Company
from tensorshare.scheduling.engine.put_backs import PutBacks
from tensorshare.scheduling.engine.readings import Readings
from tensorshare.scheduling.engine.service_monitor import ServiceMonitor
from tensorshare.scheduling.engine.tracker import Tracker

Record = TypeVar("Record")

# Each word is a stored key. Where the field has another name, the word is `key=field`. A key that an older
# lab lacks leaves the field at its default. A named tuple inside a record is stored as a list. The word
# `*field` stores that field's own keys among the others.
_FORMATS = {
    DeviceInfo: "name address kind note exclusive driver index beside_others machine cluster shared mps",
    DryRun: "seconds timeout_s meter",
    Objective: "latency_s percentile window_s metrics_url metric split mps",
    Status: """device exit_code slowdown partners steps_done wait_s run_s paused_s error queued_s
        projected_slowdown remaining_s stopped crowded_out remaining_error stepping suspends_by suspensions
        suspended_s stays=segments serving energy_j others doubt steps note stepless_s resumed ended_short
        notes may_have_finished edits put_back_s put_backs cut_short never_began""",
    Refusal: "jobs reason cause passing looser_limit looser_gain",
    Serving: "windows met requests missed_alone latency_s evidence thread_pct note recent merging",
    History: "width_s points",
    Profile: """workload device_kind steps step_s step_std_s busy_share host_share peak_memory_mib workers
        startup_s utilisation note ranks host_memory_mib gap_share uncountable uses_ddp own_clock shm_mib""",
    CoRun: "job partner device_kind workload partner_workload slowdown seconds predicted upper",
    Timing: "device_kind workload partner_workload slowdown seconds",
    OomPair: "device_kind workload partner_workload",
    Estimate: "slowdown upper source basis",
    Tracker: "polled_at stopping=stopped_as why=stop_reason doubt note *clock *account *readings *company",
    Clock: "queued_s held_s put_backs run_s paused_s stay_s=segment_s start_s=startup_s save_s",
    Account: "ledger sampling=step_time course earlier=history",
    Readings: "memory_mib energy_j stolen_s notes edits",
    Company: "partners corun",
    RunHistory: """count=suspensions steps done_s lost_s suspended_s away_s=waited_s step_s means=method
        stays=segments moving moved_s""",
    PutBacks: "seconds spans steps reason",
    Ledger: """planned_steps first_step_at now steps step_at solo paired=shared paired_lately=shared_lately
        settled_s estimated_s unsettled company_s disturbed pending own_baseline pending_lost_s put_back_s
        warm_up_s step_delay step_use throttle *checks""",
    Checks: """agreed_checks=agreed contradicted alone_for_s check=timed checked_against_s=against_s
        check_spacing=spacing unchecked_s check_due=due""",
    Course: "marks spacing_s forecasts",
    WholeRun: "device_kind workload step_s tail_s misses",
    StepTime: "steps seconds",
    RunningStepTime: "sampled_steps=steps sampled_s=seconds blocks squares steps=total_steps work_s=total_s",
}
FIELDS = {
    kind: {word.partition("=")[0]: word.rpartition("=")[2].lstrip("*") for word in words.split()}
    for kind, words in _FORMATS.items()
}


def to_json(value: object) -> str:
    """Return the stored text of a record, or of plain data that holds records."""
    return json.dumps(value, default=_stored, separators=(",", ":"))


def decode(kind: type[Record], stored: Mapping[str, Any], **more: Any) -> Record:
    """Make a record from its stored keys. `more` gives the fields that are kept elsewhere."""
    fields = _decoders(kind)  # type: ignore[arg-type]
    found = {name: decoder(stored[key]) for key, name, decoder in fields if key in stored}
    parts = {name: decoder(stored) for key, name, decoder in fields if key[0] == "*"}
    return kind(**found | parts | more)


@functools.cache
def _decoders(kind: type) -> list[tuple[str, str, Callable[[Any], Any]]]:
    """Return each field's stored key, its name, and the function that decodes its value."""
    hints = get_type_hints(kind)
    return [(key, name, _decoder(hints[name])) for key, name in FIELDS[kind].items()]


def columns(kind: type) -> str:
    """Return the SQL columns of a record that is stored as a row."""
    return ", ".join(FIELDS[kind])


def to_row(record: object) -> list[Any]:
    """Return a record's values in the order of its `columns`."""
    return list(_stored(record).values())


def from_row(kind: type[Record], row: Sequence[Any]) -> Record:
    """Make a record from the values of its `columns`."""
    return decode(kind, dict(zip(FIELDS[kind], row, strict=True)))


def decode_tracker(task: Task, stored: Mapping[str, Any]) -> Tracker:
    """Make the tracker from which a new supervisor carries on with a job. A pause is not stored."""
    phase = Phase.SUSPENDED if stored["away"] else Phase.SUSPENDING if stored["leaving"] else Phase.RUNNING
    phase = Phase.PUT_BACK if stored.get("put_back") else phase
    service = ServiceMonitor(task.objective, decode(Serving, stored["serving"])) if task.objective else None
    addresses = (stored["device"], *stored["others"])
    tracker = decode(Tracker, stored, task=task, addresses=addresses, phase=phase, service=service)
    if stored.get("learned_steps"):
        tracker.set_task(replace(tracker.task, steps=stored["learned_steps"], steps_learned=True))
    if "paired" in tracker.ledger.pending:  # This is the mode's name in store version 1.
        tracker.ledger.pending["shared"] = tracker.ledger.pending.pop("paired")
    return tracker


def _stored(record: object) -> dict[str, Any]:
    stored = {key: getattr(record, name) for key, name in FIELDS[type(record)].items()}
    for key in [key for key in stored if key[0] == "*"]:
        stored |= _stored(stored.pop(key))
    if isinstance(record, Tracker):
        stored["device"], *stored["others"] = record.addresses
        stored["away"], stored["leaving"] = record.phase is Phase.SUSPENDED, record.phase is Phase.SUSPENDING
        stored["put_back"] = record.put_back
        stored["learned_steps"] = record.task.steps if record.task.steps_learned else None
        stored["serving"] = record.service and record.service.serving
    return stored


@functools.cache
def _decoder(hint: Any) -> Callable[[Any], Any]:
    """Return the function that restores a value of this type, of which JSON makes a plain list or dict."""
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        inner = _decoder(arguments[0])  # The other type is always None.
        return lambda value: None if value is None else inner(value)
    if origin in (list, tuple, Sequence):
        container, item = list if origin is list else tuple, _decoder(arguments[0])
        return lambda values: container(map(item, values))
    if hint in FIELDS:
        return functools.partial(decode, hint)
    if isinstance(hint, type) and issubclass(hint, tuple):
        return lambda values: hint(*values)
    return lambda value: value
