"""What `lab.search` stores in its run's folder, from which the run's agent samples the trials."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from tensorshare.api.tuning.space import Range
from tensorshare.runtime import agents
from tensorshare.runtime.finisher import run_folder

_FILE = "search.json"


class SearchPlan(NamedTuple):
    """A search, as JSON can hold it.

    Attributes:
        metric, mode, at: These say what is best, as in `Run.best`.
        choices: For each parameter that is a choice, its values as `sweep_values.stored` gives them. A
            function's jobs have the values themselves, and these are only what the results show.
        profiled, style, flags, lists: These are as in `ts.sweep`.
        env: The variables that take a parameter's value, each with its slot.
    """

    ranges: dict[str, Range]
    choices: dict[str, list[Any]]
    metric: str
    mode: str
    at: str
    prune: bool
    seed: int | None
    profiled: list[str]
    style: str | None
    flags: list[str] | None
    lists: list[str] | None
    env: dict[str, str]

    def write(self, lab: Path, run: int) -> None:
        """Store the plan for a run, in a file that only the user can read."""
        (draft := agents.folder_of(lab, run) / f"{_FILE}.new").touch(0o600)
        draft.write_text(json.dumps(self._asdict()))
        draft.replace(draft.with_name(_FILE))

    @classmethod
    def of_run(cls, lab: Path, run: int | None) -> "SearchPlan | None":
        """Return a run's plan, or None if the run is no search."""
        if run is None or not (file := run_folder(lab, run) / _FILE).exists():
            return None
        fields = json.loads(file.read_text())
        return cls(**fields | {"ranges": {name: Range(*each) for name, each in fields["ranges"].items()}})
