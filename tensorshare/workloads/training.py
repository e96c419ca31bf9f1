"""The loop that the bundled training scripts share."""

import json
import time
from collections.abc import Callable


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
    for count in range(1, steps + 1):
        if wait_s:
            time.sleep(wait_s)
        loss = step()
        if loss is not None and count % max(1, steps // 10) == 0:
            _say(f"step {count}/{steps} loss {loss:.4f}")
    # The job gives its own account of its run, so that a benchmark need not take the scheduler's word.
    account = {
        "device": device,
        "steps": steps,
        "wall_s": time.monotonic() - started,
        "cpu_s": time.process_time() - cpu_started,
        "input_wait_s": steps * (wait_s + read_wait_s),
    }
    _say(json.dumps(account))


def _say(line: str) -> None:
    print(f"{line}\n", end="", flush=True)  # The line goes out in one write, since ranks share a log.
