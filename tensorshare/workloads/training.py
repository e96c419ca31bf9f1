"""The loop that the bundled training scripts share."""

import json
import time
from collections.abc import Callable

# The account lists stalls of `_STALL_S` or more, within the first `_EARLY_S` of work.
_EARLY_S, _STALL_S = 10.0, 0.2


def train(
    step: Callable[[], float | None], steps: int, device: str, wait_s: float = 0.0, read_wait_s: float = 0.0
) -> None:
    """Call `step` so many times, print the loss now and then, and end with the run's timings as JSON.

    Args:
        step: A function that trains for one step, and returns its loss, or None if it has none.
        device: The kind of device, which is only reported.
        wait_s: The time to sleep before each step.
        read_wait_s: The time for which `step` itself waits, which is only reported.
    """
    import torch

    # Once the loss nears 0, denormal gradients make a step up to three times as slow on some processors.
    torch.set_flush_denormal(True)
    started, cpu_started = time.monotonic(), time.process_time()
    stalls, waits_s = [], wait_s + read_wait_s
    for count in range(1, steps + 1):
        began, cpu_s = time.time(), time.process_time()
        if wait_s:
            time.sleep(wait_s)
        loss = step()
        early = cpu_s - cpu_started + (count - 1) * waits_s <= _EARLY_S
        if early and time.time() - began > time.process_time() - cpu_s + waits_s + _STALL_S:
            stalls.append((began, time.time()))
        if loss is not None and count % max(1, steps // 10) == 0:
            _say(f"step {count}/{steps} loss {loss:.4f}")
    # The job gives its own account of its run, so that a benchmark need not take the scheduler's word.
    account = {
        "device": device,
        "steps": steps,
        "wall_s": time.monotonic() - started,
        "cpu_s": time.process_time() - cpu_started,
        "input_wait_s": steps * waits_s,
        "stalls": stalls,
    }
    _say(json.dumps(account))


def _say(line: str) -> None:
    print(f"{line}\n", end="", flush=True)  # The line goes out in one write, since ranks share a log.
