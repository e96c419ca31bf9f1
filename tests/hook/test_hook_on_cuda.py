"""The hook does no harm to a script on CUDA. The scripts run on the strict stand-in, in tests/fakes/cuda."""

import json
import textwrap
from importlib.metadata import version

import pytest
from helpers import TESTS, python, rows
from hooked import Forked, Outcome

A, B = {"uuid": "GPU-a"}, {"uuid": "GPU-b", "bus": 1}
MIG = [{"uuid": "GPU-c", "bus": 2, "mig": True}, *({"uuid": f"MIG-{n}", "parent": "GPU-c"} for n in (1, 2))]
ON_A = "card a\n"
SETUP = """
import json, os, runpy, signal, sys, time, torch, strict_cuda
def optimizer_on(device):
    return torch.optim.SGD([torch.zeros(1).to(device).requires_grad_()], lr=0.1)
"""
STRAYING = """
os.environ["CUDA_VISIBLE_DEVICES"] = "1"
optimizer = optimizer_on("cuda")
os.environ["CUDA_VISIBLE_DEVICES"] = "0"  # CUDA has read it already.
optimizer.step()
"""
CASES = {
    "stock": f"""
        sys.argv[1:] = ["--batches", "10", "--read-s", "0"]
        runpy.run_path("{TESTS}/scripts/stock.py")
    """,
    "second_card": """
        os.environ.update(CUDA_VISIBLE_DEVICES="GPU-b,GPU-a", TENSORSHARE_MEMORY_CAP_MIB="4000")
        optimizer, card, ends, waits = optimizer_on("cuda:1"), strict_cuda.card(1), [], []
        wait = strict_cuda.wait_until
        strict_cuda.wait_until = lambda moment, asleep=False: (waits.append(moment), wait(moment, asleep))
        for _ in range(5):
            card.launch(seconds=0.05), ends.append(card.done_at)
            began = len(waits)
            optimizer.step()
            assert len(waits) - began == (len(ends) > 1)
        # Each step waits for the one before, so the card is never idle, and never more than a step behind.
        assert all(before <= moment < own for before, moment, own in zip(ends, waits, ends[1:]))
        print(json.dumps([strict_cuda.contexts(), strict_cuda.state.spun_s, card.fraction]))
    """,
    **{
        f"cap_{mib}": f"""
            os.environ["TENSORSHARE_MEMORY_CAP_MIB"] = "{mib}"
            try: print(torch.zeros(100 << 20, dtype=torch.uint8, device="cuda").numel() >> 20)
            except torch.OutOfMemoryError: print("out of memory")
        """
        for mib in (50, 99999)
    },
    "fault": """
        optimizer = optimizer_on("cuda")
        strict_cuda.Event.record = lambda *_: 1 / 0
        for _ in range(5): optimizer.step()
    """,
    "alarm": """
        def on_alarm(*_): raise TimeoutError
        signal.signal(signal.SIGALRM, on_alarm)
        optimizer = optimizer_on("cuda")
        optimizer.step()
        strict_cuda.wait_until = lambda *_, **__: signal.raise_signal(signal.SIGALRM)
        try: optimizer.step()
        except TimeoutError: print("caught")
    """,
    "graphs": """
        weight, by_hand = torch.ones(1, requires_grad=True), torch.cuda.CUDAGraph()
        for _ in range(2): (2 * weight).backward(), weight.data.add_(1)
        with torch.cuda.graph(by_hand): (2 * weight).backward()
        for _ in range(8): by_hand.replay()
        optimizer, whole, forward = optimizer_on("cuda"), torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        for _ in range(3): optimizer.step()
        with torch.cuda.graph(whole): optimizer.step()
        with torch.cuda.graph(forward): torch.cuda._sleep(1000)
        for _ in range(50): forward.replay(), whole.replay()
    """,
    "strayed": STRAYING,
    "strayed_in_old_torch": "os.environ['FAKE_OLD_TORCH'] = '1'" + STRAYING,
    "on_a_slice": "os.environ['CUDA_VISIBLE_DEVICES'] = 'MIG-2'; optimizer_on('cuda').step()",
    "nccl": """
        import torch.distributed as dist
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        dist.get_backend_config = lambda: "cuda:nccl"
        optimizer_on("cuda").step()
    """,
}


