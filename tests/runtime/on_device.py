"""Real jobs under real keepers, which a test steers in place of a supervisor. That is quicker than a lab."""

import time

import psutil
from helpers import until

from tensorshare.core.queue import Task
from tensorshare.runtime.hardware.discovery import find_devices, open_device
from tensorshare.runtime.keeper.folder import JobFolder
from tensorshare.runtime.keeper.launch import prepare


class Jobs:
    """The jobs on one device. Those that still run are ended with the `with` block."""

    def __init__(self, lab, device="cpu:0"):
        self.device = open_device(find_devices(device)[0] if isinstance(device, str) else device, lab)
        self.lab, self.samples, self._count = lab, {}, 0

    def start(self, job):
        self._count += 1
        JobFolder.of(self.lab, self._count).prepare(prepare(job, dry_run=False))
        return Started(self, self._count).start()

    def poll(self):
        """Return the samples of the jobs that are on the device. `samples` keeps the last of every job."""
        self.samples |= (present := self.device.poll(time.monotonic()).jobs)
        return present

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for number, sample in self.poll().items():
            if not sample.exit:
                self.device.stop(number, time.monotonic(), abruptly=True)
        until(lambda: not self.poll())


class Started:
    def __init__(self, jobs, number):
        self._jobs, self._device, self.number = jobs, jobs.device, number
        self.folder = JobFolder.of(jobs.lab, number)

    def start(self):
        self._device.start(Task(self.number, "job", "w", 2.0, None, (), ""), time.monotonic())
        return self

    def poll(self):
        self._jobs.poll()
        return self._jobs.samples[self.number]

    def wait(self):
        """Return the sample in which the job leaves its device."""
        return until(lambda: (sample := self.poll()).exit and sample, 60)

    def log(self):
        return self.folder.log.read_text()

    def process(self):
        """Return the process whose id the job prints first, as `pid 123`."""
        return psutil.Process(int(until(lambda: self.log().split()[1:])[0]))

    def set_paused(self, paused):
        self._device.set_paused(self.number, paused, time.monotonic())

    def suspend(self):
        self._device.suspend(self.number, time.monotonic())

    def end(self, abruptly=False):
        self._device.stop(self.number, time.monotonic(), abruptly)
        return self.wait().exit
