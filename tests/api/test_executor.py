"""`lab.executor()` behaves as the standard library's executors do."""

import os
import time
from concurrent import futures

import pytest
from helpers import until

import tensorshare as ts


def gate(path):
    def wait_for_file():
        while not os.path.exists(path):  # noqa: PTH110
            time.sleep(0.02)
        return "opened"

    return wait_for_file


def test_submit_map_and_callbacks(lab):
    seen = []
    with lab.executor() as executor:
        assert isinstance(executor, futures.Executor)
        good, bad = executor.submit(pow, 2, exp=5), executor.submit(int, "x")
        good.add_done_callback(lambda _: seen.append(executor.submit(abs, -1)))
        assert list(executor.map(divmod, [7, 9], [2, 4, 6])) == [(3, 1), (2, 1)]
        assert set(futures.as_completed([good, bad])) == {good, bad}
        assert list(executor.map(abs, [])) == []
        until(lambda: seen)
    assert (good.result(), type(bad.exception()), seen[0].result(0)) == (32, ValueError, 1)
    assert executor.run.results().loc[0, ["name", "base", "exp", "result"]].tolist() == ["pow-0", 2, 5, 32]
    assert lab.history().to_frame().commands[0][0] == "pow(base=2, exp=5)"
    with pytest.raises(RuntimeError, match="after shutdown"):
        executor.submit(abs, 1)


def test_only_what_has_not_started_can_be_cancelled(lab, tmp_path):
    executor = lab.executor(alone=True)
    first, second, third = (executor.submit(gate(str(tmp_path / "open"))) for _ in range(3))
    until(first.running)
    assert (first.cancel(), second.cancel(), second.cancel()) == (False, True, True)
    assert futures.wait([first, second], timeout=0).done == {second}
    with pytest.raises(TimeoutError):
        next(executor.map(abs, [1, 2], timeout=0.01))
    executor.shutdown(wait=False, cancel_futures=True)
    assert third.cancelled()
    until(lambda: list(executor.run.results().state) == ["running"] + 4 * ["cancelled"])
    (tmp_path / "open").touch()
    executor.shutdown()
    assert first.result(0) == "opened"


def test_cancelling_the_run_resolves_its_futures(lab):
    with lab.executor(alone=True) as executor:
        running, queued = executor.submit(time.sleep, 100), executor.submit(time.sleep, 100)
        until(running.running)
        executor.run.cancel()
    assert isinstance(running.exception(0), ts.JobFailed)
    assert futures.wait([queued], timeout=0).done == {queued}
    assert queued.cancelled()


def test_a_future_follows_retries_and_calls_share_a_profile(lab):
    def flaky(seed, config):
        mark = os.environ["TENSORSHARE_OUT"] + "/tried"
        if seed == 0 and not os.path.exists(mark):  # noqa: PTH110
            os.mkdir(mark)  # noqa: PTH102
            raise OSError
        return seed

    with lab.executor(retries=1, profile_by="batch") as executor:
        calls = [executor.submit(flaky, seed, {"batch": b, "lr": seed}) for seed, b in enumerate([8, 8, 16])]
    assert [call.result() for call in calls] == [0, 1, 2]
    keys = [lab._store.job(executor.run.id, call.name).workload for call in calls]
    assert keys[0] == keys[1] != keys[2]


def test_bad_options_and_calls_are_refused_at_once(lab):
    with pytest.raises(ts.InputError, match="max_workers"):
        lab.executor(max_workers=4)
    with pytest.raises(ts.InputError, match="max_slowdown"):
        lab.executor(max_slowdown=0)
    with pytest.raises(ts.InputError, match="uses 'obj', which cannot be pickled"):
        lab.executor().submit(len, (n for n in "ab"))
    assert lab.runs() == []
