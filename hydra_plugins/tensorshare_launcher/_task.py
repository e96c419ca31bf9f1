"""What runs in the job of a Hydra task, and how the task gets there.

A pickled function brings only the names that it uses. A script's other top-level code may define a
`_target_`, register a model or set torch's precision, so each job first runs that code again.
"""

import ast
import importlib
import inspect
import linecache
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from hydra.core.singleton import Singleton
from hydra.core.utils import JobStatus, run_job, setup_globals
from hydra.types import HydraContext
from omegaconf import DictConfig

from tensorshare.core.errors import InputError
from tensorshare.core.functions import Function
from tensorshare.hook import _tensorshare_metrics as metrics
from tensorshare.hook._tensorshare_call import pickled

JOB_RETURN = "hydra-return"  # This file of the job's has its pickled `JobReturn`, less the value.
_preparing = False  # True while a job runs its script's top-level code.


def sendable(task: Callable[..., Any], name: str) -> Function:
    """Return the function of a multirun's jobs. Raise `InputError` if the task cannot be sent to them."""
    if _preparing:
        raise InputError(
            'The script starts a multirun at its top level. Put that under `if __name__ == "__main__":`.'
        )
    module = TaskModule(getattr(task, "__module__", None) or "")
    try:
        return Function(TaskRunner(module, task, name), Path.cwd())
    except InputError:
        # The task uses a global such as a lock or a large dataset. The job can make its own as it imports.
        if (top_name := module.name_of(task)) is None:
            raise
        return Function(TaskRunner(module, top_name, name), Path.cwd())


class TaskModule:
    """The module that defines a task. Of a script, this has the lines above the statement now running."""

    def __init__(self, name: str) -> None:
        self.name, self.lines, self.specials = name, list[str](), dict[str, Any]()
        self.importable = name in sys.modules and name != "__main__"
        names, frame = vars(sys.modules[name]) if name in sys.modules else {}, inspect.currentframe()
        while frame and not (frame.f_globals is names and frame.f_code.co_name == "<module>"):
            frame = frame.f_back
        if frame is None:
            return
        self.importable = False  # Importing the module would start the multirun again.
        if name == "__main__" and frame.f_code.co_filename == names.get("__file__"):
            lines = linecache.getlines(frame.f_code.co_filename)
            body = ast.parse("".join(lines)).body
            ends = [end for each in body if (end := each.end_lineno or 0) < frame.f_lineno]
            self.lines = lines[: max(ends, default=0)]
            self.specials = {key: names.get(key) for key in ("__file__", "__package__", "__spec__")}

    def name_of(self, task: Callable[..., Any]) -> str | None:
        """Return the name under which `load` will define the task, or None if it may not."""
        name = getattr(task, "__name__", "")
        found = getattr(sys.modules.get(self.name), name, None)
        defined = (each.name for each in self._statements() if isinstance(each, ast.FunctionDef))
        return (
            name
            if getattr(found, "__wrapped__", None) is task and (self.importable or name in defined)
            else None
        )

    def load(self) -> dict[str, Any]:
        """Run the module's top-level code in this job, and return its globals."""
        global _preparing
        if self.importable:
            return vars(importlib.import_module(self.name))
        names = vars(sys.modules["__main__"])
        # The task's pickle has put its classes here, and `torch.save` must find those very ones.
        sent = {key: value for key, value in names.items() if not key.startswith("__")}
        names |= self.specials
        code = compile(
            ast.Module(self._statements(), []), self.specials.get("__file__", ""), "exec", dont_inherit=True
        )
        _preparing = True
        try:
            exec(code, names)
        finally:
            _preparing = False
        names |= sent
        return names

    def _statements(self) -> list[ast.stmt]:
        """Return the script's top-level statements, less those under `if __name__ == "__main__"`."""
        return [
            each
            for each in ast.parse("".join(self.lines)).body
            if not (isinstance(each, ast.If) and "__name__" in ast.unparse(each.test))
        ]


class TaskRunner:
    """The function of a task's job. It returns or raises as the task does, so the lab sees results as usual.

    Args:
        task: The task, or its name in the module.
    """

    def __init__(self, module: TaskModule, task: Callable[..., Any] | str, name: str) -> None:
        self.module, self.task, self.__name__ = module, task, name

    def __call__(self, job: tuple[DictConfig, HydraContext, Any, list[str]]) -> Any:
        config, context, state, argv = job
        sys.argv, environment, cwd = argv, dict(os.environ), Path.cwd()
        names = self.module.load()
        # The job has inherited these as the launcher's own run of that code left them, with its device added.
        os.environ.update(environment)
        os.chdir(cwd)
        Singleton.set_state(state)
        setup_globals()
        ended = run_job(
            hydra_context=context,
            task_function=names[self.task].__wrapped__ if isinstance(self.task, str) else self.task,
            config=config,
            job_dir_key="hydra.sweep.dir",
            job_subdir_key="hydra.sweep.subdir",
        )
        with suppress(Exception):  # Without this file, the launcher describes the job from its config.
            data = pickled(replace(ended, status=JobStatus.UNKNOWN, _return_value=None))
            (file := Path(metrics.products(), JOB_RETURN)).touch(0o600)
            file.write_bytes(data)
        if ended.status is JobStatus.FAILED:
            raise ended._return_value  # The public property would print a line as well.
        return ended.return_value
