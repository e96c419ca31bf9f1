"""The `doctor --full` command, which runs the quick checks and the trials under one deadline, and reports."""

import os
import shutil
import sys
import tempfile
import time
import traceback
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import tensorshare as ts
from tensorshare.cli.checkup import bug_report
from tensorshare.cli.checkup.deadline import Child, interrupted_once
from tensorshare.cli.checkup.trials import LAB, STOP, TRIALS, DeviceHeld, Trials
from tensorshare.cli.findings import Finding
from tensorshare.cli.output import FAILED, INTERRUPTED, OK, Answer, printable, rows
from tensorshare.cli.watching import lab_of
from tensorshare.core.records import DeviceInfo

DEADLINE_S = 165.0  # Clearing up may take 10 s more.
_LONGEST_TMPDIR = 70  # Loader workers make sockets in it, whose paths are limited to 107 bytes.

QuickChecks = Callable[[], Iterator[Finding]]
Facts = dict[str, str]  # These are named lines for the head of the report.
Message = Finding | Facts | str


class Checkup:
    """The findings and facts gathered so far. Without `--json`, each finding is printed as it comes.

    Attributes:
        stage: What is being checked now.
    """

    def __init__(self, args: Namespace) -> None:
        self._quiet, self.stage = args.json, "the quick checks"
        self.findings: list[Finding] = []
        self.facts: Facts = {}

    def take(self, message: object) -> None:
        """Record a finding, some facts, or the title of the stage that begins."""
        if isinstance(message, dict):
            self.facts |= message
            return
        if isinstance(message, Finding):
            self.findings.append(message)
        else:
            self.stage = str(message)
        if not self._quiet:
            with suppress(OSError):  # The report is written even if the terminal has gone.
                print(printable(message), flush=True)


def checkup(args: Namespace, quick: QuickChecks, python: str) -> Answer:
    """Run the quick checks, and then the trials in `python`, and write the report."""
    if args.cluster is not None:
        raise ts.InputError(
            "--full tries a device of this machine. Run it on each machine, without --cluster. "
            "`doctor --cluster` alone tries a training step on all of them."
        )
    if sys.platform != "linux":
        raise ts.InputError("--full runs jobs, which needs Linux.")
    began, found = time.monotonic(), Checkup(args)
    with interrupted_once() as ignore_interrupts, bug_report.create(args.report) as file:
        folder = Path(tempfile.mkdtemp(prefix="ts-doctor-"))
        try:
            child = Child(lambda: _examine(args, quick, folder, python), mark=str(folder))
            try:
                finished = _follow(child, found, began + DEADLINE_S)
            finally:
                ignore_interrupts()
                survivors = child.end((folder / STOP).touch)
            if survivors:
                detail = f"processes {', '.join(map(str, survivors))} outlived SIGKILL"
                found.take(
                    Finding("clean-up", "fault", detail, "They may be stuck in the driver. See dmesg.")
                )
            seconds = time.monotonic() - began
            is_sound = all(finding.state == "ok" for finding in found.findings)
            evidence = "" if is_sound else bug_report.evidence(folder / LAB, TRIALS)
            bug_report.write(file, found.facts | {"took": f"{seconds:.0f} s"}, found.findings, evidence)
        finally:
            shutil.rmtree(folder, ignore_errors=True)
    faults, warnings = (sum(f.state == state for f in found.findings) for state in ("fault", "warning"))
    data = {
        "findings": [f._asdict() for f in found.findings],
        "report": file.name,
        "seconds": round(seconds, 1),
    }
    text = (
        f"Faults: {faults}. Warnings: {warnings}. It took {seconds:.0f} s.\n"
        f"The report is in {file.name}. Read it through before you attach it to a bug."
    )
    return Answer(data, text, INTERRUPTED if not finished else FAILED if faults else OK)


def _follow(child: Child, found: Checkup, deadline: float) -> bool:
    """Take the child's messages until it ends. Return False if the user interrupts."""
    try:
        for message in child.messages(deadline):
            found.take(message)
    except TimeoutError:
        detail = f"stopped after {DEADLINE_S:g} s, during {found.stage}"
        found.take(Finding("deadline", "fault", detail, "Something hangs, or the machine is overloaded."))
    except EOFError:
        found.take(Finding("trials", "fault", f"the doctor's own process died during {found.stage}"))
    except KeyboardInterrupt:
        found.take(Finding("trials", "warning", f"interrupted during {found.stage}"))
        return False
    return True


def _examine(args: Namespace, quick: QuickChecks, folder: Path, python: str) -> Iterator[Message]:
    """Run the quick checks and then the trials, and yield their messages. This runs in the child process."""
    if len(os.fsencode(folder)) <= _LONGEST_TMPDIR:  # A job that is killed leaves its temporary files.
        os.environ["TMPDIR"] = tempfile.tempdir = str(folder)
    try:
        can_train = False
        for finding in quick():
            can_train |= (finding.check, finding.state) == ("steps", "ok")
            yield finding
        if can_train:
            yield from _trials(args, folder, python)
        else:
            fix = (
                "Mend what is listed above. The trials need a device, and torch in the `python` on the PATH."
            )
            yield Finding("trials", "fault", "no job was run", fix)
    except DeviceHeld as held:
        fix = "Try again later, or choose another with --devices. --beside-others joins other programs."
        yield Finding("trials", "fault", f"the device is not free. {held}", fix)
    except Exception as error:
        yield {"traceback": traceback.format_exc()}
        yield Finding("trials", "fault", f"stopped by {type(error).__name__}: {error}")


def _trials(args: Namespace, folder: Path, python: str) -> Iterator[Message]:
    device, total_mib = _least_used(lab_of(args))
    about = f"{device.name}, {device.kind}" + (f", {total_mib:,.0f} MiB" if total_mib else "")
    yield {"device": about, "driver": device.driver or "none"}
    where = "a CPU core, which says nothing of a GPU" if device.core is not None else device.kind
    yield Finding("trials", "ok", f"they run in a temporary lab on {device.name}, {where}")
    trials = Trials(folder, device, python, args.beside_others, bool(args.mps))
    for run, (title, trial) in enumerate(TRIALS.items(), 1):
        yield f"Trial {run} of {len(TRIALS)}: {title}"
        yield from trial(trials)
        if trials.solo is None:
            yield Finding("trials", "fault", "the others were not run, since a job did not train alone")
            return
        yield {"in the jobs": trials.solo.about}


def _least_used(lab: ts.Lab) -> tuple[DeviceInfo, float | None]:
    """Return the device that is likeliest to be free, and its memory in MiB if that is known."""

    def use(row: dict[str, float | None]) -> tuple[bool, float, float]:
        lost = row["total_memory_mib"] is None
        return lost, round(row["busy_share"] or 0.0, 1), round(row["memory_mib"] or 0.0, -2)

    best = min(rows(lab.usage(0.2)), key=use)
    return lab._device(best["device"]), best["total_memory_mib"]
