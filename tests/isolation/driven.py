"""Jobs that run one statement at a time under the library, so that a test chooses how they interleave."""

import ast
import os
import select
import subprocess
import sys

import tensorshare as ts
from tensorshare.runtime.isolation import claims, snapshot
from tensorshare.runtime.isolation.isolator import Isolator
from tensorshare.runtime.isolation.versions import settle
from tensorshare.runtime.keeper.folder import JobFolder, Launch

INTERPRETER = """import fcntl, os, sys, time
def write(path, text, mode="w"):
    with open(path, mode) as file: file.write(text)
def read(path):
    with open(path) as file: return file.read()
def sh(line): return os.popen(line + " 2>&1").read().strip()
for line in sys.stdin:
    *statements, last = line.strip().split("; ")
    try:
        exec("\\n".join(statements))
        value = eval(last)
    except Exception as error:
        value = type(error).__name__
    print(repr(value), flush=True)"""


class Driven:
    """One attempt at a job. Statements are parted by "; ", and the last gives the answer."""

    def __init__(self, lab, number, cwd, after=(), copied=False):
        self.folder = folder = JobFolder.of(lab, number)
        code = snapshot.take([ts.Job("true", cwd=cwd)], lab / "snapshots") if copied else ""
        launch = Launch([], str(cwd), {}, snapshot=code)
        if not folder.path.exists():
            folder.prepare(launch)
        folder.clear_last_segment()
        if after:
            claims.set_parents(folder, [claims.versions_of(job.folder) for job in after])
        self.isolator = Isolator(folder, launch)
        env = os.environ | self.isolator.environment
        self.process = subprocess.Popen(
            [sys.executable, "-S", "-c", INTERPRETER], stdin=-1, stdout=-1, cwd=cwd, env=env, text=True
        )

    def __call__(self, code):
        self.begin(code)
        return self.answer()

    def begin(self, code):
        print(code, file=self.process.stdin, flush=True)

    def answer(self):
        assert select.select([self.process.stdout], [], [], 20)[0], "the job is still waiting"
        return ast.literal_eval(self.process.stdout.readline())

    def waits(self):
        """Tell whether the job begins to wait for another before it answers."""
        link = self.folder.path.parents[1] / claims.CLAIMS / self.folder.path.name / "waits-for"
        while not select.select([self.process.stdout], [], [], 0.01)[0]:
            if link.is_symlink():
                return not select.select([self.process.stdout], [], [], 0.15)[0]
        return False

    def step(self):
        (self.folder.steps / "1").write_bytes((1).to_bytes(8, "little"))
        return self

    def end(self):
        self.process.kill()
        self.process.communicate()
        settle(self.folder)
        return self

    @property
    def out(self):
        return files_in(self.folder.out)

    @property
    def notes(self):
        return self.folder.remarks.read_text() if self.folder.remarks.exists() else ""


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}