@pytest.fixture(scope="module")
def on_cuda(tmp_path_factory):
    if "+cpu" not in version("torch"):
        pytest.skip("the stand-in for CUDA goes under torch's CPU build")
    path = tmp_path_factory.mktemp("cuda")
    (path / "nvml.json").write_text(json.dumps([A, B, *MIG]))
    env = {"FAKE_NVML": str(path / "nvml.json"), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    setup = SETUP + "os.environ['CUDA_VISIBLE_DEVICES'] = 'GPU-a'\n"
    return Forked(path, "torch._dynamo", setup, CASES, paths=[TESTS / "fakes/cuda", TESTS / "fakes"], env=env)


def remarking_as(outcome, steps=5, **options):
    """A job that makes the same remarks as a case did, without loading torch."""
    code = f"""
        import time, tensorshare as ts
        from tensorshare.hook._tensorshare_remarks import remark
        for line in {outcome.remarks!r}.splitlines(): remark(*line.split(" ", 1))
        for _ in range({steps}): time.sleep(0.02), ts.step()
    """
    return python(textwrap.dedent(code), **options)


def test_loader_workers_start_after_the_first_step(on_cuda):
    assert on_cuda.outcome("stock") == Outcome(20, remarks=ON_A)
    assert json.loads(on_cuda.output("stock"))["device"] == "cuda"


def test_the_hook_waits_asleep_on_the_models_card_and_opens_no_other(on_cuda):
    """The script sees two cards, and never makes the model's the current one."""
    assert json.loads(on_cuda.output("second_card")) == [[1], 0, 0.25]
    assert on_cuda.outcome("second_card") == Outcome(5, remarks=ON_A)


def test_the_memory_cap_holds_from_the_first_allocation(on_cuda):
    assert [on_cuda.output("cap_50"), on_cuda.output("cap_99999")] == ["out of memory", "100"]


def test_a_job_that_passes_its_memory_cap_has_run_out_of_memory(fake_cuda, open_lab):
    fake_cuda([A])
    job = python("import torch; torch.zeros(100 << 20, dtype=torch.uint8, device='cuda')", memory_cap_mib=50)
    assert rows(open_lab(None).run(job, "blind").wait()).error.job.startswith("ran out of memory")


def test_an_error_in_the_hook_is_reported_and_never_reaches_the_script(on_cuda, fake_gpus, open_lab):
    assert on_cuda.outcome("fault").steps == 5
    fake_gpus([A])
    lab, job = open_lab(None), remarking_as(on_cuda.outcome("fault"), steps=100)
    assert "job met an error in tensorshare's hook (ZeroDivisionError" in lab.run(job).wait().notes[0]
    assert lab.profiles(job).to_frame().empty  # So many steps would otherwise give one.


def test_an_error_from_the_scripts_own_signal_handler_still_reaches_it(on_cuda):
    """The alarm goes off while the hook waits for the card."""
    assert (on_cuda.output("alarm"), on_cuda.outcome("alarm").remarks) == ("caught", ON_A)


def test_each_replay_of_a_captured_step_counts(on_cuda):
    steps, _, remarks = on_cuda.outcome("graphs")
    assert (steps, remarks) == (63, "visible GPU-a\n" + ON_A)  # Its first steps come before CUDA has started.


@pytest.mark.parametrize("case", ["strayed", "strayed_in_old_torch"])
def test_a_script_that_opens_another_card_is_reported(on_cuda, fake_gpus, open_lab, case):
    """Older releases of torch cannot name a card, and in a container NVML cannot name the process."""
    fake_gpus([A | {"host_pids": 1}, B | {"host_pids": 1}])
    report = open_lab("cuda:0").run(remarking_as(on_cuda.outcome(case))).wait()
    assert report.notes[0].startswith("job used GPU 1, though it was booked on GPU 0")


def test_a_job_on_a_mig_slice_has_not_strayed_to_its_card(on_cuda, fake_gpus, open_lab):
    assert on_cuda.outcome("on_a_slice").remarks == "card c\n"
    fake_gpus(MIG)
    report = open_lab("cuda:1").run(remarking_as(on_cuda.outcome("on_a_slice"))).wait()
    assert (rows(report).state.job, list(report.notes)) == ("done", [])


def test_the_profile_of_a_real_run_under_nccl_says_that_it_includes_waiting(on_cuda, fake_gpus, open_lab):
    fake_gpus([A, B])
    lab, job = open_lab(None), remarking_as(on_cuda.outcome("nccl"), steps=100, workers=2)
    lab.run(job).wait()
    assert "includes waiting for other ranks under NCCL" in rows(lab.profiles(job)).note.job


def test_a_rank_that_waits_under_nccl_is_not_busy(fake_cuda, open_lab):
    """Both cards always run a kernel, but for three quarters of the time rank 0's only waits for rank 1."""
    fake_cuda([A, B])
    code = """
        import torch.distributed as dist, tensorshare as ts
        dist.init_process_group("gloo")
        card, work_s = strict_cuda.card(dist.get_rank()), (0.05, 0.2)[dist.get_rank()]
        dist.get_backend_config = lambda: "cuda:nccl"
        dist.ProcessGroup.allreduce = lambda *_: card.launch(seconds=0.2 - work_s)
        weights = torch.zeros(1, device=f"cuda:{card.index}")
        for _ in range(40):
            card.launch(seconds=work_s)
            dist.all_reduce(torch.zeros(1))
            ts.step()
    """
    profile = open_lab(None).profile(python(SETUP + textwrap.dedent(code), workers=2), seconds=3)
    assert profile.ranks().busy_share.tolist() == pytest.approx([0.25, 1], abs=0.2)
