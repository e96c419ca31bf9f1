"""The `Lab` class, which is a user's entry point. It delegates, and has no algorithms of its own."""

import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensorshare.api import growing, joining, lab_folder, planning, upkeep
from tensorshare.api.dry_runs import DryRuns, stored_profiles
from tensorshare.api.growing import Growth
from tensorshare.api.results.drain import Drain
from tensorshare.api.results.estimate import TimeEstimate
from tensorshare.api.results.pairs import Pairs
from tensorshare.api.results.past_runs import Cleanup, PastRuns
from tensorshare.api.results.timings import Timings
from tensorshare.api.results.usage import DeviceUsage
from tensorshare.api.run import Run
from tensorshare.api.runs import Runs, number_of
from tensorshare.api.siblings import with_shared_profiles
from tensorshare.api.submitting import Submission, submit
from tensorshare.api.tuning import searching
from tensorshare.core.arguments import as_list, check_count, check_flag, check_positive, listed
from tensorshare.core.configuration import configuration_of
from tensorshare.core.errors import DeviceError, InputError, TensorShareError
from tensorshare.core.job import Job, Word, as_batch, as_batch_or_pairs
from tensorshare.core.pairing import NamedPairs, Pairing
from tensorshare.core.progress import Progress, reporting
from tensorshare.core.queue import check_size_limit
from tensorshare.core.records import DeviceInfo
from tensorshare.prediction.estimates import Estimates
from tensorshare.prediction.profiles import Profiles
from tensorshare.runtime.allocation import Allocation
from tensorshare.runtime.cluster import survey
from tensorshare.runtime.finisher import OnFinish
from tensorshare.runtime.hardware import occupancy
from tensorshare.runtime.hardware.discovery import ALLOWED_VARIABLE, find_devices, under_mps
from tensorshare.runtime.measuring import meter
from tensorshare.runtime.store import Store
from tensorshare.scheduling.engine import profiler
from tensorshare.scheduling.policies import POLICIES, custom
from tensorshare.scheduling.policies.beside_services import SERVICE_LAWS

if TYPE_CHECKING:  # These modules are slow to load, or need libraries that profiling and running do not.
    import optuna

    from tensorshare.api.executor import LabExecutor
    from tensorshare.datasets.tables.measurements import Measurements
    from tensorshare.prediction.learning.model import Model
    from tensorshare.simulation.comparison import Comparison

TIMEOUT_S = 60.0

Jobs = Job | Iterable[Job]


