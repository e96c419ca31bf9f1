"""The hook does no harm to a script on CUDA. The scripts run on the strict stand-in, in tests/fakes/cuda."""

import json
import sys
import textwrap

import pytest
from helpers import TESTS, logged, python, rows

import tensorshare as ts

A, B = {"uuid": "GPU-a"}, {"uuid": "GPU-b", "bus": 1}
SETUP = """
import json, os, sys, time, torch, strict_cuda
def optimizer_on(device):
    return torch.optim.SGD([torch.zeros(1).to(device).requires_grad_()], lr=0.1)
"""


def script(code, **options):
    return python(SETUP + textwrap.dedent(code), **options)


def test_loader_workers_start_after_the_first_step(fake_cuda, open_lab):
    fake_cuda([A])
    run = open_lab(None).run(ts.Job([sys.executable, TESTS / "scripts/stock.py", "--batches", 10], "job"))
    report = run.wait()
    assert (rows(report).error.job, rows(report).steps_done.job, list(report.notes)) == ("", 20, [])
    assert logged(run, "job")["device"] == "cuda"


def test_the_hook_waits_asleep_on_the_models_card_and_opens_no_other(fake_cuda, open_lab):
    """The script sees two cards, and never makes the model's the current one."""
    fake_cuda([A, B])
    code = """
        os.environ["CUDA_VISIBLE_DEVICES"] = "GPU-b,GPU-a"
        optimizer, ahead_s = optimizer_on("cuda:1"), []
        for _ in range(20):
            strict_cuda.card(1).launch(seconds=0.05)
            optimizer.step()
            ahead_s.append(strict_cuda.card(1).done_at - time.monotonic())
        card = strict_cuda.card(1)
        print(json.dumps([strict_cuda.contexts(), strict_cuda.state.spun_s, max(ahead_s), card.fraction]))
    """
    run = open_lab("cuda:0").run(script(code, memory_cap_mib=4000))
    report = run.wait()
    assert (rows(report).error.job, list(report.notes)) == ("", [])
    contexts, spun_s, ahead_s, fraction = logged(run, "job")
    assert (contexts, spun_s, fraction) == ([1], 0, 0.25)
    assert 0 < ahead_s < 0.06  # The card is never idle, and never more than one step behind.


def test_the_memory_cap_holds_from_the_first_allocation(fake_cuda, open_lab):
    fake_cuda([A])
    code = "torch.zeros(100 << 20, dtype=torch.uint8, device='cuda')"
    jobs = [script(code, name=f"{mib} MiB", memory_cap_mib=mib) for mib in (50, 99999)]
    frame = rows(open_lab(None).run(jobs, "blind").wait())
    assert frame.state.tolist() == ["failed", "done"]
    assert frame.error.iloc[0].startswith("ran out of memory")


def test_an_error_in_the_hook_is_reported_and_never_reaches_the_script(fake_cuda, open_lab):
    fake_cuda([A])
    code = """
        optimizer = optimizer_on("cuda")
        strict_cuda.Event.record = lambda *_: 1 / 0
        for _ in range(5):
            optimizer.step()
    """
    lab, job = open_lab(None), script(code)
    report = lab.run(job).wait()
    assert (rows(report).state.job, rows(report).steps_done.job) == ("done", 5)
    assert "job met an error in tensorshare's hook (ZeroDivisionError" in report.notes[0]
    assert lab.profiles(job).to_frame().empty


def test_an_error_from_the_scripts_own_signal_handler_still_reaches_it(fake_cuda, open_lab):
    """The alarm goes off while the hook waits for the card."""
    fake_cuda([A])
    code = """
        import signal
        def on_alarm(*_):
            raise TimeoutError
        signal.signal(signal.SIGALRM, on_alarm)
        optimizer = optimizer_on("cuda")
        strict_cuda.card().launch(seconds=5)
        optimizer.step()
        signal.alarm(1)
        try:
            optimizer.step()
        except TimeoutError:
            print("caught")
    """
    run = open_lab(None).run(script(code))
    assert (list(run.wait().notes), run.logs("job")) == ([], "caught")


def test_each_replay_of_a_captured_step_counts(fake_cuda, open_lab):
    fake_cuda([A])
    code = """
        weight, by_hand = torch.ones(1, requires_grad=True), torch.cuda.CUDAGraph()
        for _ in range(2):
            (2 * weight).backward(), weight.data.add_(1)
        with torch.cuda.graph(by_hand):
            (2 * weight).backward()
        for _ in range(8):
            by_hand.replay()
        optimizer, whole, forward = optimizer_on("cuda"), torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        for _ in range(3):
            optimizer.step()
        with torch.cuda.graph(whole):
            optimizer.step()
        with torch.cuda.graph(forward):
            torch.cuda._sleep(1000)
        for _ in range(50):
            forward.replay()
            whole.replay()
    """
    report = open_lab(None).run(script(code)).wait()
    assert (rows(report).error.job, rows(report).steps_done.job, list(report.notes)) == ("", 63, [])


@pytest.mark.parametrize("old_torch", ["", "1"])
def test_a_script_that_opens_another_card_is_reported(fake_cuda, open_lab, old_torch):
    """Older releases of torch cannot name a card, and in a container NVML cannot name the process."""
    fake_cuda([A | {"host_pids": 1}, B | {"host_pids": 1}])
    code = """
        os.environ["CUDA_VISIBLE_DEVICES"] = "1"
        optimizer = optimizer_on("cuda")
        os.environ["CUDA_VISIBLE_DEVICES"] = "0"  # CUDA has read it already.
        optimizer.step()
    """
    report = open_lab("cuda:0").run(script(code, env={"FAKE_OLD_TORCH": old_torch})).wait()
    assert report.notes[0].startswith("job used GPU 1, though it was booked on GPU 0")


def test_a_job_on_a_mig_slice_has_not_strayed_to_its_card(fake_cuda, open_lab):
    fake_cuda([A | {"mig": True}, *({"uuid": f"MIG-{n}", "parent": "GPU-a"} for n in (1, 2))])
    run = open_lab("cuda:1").run(
        script("optimizer_on('cuda').step(); print(json.dumps(strict_cuda.card().spec))")
    )
    assert list(run.wait().notes) == []
    assert json.loads(run.logs("job", 1))["uuid"] == "MIG-2"


def test_a_rank_that_waits_under_nccl_is_not_busy(fake_cuda, open_lab):
    """Both cards always run a kernel, but for three quarters of the time rank 0's only waits for rank 1."""
    fake_cuda([A, B])
    code = """
        import torch.distributed as dist
        dist.init_process_group("gloo")
        card, work_s = strict_cuda.card(dist.get_rank()), (0.05, 0.2)[dist.get_rank()]
        dist.get_backend_config = lambda: "cuda:nccl"
        dist.ProcessGroup.allreduce = lambda *_: card.launch(seconds=0.2 - work_s)
        optimizer = optimizer_on(f"cuda:{card.index}")
        for _ in range(40):
            card.launch(seconds=work_s)
            dist.all_reduce(torch.zeros(1))
            optimizer.step()
    """
    lab, job = open_lab(None), script(code, workers=2)
    assert lab.profile(job, seconds=3).ranks().busy_share.tolist() == pytest.approx([0.25, 1], abs=0.2)
    (other := open_lab(None, "other")).run(job).wait()
    assert "includes waiting for other ranks under NCCL" in rows(other.profiles(job)).note.job
