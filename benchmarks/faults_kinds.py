"""The faults of the campaign. Each is a function that injects one into a `Campaign`."""

import contextlib
import os
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

import psutil
from faults_campaign import Campaign, is_stopped, sent

import tensorshare as ts
from tensorshare.core.files import try_lock
from tensorshare.core.scheduling import ClusterView, Plan
from tensorshare.runtime import control
from tensorshare.runtime.keeper.folder import JobFolder
from tensorshare.runtime.keeper.reports import StepReports

MISSING_S = 2.0
# This submitter stops itself while it has the store locked, where Ctrl-Z may find any.
SUBMITTER = """import os, signal, sys, tensorshare as ts
with ts.Lab(sys.argv[1], "cpu:0")._store.transaction():
    os.kill(os.getpid(), signal.SIGSTOP)"""


class Hangs:
    """A policy that never answers. A stubborn one ignores the interrupt, so that the supervisor must exit."""

    deadline_s = 1

    def __init__(self, stubborn: bool) -> None:
        self.stubborn = stubborn

    def __call__(self, view: ClusterView) -> Plan:
        while True:
            with contextlib.suppress(BaseException if self.stubborn else Exception):
                time.sleep(60)


def kill_the_client(campaign: Campaign) -> None:
    campaign.end_client()
    campaign.start_client()


def kill_the_supervisor(campaign: Campaign) -> None:
    campaign.until(lambda: sent(campaign.supervisor(), "kill"))


def kill_supervisors_under_a_future(campaign: Campaign) -> None:
    campaign.submit_future()
    for _ in range(control.MOST_CRASHES + 2):
        kill_the_supervisor(campaign)


def stop_the_supervisor(campaign: Campaign) -> None:
    supervisor = campaign.until(lambda: sent(campaign.supervisor(), "suspend"))
    time.sleep(campaign.random.uniform(0.2, 3))
    sent(supervisor, "resume")


def stall_the_supervisor_and_cancel(campaign: Campaign) -> None:
    name = campaign.start_gated()
    campaign.until(lambda: sent(campaign.supervisor(), "suspend") and campaign.run.status().stalled, False)
    campaign.cancel(name)


def hang_a_policy(campaign: Campaign) -> None:
    job = campaign.job(priority=1)
    campaign.hits[job.name]["unplanned"] += 1
    campaign.runs[job.name] = campaign.lab.run(job, Hangs(stubborn=campaign.random.random() < 0.3))


def kill_a_job(campaign: Campaign, chosen: Callable[[str], bool] = bool) -> None:
    campaign.until(
        lambda: campaign.kill_one([each for each in campaign.workers() if chosen(each[1])], "killed")
    )


def kill_a_keeper(campaign: Campaign, chosen: Callable[[str], bool] = bool) -> None:
    campaign.until(
        lambda: campaign.kill_one([each for each in campaign.keepers() if chosen(each[1])], "unkept")
    )


def kill_a_paused_jobs_keeper(campaign: Campaign) -> None:
    by_signal = campaign.random.random() < 0.5

    def is_paused(name: str) -> bool:
        if by_signal:
            return any(each == name and is_stopped(process) for process, each in campaign.of_jobs(""))
        return StepReports(campaign.folder_of(name).steps).read(False).standing_still

    kill_a_keeper(campaign, is_paused)


def kill_a_keeper_with_retries(campaign: Campaign) -> None:
    kill_a_keeper(campaign, lambda name: bool(campaign.hits[name]["retries"] and campaign.account(name)))


def kill_a_keeper_and_the_supervisor(campaign: Campaign) -> None:
    kill_a_keeper(campaign)
    kill_the_supervisor(campaign)


def kill_a_put_back_job(campaign: Campaign) -> None:
    kill_a_job(campaign, campaign.is_put_back)


def kill_a_put_back_jobs_keeper(campaign: Campaign) -> None:
    kill_a_keeper(campaign, campaign.is_put_back)


def kill_a_put_back_jobs_supervisor(campaign: Campaign) -> None:
    campaign.until(lambda: any(campaign.is_put_back(job.name) for job in campaign.store.running()))
    kill_the_supervisor(campaign)


def kill_an_agent(campaign: Campaign) -> None:
    parent = campaign.job(gated=True)
    campaign.add([parent, child := campaign.job(mark="{parent}", after=parent)])
    campaign.parents[child.name] = parent.name
    campaign.until(lambda: [sent(agent, "kill") for agent, _ in campaign.processes("tensorshare.api.agent")])
    campaign.let_end(parent.name)


def suspend_a_job(campaign: Campaign) -> None:
    campaign.suspend(campaign.start_gated())


def suspend_a_job_and_kill_its_keeper(campaign: Campaign) -> None:
    name, delay_s = campaign.start_gated(), campaign.random.random() * 0.1
    keeper, folder = [each for each in campaign.keepers() if each[1] == name], campaign.folder_of(name)

    def ask() -> None:
        with contextlib.suppress(ts.InputError):  # The job had yet to save, and runs on.
            campaign.suspend(name)

    (asking := threading.Thread(target=ask)).start()
    while asking.is_alive() and not folder.leave.exists():
        time.sleep(0.002)
    time.sleep(delay_s)
    campaign.kill_one(keeper, "unkept")
    asking.join()


