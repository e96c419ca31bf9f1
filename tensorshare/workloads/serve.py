"""A service that runs a small residual network under an open-loop load, and logs every request."""

import argparse
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path

from tensorshare.core.errors import InputError
from tensorshare.workloads import load

WARM_UP = 10  # So many requests are answered before the load begins.


def classifier(size: int) -> Callable[[], object]:
    """Return a function that labels a batch of images, and returns once the labels are on the host."""
    import torch

    from tensorshare.workloads.models import ResNet

    torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
    net = ResNet(size).net.eval()
    images = torch.randn(24 * size, 3, 32, 32)

    def answer() -> object:
        with torch.inference_mode():
            return net(images).argmax(1).tolist()

    return answer


def main() -> None:
    """Warm up, serve the load that the command line describes, and print the timings as JSON."""
    parser = argparse.ArgumentParser(prog="python -m tensorshare.workloads.serve", description=__doc__)
    parser.add_argument("--arrivals", type=Path, help="a file with each request's arrival, in seconds")
    parser.add_argument("--per-s", type=float, default=20.0, help="of Poisson arrivals, if there is no file")
    parser.add_argument("--seconds", type=float, default=60.0, help="of those")
    parser.add_argument("--size", type=int, default=1, help="scales width and batch")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    try:
        saved_s = args.arrivals and load.read_arrivals(args.arrivals)
    except InputError as error:
        sys.exit(str(error))
    arrivals_s = saved_s or load.steady(args.per_s, args.seconds, args.seed)
    answer = classifier(args.size)
    for _ in range(WARM_UP):
        answer()
    began = time.monotonic()
    print("serving", flush=True)
    served = [[round(value, 6) for value in row] for row in load.replay(arrivals_s, answer, began)]
    # The service gives its own account, so that a benchmark need not take the scheduler's word.
    print(json.dumps({"began": began, "columns": load.Served._fields, "requests": served}))


if __name__ == "__main__":
    main()