class Lab:
    """A set of devices, and a folder that keeps their queue, logs and measurements.

    Notebooks that open the same folder share one queue.

    Args:
        path: The folder, which is made if need be. The default is one for this user and machine or,
            under Slurm, one for this batch script in `tensorshare-labs` of the submission's folder.
        devices: The devices to use, such as `["cuda:1"]` or `["cpu:0"]`. The default is every visible GPU,
            or one CPU core if there is none.
        beside_others: Start jobs on a GPU even while other people's are on it. By default they wait.
        cluster: The address of a Ray cluster that this machine is in, or "auto". All of its GPUs are used.
        shared: A folder that all of that cluster's machines have, through which checkpoints move.
        mps: Run every job under a private daemon of NVIDIA's MPS, so that the kernels of jobs on one GPU can
            overlap. One job's fatal GPU fault then ends all jobs on that GPU.
        max_jobs_per_device: The most jobs that may share a device. By default as many share as their limits
            and the memory allow. Under any policy but "tensorshare", the default is two.

    Raises:
        DeviceError: If a device is unknown, or MPS is wanted and is not installed.
        InputError: If the folder cannot be used, or the arguments conflict.

    Example:
        >>> lab = ts.Lab()
        >>> jobs = [
        ...     ts.Job("python train.py --model cnn", name="cnn", max_slowdown=1.3, steps=5000),
        ...     ts.Job("python finetune.py", name="lm", max_slowdown=1.5, steps=2000),
        ... ]
        >>> lab.profile(jobs)
        >>> lab.select_pairs(jobs)
        >>> report = lab.run(jobs).wait()
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        devices: str | Iterable[str] | None = None,
        *,
        beside_others: bool = False,
        cluster: str | None = None,
        shared: str | os.PathLike[str] | None = None,
        mps: bool = False,
        max_jobs_per_device: int | None = None,
    ) -> None:
        check_size_limit(max_jobs_per_device)
        check_flag(beside_others=beside_others, mps=mps)
        found = _find(devices, cluster, shared, bool(mps))
        self._devices = tuple(replace(device, beside_others=bool(beside_others)) for device in found)
        self._max_jobs = max_jobs_per_device and int(max_jobs_per_device)
        is_chosen = not (devices is None and cluster is None and Allocation.of(os.environ) is None)
        self._offer = joining.Offer(self._devices, is_chosen)
        self._store = Store(lab_folder.prepared(path))
        if not self._store.db.is_visitor:
            self._own_store()
        self._runs: dict[int, Run] = {}  # These objects hold what a retry needs and the store does not keep.

    @property
    def path(self) -> Path:
        """The absolute path of the folder that keeps this lab's queue, logs and measurements."""
        return self._store.folder

    @property
    def devices(self) -> list[str]:
        """The names of this lab's devices, such as `["cuda:0", "cuda:1"]`."""
        return [device.name for device in self._devices]

    def profile(
        self,
        jobs: Jobs,
        *,
        seconds: float = profiler.SECONDS,
        timeout_s: float = TIMEOUT_S,
        refresh: bool = False,
        probes: bool | Jobs = False,
        progress: Progress = True,
    ) -> Profiles:
        """Run each job alone until its speed is known, then kill it. Stored profiles are reused.

        Each job runs once on each kind of device in the lab. Services are left out. The run changes none of
        your files: whatever it writes or deletes is thrown away.

        Args:
            jobs: One job or several.
            seconds: How long to measure, after warm-up.
            timeout_s: How long to wait for a step before reporting that the job shows none.
            refresh: Measure again, as after editing a script, and forget the job's measured pairs.
            probes: Also time each job beside three bundled probe jobs, or beside these jobs,
                for half of `seconds` each. That tells a model far more than a profile does.
            progress: Whether to show a bar, or a function of (done, total, doing) that may raise to cancel.

        Raises:
            JobFailed: If a job crashes. The other jobs' profiles are stored first.

        Example:
            >>> jobs = ts.workloads.examples()
            >>> lab.profile(jobs).to_frame()[["step_s", "busy_share", "peak_memory_mib"]]
            >>> lab.profile(jobs[0], seconds=10, refresh=True)
        """
        with reporting(progress) as report:
            dry_runs = DryRuns(self._own_store(), self._devices, seconds, timeout_s, report)
            return dry_runs.profile(as_batch(jobs), refresh, probes)

    def profiles(self, jobs: Jobs) -> Profiles:
        """Return the stored profiles of those jobs that have one, without running anything.

        Example:
            >>> lab.profiles(jobs).to_frame()
        """
        return stored_profiles(self._store, self._devices, self._batch(jobs))

    def measure_pairs(
        self,
        jobs: Iterable[Job] | Iterable[tuple[Job, Job]],
        *,
        budget_s: float = math.inf,
        seconds: float = meter.SECONDS,
        timeout_s: float = TIMEOUT_S,
        device: str | None = None,
        progress: Progress = True,
    ) -> Timings:
        """Time jobs side by side, then kill them. Jobs with no profile are profiled first.

        Args:
            jobs: Given pairs of jobs, it times just those, in order. Given jobs, it times the pairs among
                them that have no measurement, the most informative first.
            budget_s: Stop after this long on the device, start-ups included.
            seconds: How long each pair runs together.
            timeout_s: How long a job may go without a step before its timing is given up.
            device: Measure on a device of the same kind as this one. The default is the lab's first.
            progress: Whether to show a bar, or a function of (done, total, doing) that may raise to cancel.

        Raises:
            InputError: If a job is a service or has several workers, or the lab is on a cluster.
            JobFailed: If a job crashes. The other pairs are stored first.

        Example:
            >>> jobs = ts.workloads.examples()
            >>> lab.measure_pairs([(jobs[0], jobs[1])])
            >>> lab.measure_pairs(jobs, budget_s=120)
        """
        batch, pairs = as_batch_or_pairs(jobs)
        with reporting(progress) as report:
            dry_runs = DryRuns(self._own_store(), self._devices, seconds, timeout_s, report)
            return dry_runs.measure_pairs(self._device(device).kind, batch, pairs, budget_s)

    def predict(self, jobs: Jobs, *, device: str | None = None) -> Estimates:
        """Estimate how much each job would slow down beside each other one, without running anything.

        Args:
            jobs: Up to 1,000 jobs. Profile them first for better estimates.
            device: The device that they would share. The default is the lab's first.

        Example:
            >>> estimates = lab.predict(jobs)
            >>> estimates.to_frame()[["job", "partner", "slowdown", "upper", "source"]]
        """
        planning.check_comparable(batch := self._batch(jobs))
        return planning.Planner(self._store, self._device(device), batch).estimates()

    def select_pairs(
        self, jobs: Jobs, *, pin: NamedPairs = (), forbid: NamedPairs = (), device: str | None = None
    ) -> Pairs:
        """Choose the pairs that save the most time within every limit, and say why the others were refused.

        Nothing is run. The choice assumes that both jobs of a pair start together.

        Args:
            jobs: Up to 1,000 jobs.
            pin: Pairs of jobs or names to choose even if other pairs would save more.
            forbid: Pairs of jobs or names that are never to share.
            device: The device that they would share. The default is the lab's first.

        Raises:
            InputError: If a pinned pair is not allowed. A pin overrides no limit.

        Example:
            >>> lab.select_pairs(jobs).pairs
            >>> lab.select_pairs(jobs, forbid=[(jobs[0], jobs[1])])
        """
        planning.check_comparable(batch := self._batch(jobs))
        planner = planning.Planner(
            self._store, self._device(device), planning.with_lengths(self._store, batch)
        )
        return planner.pairs(Pairing.of(batch, pin, forbid))

    def forecast(
        self,
        jobs: Jobs,
        policy: Any = ("tensorshare", "dedicated", "blind"),
        *,
        pin: NamedPairs = (),
        forbid: NamedPairs = (),
        device: str | None = None,
        devices: int | None = None,
    ) -> "Comparison":
        """Simulate the batch under each policy, on this lab's devices of one kind, without running anything.

        Args:
            jobs: The batch. Each job needs a profile, and `steps`, a total that it shows, or an earlier run.
            policy: One policy or several.
            pin, forbid: These are as in `select_pairs`, and bind only the "tensorshare" policy.
            device: Simulate the devices of the same kind as this one. The default is the lab's first.
            devices: How many such devices to simulate. The default is as many as the lab has.

        Example:
            >>> lab.profile(jobs)
            >>> lab.forecast(jobs, policy=["tensorshare", "dedicated"])
            >>> lab.forecast(jobs, devices=4).to_frame()[["policy", "makespan_s", "largest_group"]]
        """
        from tensorshare.simulation.scenario import MOST_DEVICES

        batch, info = self._batch(jobs), self._device(device)
        if devices is not None:
            check_count(most=MOST_DEVICES, devices=devices)
        infos = [info] * int(devices) if devices else planning.by_kind(self._devices)[info.kind]
        policies, pairing = listed("policy", policy), Pairing.of(batch, pin, forbid)
        return planning.forecast(self._store, infos, batch, policies, pairing, self._max_jobs)

    def run(
        self,
        jobs: Jobs,
        policy: Any = "tensorshare",
        *,
        name: str | None = None,
        pin: NamedPairs = (),
        forbid: NamedPairs = (),
        fail_fast: bool = False,
        on_finish: str | Sequence[Word] | None = None,
    ) -> Run:
        """Queue the jobs and return their `Run` at once. They go on if the notebook closes.

        Args:
            jobs: One job or several. They need not have been profiled.
            policy: "tensorshare" shares where that pays and holds each job to its limit.
                "dedicated" never shares. "blind" always does, whatever the limits. Any other policy that
                `ts.simulate` takes works too, such as a function from a view to a plan, except "oracle".
            name: A name for the run. If the lab has a run of that name, the jobs are added to it with its
                settings. One that is done is skipped, unless code that it loaded has changed. Under Slurm,
                the same holds with no name for a batch that an earlier allocation was given.
            pin, forbid: These are as in `select_pairs`. A pinned pair starts together on an idle device.
            fail_fast: Cancel the rest of the run once any job has failed and has no retry left.
            on_finish: A command to run once, when the run has ended, even if the notebook has closed. It gets
                this folder and environment, and TENSORSHARE_RUN, TENSORSHARE_OUTCOME and TENSORSHARE_SUMMARY.

        Raises:
            InputError: If a job, the policy or a pin is refused. Nothing has then been queued.

        Example:
            >>> run = lab.run(ts.workloads.examples())
            >>> report = run.wait()
            >>> lab.run(ts.sweep("python train.py", {"seed": range(3)}), name="baseline")
            >>> lab.run(jobs, fail_fast=True, on_finish='echo "$TENSORSHARE_SUMMARY" > ended.txt')
        """
        batch = as_batch(jobs)
        submission = self._submission(policy, name, fail_fast, on_finish)
        run, growth = self._grow(batch, name, replace(submission, pairing=Pairing.of(batch, pin, forbid)))
        for note in growth.notes:
            print(note)
        return run

    def search(
        self,
        cmd: str | Sequence[Word] | Callable[..., Any],
        space: Mapping[str, Any],
        metric: str | None = None,
        mode: str | None = None,
        trials: int = 30,
        prune: bool = False,
        seed: int | None = None,
        *,
        at: str = "last",
        name: str | None = None,
        policy: Any = "tensorshare",
        on_finish: str | Sequence[Word] | None = None,
        **options: Any,
    ) -> Run:
        """Search for the best values of a command's or a function's parameters, and return the run at once.

        Optuna's TPE samples each trial just before a device has room for it. The search goes on if the
        notebook closes.

        Args:
            cmd: A command or a function, which gets each trial's values as in `ts.sweep`.
            space: By its name, each parameter's "uniform(a, b)", "loguniform(a, b)", "int(a, b)", list of
                choices, or distribution from Optuna.
            metric, mode, at: What is best, as in `Run.best`. For a function, the default is what it returns.
            trials: How many trials the run is to have.
            prune: End a trial early if its metric is worse than the finished trials' median at that point.
            seed: The sampler's seed.
            name: A name for the run. The same search under the same name adds only the trials that it lacks.
            policy, on_finish: These are as in `run`.
            options: Arguments for every `Job`, and `profile_by`, `style`, `flags` and `lists` of `ts.sweep`.

        Raises:
            InputError: If an argument cannot be used. Nothing has then been queued.

        Example:
            >>> space = {"lr": "loguniform(1e-4, 1)", "model": ["a", "b"]}
            >>> run = lab.search("python train.py", space, metric="val_loss", trials=30, prune=True)
            >>> run.wait()
            >>> run.best()
        """
        search = searching.NewSearch(cmd, space, (metric, mode, at), prune, seed, options)
        run, growth = self._search(search, trials, self._submission(policy, name, False, on_finish))
        for note in growth.notes:
            print(note)
        return run

    def estimate(self, jobs: Jobs, *, progress: Progress = True) -> TimeEstimate:
        """List the jobs' commands, and say about how long they will take, shared and in turn.

        Nothing is queued. Jobs with no profile are profiled first, which also finds a script's total.

        Example:
            >>> lab.estimate(ts.sweep("python train.py", {"seed": range(8)}))
        """
        self.profile(batch := self._batch(jobs), progress=progress)
        devices = planning.by_kind(self._devices)[self._devices[0].kind]
        return planning.estimate(self._store, devices, batch, self._max_jobs)

    def runs(self, *labels: str | int) -> Runs:
        """Return the runs of these names or numbers, or else all in this lab's folder, oldest first.

        That includes the runs of earlier notebooks. The last is the one that was last given a batch.

        Example:
            >>> latest, baseline = lab.runs()[-1], lab.runs()["baseline"]
            >>> lab.runs("baseline", "wider").results()
        """
        given = [number_of(self._store, each) for label in labels for each in as_list(label)]
        numbers = dict.fromkeys(given) if labels else self._store.runs.in_order()
        store, offer = self._store, self._offer
        return Runs(store, (self._runs.get(number) or Run(store, number, offer=offer) for number in numbers))

    def executor(self, *, profile_by: str | Iterable[str] | None = None, **options: Any) -> "LabExecutor":
        """Return a `concurrent.futures.Executor` that runs each call as a job, in a fresh process.

        The calls of one function share a profile and a device, as the jobs of a sweep do.

        Args:
            profile_by: The arguments that change speed or memory, as in `ts.sweep`.
            options: Arguments for every `Job`, such as `max_slowdown` or `retries`.

        Example:
            >>> with lab.executor(max_slowdown=1.5) as executor:
            ...     accuracies = list(executor.map(train, [0.1, 0.01, 0.001]))
            >>> executor.run.results()
        """
        from tensorshare.api.executor import LabExecutor

        return LabExecutor(self._run_anew, profile_by, options)

    def optimize(
        self,
        study: "optuna.Study",
        objective: "Callable[[optuna.Trial], Any]",
        n_trials: int | None = None,
        *,
        timeout: float | None = None,
        catch: type[Exception] | Iterable[type[Exception]] = (),
        callbacks: "Iterable[Callable[[optuna.Study, optuna.trial.FrozenTrial], object]] | None" = None,
        policy: Any = "tensorshare",
        progress: Progress = True,
        **options: Any,
    ) -> Run:
        """Do as `study.optimize` does, with each trial as a job, and as many at once as the devices can take.

        The study stays in this process, and a trial is sampled only once its job runs. The call returns the
        run when all trials have ended. An interrupt fails the running trials, and cancels every job. If this
        process is killed, the jobs that are queued by then still give a stored study their results.

        Args:
            n_trials: How many trials to run. By default they go on until `timeout`, or until the study stops.
            timeout: Begin no trial after so many seconds.
            catch: Exceptions that only fail their trial. Any other is raised once the running trials have
                ended. A job that is killed or cancelled raises `ts.JobFailed`.
            callbacks: Functions of (study, trial), which are called in this process as each trial ends.
            policy: This is as in `run`.
            progress: Whether to show a bar, or a function of (done, total, doing) that may raise to cancel.
            options: Arguments for every `Job`, such as `max_slowdown` or `retries`.

        Raises:
            InputError: If an argument cannot be used, or the lab is on a cluster. No trial has then begun.

        Example:
            >>> def objective(trial):
            ...     return (trial.suggest_float("x", -10, 10) - 2) ** 2
            >>> study = optuna.create_study()
            >>> run = lab.optimize(study, objective, n_trials=20, max_slowdown=1.5)
            >>> study.best_params
        """
        _need_optuna("lab.optimize")
        from tensorshare.api.tuning.optimizing import Search, TrialJobs, check_limits, shared_study

        check_limits(n_trials, timeout)
        shared = shared_study(study, catch, callbacks)
        jobs = TrialJobs(study, objective, options, self._devices, self.path)
        with reporting(progress) as report:
            search = Search(run := self.run([], policy), shared, jobs.parameters)
            with search.with_heir():
                search.carry_out(jobs, n_trials, timeout, report)
        return run

    def usage(self, seconds: float = 0.5) -> DeviceUsage:
        """Measure each device's utilisation and memory over the next `seconds`, and our jobs' part of them.

        Example:
            >>> lab.usage().to_frame()[["device", "busy_share", "our_busy_share"]]
        """
        check_positive(seconds=seconds)
        if self._devices[0].cluster:
            found = survey.read(self._devices, self.path, self._store.running(), seconds)
        else:
            found = occupancy.read(self._devices, self.path, self._store.running, seconds)
        running = self._store.running()
        names = [[job.name for job in running if job.address == d.address] for d in self._devices]
        return DeviceUsage(list(zip(self._devices, names, found, strict=True)))

    def model(self, *, device: str | None = None) -> "Model":
        """Return the model behind `predict`, fitted to all that has been measured up to now.

        Args:
            device: The model is for devices of the same kind as this one. The default is the lab's first.

        Example:
            >>> lab.measure_pairs(jobs)
            >>> lab.model().evaluate()
        """
        return planning.tables(self._store, self._device(device)).model()

    def measurements(self, *, device: str | None = None) -> "Measurements":
        """Return, as a table, the profiles and pairs that this lab has measured or imported.

        Args:
            device: The table is for devices of the same kind as this one. The default is the lab's first.

        Example:
            >>> lab.measurements().to_csv("solo.csv", "pairs.csv")
        """
        return planning.tables(self._store, self._device(device)).measurements()

    def import_measurements(self, table: "Measurements", *, device: str | None = None) -> None:
        """Add a table to what this lab learns from.

        The table's pairs count as measured for the jobs whose `workload` it names.

        Args:
            table: Measurements, such as those of another lab.
            device: One of this lab's devices that is of the kind on which the table was measured. It is
                needed only if the table has another name for that kind than this lab has.

        Raises:
            InputError: If `device` is not given, and the lab has no device of the table's kind.

        Example:
            >>> lab.import_measurements(ts.read_measurements("solo.csv", "pairs.csv"))
        """
        from tensorshare.api.learning import import_table, kind_of
        from tensorshare.datasets.tables.measurements import checked

        table = checked(table)
        kind = kind_of(table, self._devices) if device is None else self._device(device).kind
        import_table(self._store, table, kind)

    def history(self) -> PastRuns:
        """List the lab's runs, the latest first, with their dates, commands, outcomes and GPU-hours saved.

        Example:
            >>> lab.history()
            >>> lab.history().to_frame().gpu_hours_saved.sum()
        """
        return upkeep.history(self._store)

    def clean(self, older_than_days: float = 30, *, delete: bool = False) -> Cleanup:
        """Say which old runs would be deleted or, with `delete=True`, delete them.

        A run goes with its jobs' output folders, results, logs and checkpoints. Runs that have not ended,
        what the lab has learned, and anything outside the lab's folder always stay. No number is used again.

        Args:
            older_than_days: How long ago a run must have ended.
            delete: Go ahead. This cannot be undone.

        Example:
            >>> lab.clean(older_than_days=30)
            >>> lab.clean(older_than_days=30, delete=True)
        """
        return upkeep.clean(self._store, older_than_days, delete)

    def drain(self, device: str, *, suspend: bool = True) -> Drain:
        """Free a device for someone else: no job of this lab starts on it until `undrain`.

        No work is lost. The result lists the jobs that are still on the device, and calling this again
        brings that up to date. A drain holds for every notebook that opens this lab's folder.

        Args:
            device: The device's name, such as "cuda:1".
            suspend: Have the running jobs that can be suspended save, and go on elsewhere. The others run to
                their end, as all do if this is False.

        Example:
            >>> lab.drain("cuda:1")
            >>> lab.undrain("cuda:1")
        """
        return upkeep.drain(self._store, self._devices, device, suspend)

    def undrain(self, device: str | None = None) -> list[str]:
        """Let jobs start again on a drained device, or on all. Return the names of those that were drained.

        Example:
            >>> lab.undrain("cuda:1")
            >>> lab.undrain()
        """
        return upkeep.undrain(self._store, self._devices, device)

    @property
    def drained(self) -> list[str]:
        """The names of the devices that are drained."""
        return [name for name, _ in self._store.requests.drains().values()]

    def __repr__(self) -> str:
        drained = dict.fromkeys(self._store.requests.drains(), "drained")
        about = {d.name: filter(None, [d.kind, drained.get(d.address), d.note]) for d in self._devices}
        lines = [f"  {name}: {'; '.join(parts)}" for name, parts in about.items()]
        return "\n".join([f"Lab at {self.path}", *lines])

    def _own_store(self) -> Store:
        """Return the store, ready to be written, and aware of this machine's drivers."""
        self._store.db.claim()
        for kind, driver in {device.kind: device.driver for device in self._devices if device.driver}.items():
            self._store.measurements.note_driver(kind, driver)
        return self._store

    def _submission(
        self, policy: Any, name: str | None, fail_fast: bool, on_finish: str | Sequence[Word] | None
    ) -> Submission:
        """Check these arguments of `run`, and return the settings of a new run."""
        check_flag(fail_fast=fail_fast)
        if name is not None:
            growing.check_name(name)
        return Submission(
            custom.name_of(policy, tuple(each for each in SERVICE_LAWS if each not in POLICIES)),
            self._devices,
            own_policy=None if isinstance(policy, str) else custom.packed(policy),
            max_jobs_per_device=self._max_jobs,
            fail_fast=bool(fail_fast),
            on_finish=None if on_finish is None else OnFinish.of(on_finish),
            name=name,
        )

    def _run_anew(self, jobs: Jobs) -> Run:
        """Queue jobs as a run that is new even under Slurm, since their caller awaits each one's value."""
        batch, submission = as_batch(jobs), self._submission("tensorshare", None, False, None)
        return self._run_of(Growth(submit(self._own_store(), batch, submission), batch, [], []), submission)

    def _grow(self, batch: list[Job], label: str | int | None, submission: Submission) -> tuple[Run, Growth]:
        """Queue a batch as a new run, or in the run of this name or number."""
        store = self._own_store()
        if label is None and batch:
            label = joining.name_under_slurm(store, lambda: sorted(map(configuration_of, batch)), submission)
        if label is None:
            growth = Growth(submit(store, batch, submission), batch, [], [])
        else:
            growth = growing.grow(store, batch, label, self._placed(label, submission))
        return self._run_of(growth, submission), growth

    def _search(self, search: searching.NewSearch, trials: int, submission: Submission) -> tuple[Run, Growth]:
        _need_optuna("lab.search")
        store, [template] = self._own_store(), search.jobs([0])
        name = submission.name or joining.name_under_slurm(
            store, lambda: [search.plan, template.sweep, configuration_of(template)], submission
        )
        submission = self._placed(name, replace(submission, name=name))
        run = self._run_of(growth := searching.start(store, search, trials, submission), submission)
        if growth.skipped:
            run._remember(joining.unfinished_trials(store, run.id, template))
            if names := run.retry("trial-*"):
                growth.notes.append(f"{len(names):,} that had not finished run again.")
                if submission.on_finish and not growth.queued:
                    run._queue([], on_finish=submission.on_finish)
        return run, growth

    def _placed(self, label: str | int | None, submission: Submission) -> Submission:
        """Return a submission with the devices for the run of this name or number, if the lab has one."""
        if label is None or (number := self._store.runs.find(label)) is None:
            return submission
        joining.into(self._store, number, submission)  # This refuses settings that the run does not have.
        return replace(submission, devices=joining.devices_for(self._store, number, self._offer))

    def _run_of(self, growth: Growth, submission: Submission) -> Run:
        self._store.runs.set_latest(growth.run)
        self._store.db.publish()
        fresh = Run(self._store, growth.run, (), submission.own_policy, self._offer)
        run = self._runs.setdefault(growth.run, fresh)
        run._remember(growth.queued)
        run._notes = growth.notes
        return run

    def _device(self, name: str | None) -> DeviceInfo:
        for device in self._devices:
            if name in (None, device.name):
                return device
        raise DeviceError(f"Unknown device {name!r}. This lab has {', '.join(self.devices)}.")

    def _batch(self, jobs: Jobs) -> list[Job]:
        """Return the jobs as they would be queued, with siblings under one profile."""
        return with_shared_profiles(self._store, self._devices, as_batch(jobs))


def _need_optuna(call: str) -> None:
    if find_spec("optuna") is None:
        raise TensorShareError(f"{call} needs Optuna. Install it with `pip install optuna`.")


def _find(
    devices: str | Iterable[str] | None, cluster: str | None, shared: str | os.PathLike[str] | None, mps: bool
) -> Sequence[DeviceInfo]:
    """Return the devices that these arguments of `Lab` choose."""
    if cluster is not None and devices is not None:
        raise InputError(
            f"Give devices or cluster. To choose a machine's, set {ALLOWED_VARIABLE} before ray start."
        )
    if cluster is None and shared is not None:
        raise InputError("shared is for the machines of a cluster. Give cluster= too.")
    found = find_devices(devices) if cluster is None else survey.find(cluster, shared, mps)
    for core in (device for device in found if mps and device.core is not None):
        raise InputError(f"MPS needs a GPU, and {core.name} is a CPU core. Leave mps out.")
    return under_mps(found) if mps and cluster is None else found