def suspend_a_job_that_waits(campaign: Campaign) -> None:
    parent = campaign.job(gated=True)
    campaign.add([parent, child := campaign.job(after=parent)])
    campaign.parents[child.name] = parent.name
    campaign.timed(campaign.suspend, child.name)
    campaign.let_end(parent.name)


def fill_the_disk(campaign: Campaign, meanwhile: Callable[[], object] | None = None) -> None:
    """Keep the lab's own small disk full for a while, as a runaway writer would."""
    campaign.until(campaign.workers)
    ballast, over = campaign.lab.path.with_name("ballast"), threading.Event()

    def fill() -> None:
        with ballast.open("ab", buffering=0) as file:
            while not over.wait(0.01):
                with contextlib.suppress(OSError):
                    os.posix_fallocate(file.fileno(), ballast.stat().st_size, shutil.disk_usage(ballast).free)

    (filler := threading.Thread(target=fill)).start()
    try:
        time.sleep(campaign.random.uniform(0.5, 2))
        for _, name in campaign.of_jobs(""):
            campaign.hits[name]["on a full disk"] = 1
        if meanwhile:
            meanwhile()
    finally:
        over.set()
        filler.join()
        ballast.unlink()


def fill_the_disk_and_cancel(campaign: Campaign) -> None:
    name = campaign.start_gated()
    fill_the_disk(campaign, lambda: campaign.cancel(name))


def reinstall_the_package(campaign: Campaign) -> None:
    """Do to the campaign's copy of the package what pip does: move it away, and then add file after file."""
    campaign.add([campaign.job() for _ in range(4)])
    campaign.until(campaign.keepers)
    package = Path(ts.__file__).parent
    assert package.is_relative_to(campaign.folder)
    away = package.rename(package.with_name("~ensorshare"))
    time.sleep(MISSING_S)
    shutil.copytree(away, package, symlinks=True)
    shutil.rmtree(away)


def stop_a_submitter_and_cancel(campaign: Campaign) -> None:
    name = campaign.start_gated()
    submitter = psutil.Popen([sys.executable, "-c", SUBMITTER, campaign.lab.path], stderr=subprocess.DEVNULL)
    try:
        campaign.until(lambda: is_stopped(submitter), feed=False)
        campaign.cancel(name)
    finally:
        sent(submitter, campaign.random.choice(["resume", "kill"]))
        submitter.wait()


def restart_the_machine(campaign: Campaign) -> None:
    """Kill all of the lab's processes at once, and mark the jobs' journals as being of an earlier boot."""
    campaign.until(campaign.workers)
    campaign.end_client()
    while (lock := try_lock(campaign.lab.path / control.LOCK)) is None:
        sent(campaign.supervisor(), "kill")
        time.sleep(0.01)
    gone = set()
    while processes := [process for process, _ in campaign.processes()]:
        for process in processes:
            sent(process, "suspend")
        gone |= {name for _, name in campaign.of_jobs("")}
        for process in processes:
            sent(process, "kill")
    begun = set()
    for job in campaign.store.open_jobs():
        if (folder := JobFolder.of(campaign.lab.path, job.id)).journal.exists():
            folder.journal.write_text(folder.journal.read_text().replace('command ["', 'command ["before '))
            if job.name in gone and not folder.read_exit():
                begun.add((job.name, job.attempt))
                campaign.hits[job.name]["restarts"] += 1
                if folder.returned.exists():
                    campaign.hits[job.name]["lines when returned"] = len(campaign.account(job.name))
    os.close(lock)
    for run in {campaign.runs[name].id: campaign.runs[name] for name, _ in begun}.values():
        for row in run.status().to_frame().itertuples():
            if (row.name, row.attempt) in begun and row.state in ("running", "queued"):
                campaign.hits[row.name]["shown as alive"] += 1
    campaign.start_client()


# These are the faults in a campaign of 1,000.
FAULTS: dict[Callable[[Campaign], None], int] = {
    kill_the_client: 60,
    kill_the_supervisor: 90,
    kill_supervisors_under_a_future: 10,
    stop_the_supervisor: 40,
    stall_the_supervisor_and_cancel: 5,
    hang_a_policy: 15,
    kill_a_job: 120,
    kill_a_keeper: 130,
    kill_a_paused_jobs_keeper: 70,
    kill_a_keeper_with_retries: 100,
    kill_a_keeper_and_the_supervisor: 30,
    kill_a_put_back_job: 35,
    kill_a_put_back_jobs_keeper: 35,
    kill_a_put_back_jobs_supervisor: 20,
    kill_an_agent: 10,
    suspend_a_job: 40,
    suspend_a_job_and_kill_its_keeper: 25,
    suspend_a_job_that_waits: 35,
    fill_the_disk: 40,
    fill_the_disk_and_cancel: 15,
    reinstall_the_package: 30,
    stop_a_submitter_and_cancel: 20,
    restart_the_machine: 25,
}
# Under "tensorshare", hardly a job this short is paused or put back.
NEED_TURNS = (
    kill_a_paused_jobs_keeper,
    kill_a_put_back_job,
    kill_a_put_back_jobs_keeper,
    kill_a_put_back_jobs_supervisor,
)
