"""Makes this folder a package named `_tensorshare`, in a job whose Python may not have tensorshare."""

import os

__path__ = [os.path.dirname(__file__)]
