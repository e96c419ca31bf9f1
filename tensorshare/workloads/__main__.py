"""An ordinary training script: it knows nothing of the scheduler that runs it."""

import argparse
import json
import time

from tensorshare.workloads import NAMES, PROBES


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tensorshare.workloads", description=__doc__)
    parser.add_argument("model", choices=(*NAMES, *PROBES))
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--size", type=int, default=1, help="scales width and batch")
    parser.add_argument("--input-wait", type=float, default=0.0, help="seconds to wait before each step")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    import torch

    from tensorshare.workloads.catalogue import MODELS

    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.set_default_device(device)
    torch.manual_seed(args.seed)
    model = MODELS[args.model](args.size)

    started, cpu_started = time.monotonic(), time.process_time()
    for step in range(1, args.steps + 1):
        if args.input_wait:
            time.sleep(args.input_wait)
        loss = model.train_step().item()
        if step % max(1, args.steps // 10) == 0:
            print(f"step {step}/{args.steps} loss {loss:.4f}", flush=True)
    # The job's own account of its run, so that a benchmark need not take the scheduler's word.
    account = {
        "device": device,
        "steps": args.steps,
        "wall_s": time.monotonic() - started,
        "cpu_s": time.process_time() - cpu_started,
        "input_wait_s": args.steps * (args.input_wait + model.read_wait_s),
    }
    print(json.dumps(account))


if __name__ == "__main__":
    main()
