"""The view, the plan, the ledger and the guard take groups of any size. The size limit is one setting."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from virtual import Cluster, Sim

import tensorshare as ts
from tensorshare.core.phases import TRANSITIONS, Phase
from tensorshare.core.queue import Task
from tensorshare.scheduling.policies.default.group import Group
from tensorshare.scheduling.policies.default.guard import guard
from tensorshare.simulation.device import SimulatedCluster
from tensorshare.simulation.world import SimulatedJob, Workload, World, imperfections_of


class Crowd:
    """Starts every job that fits. It runs the real guard, unless that is turned off."""

    def __init__(self, guarded=True):
        self.guarded = guarded

    def decide(self, view):
        [device], plan = view.devices, {}
        if self.guarded:  # No job can be put back, so only pauses can help.
            plan = guard(
                Group.on(view, device._replace(jobs=tuple(j._replace(allowance_s=0) for j in device.jobs)))
            )
        group = [job.task for job in device.jobs]
        for task in view.waiting:
            if view.fit(device, *group, task):
                plan[task.id], group = ts.Placement(device.address), [*group, task]
        return plan


def crowded(sims, max_jobs, guarded=True, truth=lambda job, partner: 1.3):
    return Cluster(sims, "crowd", max_jobs=max_jobs, own={"crowd": Crowd(guarded)}, truth=truth).run()


@pytest.mark.parametrize(("max_jobs", "memory_mib", "largest"), [(2, 1000, 2), (4, 1000, 4), (4, 4500, 3)])
def test_the_size_limit_and_memory_bound_a_group(max_jobs, memory_mib, largest):
    sims = [Sim(name, length_s=10, limit=math.inf, memory_mib=memory_mib) for name in "abcde"]
    assert crowded(sims, max_jobs).devices[0].most_memory_mib == largest * memory_mib


@pytest.mark.parametrize("size", [3, 5])
@pytest.mark.parametrize("declared", [True, False])
def test_the_guard_holds_a_limit_in_a_group_that_breaks_it_unguarded(size, declared):
    def slowdown(guarded):
        sims = [Sim("tight", length_s=20, declared=declared)]
        sims += [Sim(f"loose{n}", length_s=25, limit=9, declared=declared) for n in range(size - 1)]
        crowded(sims, size, guarded)
        assert len(sims[0].status.partners) == size - 1
        return sims[0].slowdown

    assert slowdown(guarded=True) <= 1.3 < 1.55 < slowdown(guarded=False)


@settings(max_examples=8)
@given(
    st.lists(st.tuples(st.sampled_from([8, 20]), st.sampled_from([1.2, 2, math.inf])), min_size=3, max_size=6)
)
def test_every_member_of_a_group_ends_with_a_true_account(specs):
    sims = [Sim(f"job{n}", length_s=length_s, limit=limit) for n, (length_s, limit) in enumerate(specs)]
    for sim in crowded(sims, 4).sims:
        assert sim.status.state == "done"
        assert sim.status.slowdown == pytest.approx(sim.slowdown, rel=0.03)


def test_time_in_a_larger_group_is_not_taken_for_a_pairs():
    cluster = crowded([Sim(name, length_s=20, limit=math.inf) for name in "abc"], 3)
    assert cluster.predictor.measured("test") == {}


def test_on_an_ideal_simulated_device_the_delays_of_busy_partners_add_up():
    world = World("test", {"w": Workload(0.1, 1.0, 0.0)}, {("w", "w"): 1.2}, imperfections_of(False))
    tasks = [Task(job, "", "w", 1.3, 1000, (), "") for job in range(3)]
    cluster = SimulatedCluster(world, [SimulatedJob(task) for task in tasks], count=1, seed=0)
    [device] = cluster.devices.values()
    for task in tasks:
        device.start(task, 0.0)
    ends = [sample.exit.at for sample in device.poll(1000.0).jobs.values()]
    assert ends == pytest.approx([140] * 3, abs=0.5)
    assert [cluster.segments[job][0].slots for job in range(3)] == [{0: 0}, {0: 1}, {0: 2}]


def test_a_job_enters_only_the_phases_that_the_table_allows():
    assert TRANSITIONS.keys() == set(Phase)
    cluster = Cluster([Sim("job")]).run(until=5)
    tracker = cluster.engine.running[0]
    cluster.engine.cancel(0, cluster.now)
    assert tracker.phase is Phase.STOPPING
    with pytest.raises(AssertionError, match="cannot go from"):
        tracker.enter(Phase.PAUSED)
    assert (cluster.run().sims[0].status.state, tracker.phase) == ("cancelled", Phase.ENDED)
