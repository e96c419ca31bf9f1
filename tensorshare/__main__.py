"""The entry point of `python -m tensorshare`, which runs the command line."""

import sys

from tensorshare.cli import main

if __name__ == "__main__":
    sys.exit(main())
