"""What the scripts that run on Ray have in common."""

from contextlib import contextmanager
from pathlib import Path

from helpers import alive, supervisor_of, until

PATIENCE_S = 120


def jobs_of(run):
    """Return a run's rows by name. Unlike a report, they take next to no time to poll."""
    _ = run.finished  # Asking this starts a supervisor if there is none.
    return {job.name: job for job in run._store.jobs(run.id)}


def wait_for(run, condition, names=None):
    """Wait until the row of each of these jobs, by default all, meets a condition. Return the rows."""

    def met():
        jobs = jobs_of(run)
        return all(condition(jobs[name]) for name in names or jobs) and jobs

    return until(met, PATIENCE_S)


def outcomes(run):
    """Wait for a run's end, and return each job's state and attempt."""
    until(lambda: run.finished, PATIENCE_S)
    return [(job.status.state, job.attempt) for job in jobs_of(run).values()]


def replace_supervisor(lab, run):
    """Kill the supervisor, and wait until the next one has heard from every job. Return their rows."""
    (supervisor := supervisor_of(lab)).kill()
    until(lambda: not alive(supervisor))
    before = jobs_of(run)
    return wait_for(run, lambda job: job.status.steps_done > before[job.name].status.steps_done + 20)


@contextmanager
def reported(lab):
    """Print that all is well after the block, or else the lab's last run and its supervisor's log."""
    try:
        yield
    except BaseException:
        print(*lab.runs()[-1:], *map(Path.read_text, lab.path.glob("supervisor.log")), sep="\n")
        raise
    print("all is well")
