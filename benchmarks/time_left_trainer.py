"""Trains a bundled model at an uneven pace, for the benchmark of time left. The seed draws the details."""

import argparse
import random
import time

SHAPES = ("steady", "validation", "warm-up", "bursts")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--size", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    import torch

    from tensorshare.workloads.catalogue import MODELS

    torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
    torch.set_flush_denormal(True)
    model, draw = MODELS[args.model](args.size), random.Random(args.seed)
    # An epoch ends in a validation pass, and a burst begins with a rollout. Both are forward passes only.
    period = max(1, args.steps // (draw.randint(3, 8) if args.shape == "validation" else draw.randint(8, 20)))
    passes = period * (draw.uniform(0.3, 1.0) if args.shape == "validation" else draw.uniform(1.5, 3.0))
    # While a cache fills, the steps wait for their input. The wait starts as a multiple of a step, and fades.
    cold_steps, cold_wait = args.steps * draw.uniform(0.04, 0.15), draw.uniform(1.0, 3.0)

    def evaluate(count: float) -> None:
        with torch.no_grad():
            for _ in range(round(count)):
                model.loss().item()

    for step in range(args.steps):
        if args.shape == "bursts" and step % period == 0:
            evaluate(passes * draw.uniform(0.5, 1.5))
        began = time.monotonic()
        model.train_step().item()
        if args.shape == "warm-up" and 0 < step < cold_steps:
            time.sleep((time.monotonic() - began) * cold_wait * (1 - step / cold_steps))
        if args.shape == "validation" and (args.steps - step - 1) % period == 0 and step >= period - 1:
            evaluate(passes)


if __name__ == "__main__":
    main()
