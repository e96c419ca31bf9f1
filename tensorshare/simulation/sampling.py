"""What a poll shows of a simulated job. This is all that the engine ever learns of the truth."""

import math
from random import Random

from tensorshare.core.device import CoreUse, Exit, JobSample, Usage
from tensorshare.core.records import SuspendMethod
from tensorshare.hook._tensorshare_files import TIMED_STEPS
from tensorshare.simulation.process import Process
from tensorshare.simulation.world import DRIFT_LASTS_S


def sample_of(process: Process, polled_at: float, now: float, detailed: bool, random: Random) -> JobSample:
    """Return a job's sample at `now`, after the poll at `polled_at`. Its steps since then get their noise."""
    reported, flaws, first_at = process.reported, process.world.imperfections, process.first_step_at
    if process.stepped and process.runs and not process.gap_left_s:
        _jitter(process, random)
        if process.done >= process.steps + 1:
            process.steps = int(process.done)
            since_s = (process.done - process.steps) * process.present_step_s * process.slowed
            process.step_at = max(now - since_s, (max(polled_at, process.step_at) + now) / 2)
    process.stepped, process.reported = 0.0, (process.steps, process.step_at)
    sample = JobSample(
        steps=process.steps,
        first_step_at=first_at,
        step_at=None if first_at is None else process.step_at,
        standing_still=process.standing_still and not process.suspending,
        workers=1,
        exit=None if process.ended_at is None else _exit(process, process.ended_at),
        suspend_method="checkpoint" if process.suspendable and first_at is not None else "",
    )
    if flaws.gap_s or flaws.host_share:
        cores = flaws.host_share * process.load / process.slowed * process.runs
        use = CoreUse(process.core_wait_s, cores, 0.0, 0.0) if flaws.host_share else None
        sample = sample._replace(core_use=use, device_use=(process.busy_share or 1.0) * process.load)
    if not detailed:
        return sample
    host_share = sample.core_use.cores if sample.core_use else None
    usage = Usage(polled_at, now, process.workload.shown_share, host_share, process.workload.memory_mib)
    return sample._replace(usage=usage if now > polled_at else None, step_ends=_step_ends(process, *reported))


def _exit(process: Process, at: float) -> Exit:
    method: SuspendMethod = "checkpoint" if process.suspended else ""
    return Exit(at, int(process.out_of_memory), out_of_memory=process.out_of_memory, suspended=method)


def _step_ends(process: Process, steps: int, step_at: float) -> list[float]:
    """Return evenly spaced times for the steps that followed the one that was last reported."""
    if process.first_step_at is None:
        return []
    ends = []
    if not steps:
        ends, steps, step_at = [process.first_step_at], 1, process.first_step_at
    step_s = (process.step_at - step_at) / max(1, process.steps - steps)
    return ends + [step_at + step_s * (n + 1) for n in range(min(process.steps - steps, TIMED_STEPS))]


def _jitter(process: Process, random: Random) -> None:
    """Add noise to the steps that a job has done since the last poll, whether it is alone or not."""
    flaws, steps = process.world.imperfections, process.stepped
    drift = flaws.drift**2 * min(1.0, DRIFT_LASTS_S / (steps * process.step_s * process.slowed))
    spread = math.sqrt(flaws.step_noise**2 * min(steps, steps**2) + drift * steps**2)
    done = process.done + random.gauss(0, spread)
    process.done = min(max(done, process.steps), max(process.done, process.goal - 1e-3))
