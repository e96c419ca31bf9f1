"""An ordinary training script: it knows nothing of the scheduler that runs it."""

import argparse
import os

from tensorshare.workloads import NAMES, PROBES
from tensorshare.workloads.training import train


def main() -> None:
    """Train the model that the command line names, as one of several ranks if `WORLD_SIZE` says so."""
    parser = argparse.ArgumentParser(prog="python -m tensorshare.workloads", description=__doc__)
    parser.add_argument("model", choices=(*NAMES, *PROBES))
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--size", type=int, default=1, help="scales width and batch")
    parser.add_argument("--input-wait", type=float, default=0.0, help="seconds to wait before each step")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--calibrate", action="store_true", help="size a probe's steps to the GPU")
    args = parser.parse_args()
    if args.calibrate and args.model not in PROBES:
        parser.error(f"--calibrate is for the probes, and not for {args.model}")

    import torch

    from tensorshare.workloads.catalogue import MODELS

    device = "cuda" if torch.cuda.is_available() else "cpu"
    if args.calibrate:
        from tensorshare.workloads.gpu_probes import GpuProbe

        if device == "cpu":
            parser.error(f"--calibrate needs a GPU, and torch {torch.__version__} sees none")
        probe = GpuProbe(args.model, args.size)
        train(probe.step, args.steps, device, args.input_wait, probe.idle_s)
        return
    if several := os.environ.get("WORLD_SIZE", "1") != "1":
        from tensorshare.workloads import ranks

        ranks.join()
        ranks.average_gradients()
    torch.set_default_device(device)
    torch.manual_seed(args.seed)
    model = MODELS[args.model](args.size)
    if several:  # Every rank starts from the same weights, but draws its own data.
        torch.manual_seed(args.seed + 1 + torch.distributed.get_rank())
    train(lambda: model.train_step().item(), args.steps, device, args.input_wait, model.read_wait_s)
    if several:
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
