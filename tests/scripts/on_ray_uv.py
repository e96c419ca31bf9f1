"""A program under `uv run` that uses a Ray cluster. test_cluster.py runs this with no network."""

import subprocess
import sys
import tempfile
from pathlib import Path

import loopback_ray

root = Path(sys.argv[1])
(root / "main.py").write_text("""import sys, ray, tensorshare as ts
run = ts.Lab(sys.argv[2], cluster=sys.argv[1]).run(ts.Job("cat words", cwd="code"))
run.wait(120)
print(run.logs("cat words"))
""")
(root / "code").mkdir()
(root / "code/words").write_text("all is well")
with (root / "data.bin").open("wb") as data:  # Under uv, Ray would upload this folder, and find it too large.
    data.truncate(600 * 2**20)
with loopback_ray.cluster() as nodes, tempfile.TemporaryDirectory() as lab:
    uv = ["uv", "run", "--offline", "--no-project", "--python", sys.executable]
    subprocess.run([*uv, "main.py", nodes.address, lab], cwd=root, check=True)
