"""Metrics are found by name in what real scripts print, and each log is read once."""

import math
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensorshare as ts
from tensorshare.api.metrics import printed, sources
from tensorshare.api.metrics.names import by_interest, resolve
from tensorshare.api.metrics.reading import JobMetrics
from tensorshare.hook._tensorshare_files import JobFiles

# Most are from PyTorch's examples and tutorials, tqdm, Keras, the Trainer, LightGBM and Stable-Baselines3.
LINES = {
    "val_acc: 0.93": {"val_acc": 0.93},
    "score=4e-05,lr=0.1": {"score": 4e-05, "lr": 0.1},
    "| end of epoch   1 | time:  5.2s | valid loss  5.21 | valid ppl   183.09": {
        "time": 5.2,
        "valid loss": 5.21,
        "valid ppl": 183.09,
    },
    '{"epoch": 3, "val_acc": 0.93, "name": "x1"}': {"val_acc": 0.93},
    '{"loss": NaN, "split": "val"}': {"val loss": math.nan},
    '{"train": {"loss": 0.1}, "val": {"loss": 0.2}}': {"train loss": 0.1, "val loss": 0.2},
    "{'loss': '0.51', 'a/b c': tensor(0.25, device='cuda:0'), 'f1': np.float32(0.5)}": {
        "loss": 0.51,
        "a/b c": 0.25,
        "f1": 0.5,
    },
    "Training:  45%|████▌     | 45/100 [00:01<00:00,  9.50it/s, loss=0.3]": {"train loss": 0.3},
    "10/10 ━━━━ 1s 5ms/step - accuracy: 0.9 - val_loss: 0.4": {"accuracy": 0.9, "val_loss": 0.4},
    "Train Epoch: 1 [640/60000 (1%)]\tLoss: 2.3": {"train Loss": 2.3},
    "Test set: Average loss: 0.04, Accuracy: 9857/10000 (99%)": {
        "test Average loss": 0.04,
        "test Accuracy": 0.9857,
    },
    "val Loss: 0.5 Acc: 0.8": {"val Loss": 0.5, "val Acc": 0.8},
    "Accuracy of the network on the 10000 test images: 54 %": {"test Accuracy": 54},
    "Accuracy of plane : 50 %": {"Accuracy plane": 50},
    "Accuracy of class 3: 0.4": {"class Accuracy": 0.4},
    "Loss after epoch 3: 0.5": {"Loss": 0.5},
    "Final test accuracy is 0.93.": {"Final test accuracy": 0.93},
    " * Acc@1 76.13 top-5 acc 92.8 mAP50-95 0.37": {"Acc@1": 76.13, "top-5 acc": 92.8, "mAP50-95": 0.37},
    "[Epoch 0/200] [D loss: 0.68] [G loss: -1.5e-05]": {"D loss": 0.68, "G loss": -1.5e-05},
    "D: loss 0.3 G: loss 0.5": {"loss": 0.3, "loss 2": 0.5},
    "loss: train=0.3, val=0.4": {"train loss": 0.3, "val loss": 0.4},
    "[100]\tvalid_0's auc: 0.91": {"val auc": 0.91},
    "|    ep_rew_mean     | 21.5     |": {"ep_rew_mean": 21.5},
    "[2026-12-31 12:30:05,123][__main__][INFO] - params: 1,234,567": {"params": 1234567},
    "Epoch 1: val_loss improved from inf to 0.34, saving model to best.h5": {},
    "Namespace(lr=0.1, batch_size=32, layers=[1, 2])": {},
    "  (0): Conv2d(3, 64, kernel_size=(3, 3), eps=1e-05)": {},
    "Using 4 workers on cuda:0 and localhost:8080, torch 2.5.1, size=7b, api_key=12345678901234": {},
    "/x/y.py:123: UserWarning: num_workers=11": {},
}


def test_what_scripts_print():
    found = {
        line: {" ".join(key.split("\t")).strip(): value for key, _, value in printed.values_in(line)}
        for line in LINES
    }
    assert [line for line in LINES if repr(found[line]) != repr(LINES[line])] == []


@given(
    st.floats(),
    st.sampled_from(["{!r}", "{:.3e}", "{:,.2f}", "tensor({!r})"]),
    st.sampled_from(["val_acc={}", "step 3 | val acc {} | lr 0.1", '{{"val_acc": {}}}', "[Val Acc: {}]"]),
)
def test_any_number_is_read_whole_in_any_style(value, form, line):
    text = form.format(value)
    expected = float(text.removeprefix("tensor(").removesuffix(")").replace(",", ""))
    assert repr(float(printed.values_in(line.format(text))[0][2])) == repr(expected)


PIECES = [*"01.e-+ \t:=|,/%()[]{}'\"", "loss", "val", "epoch", " of ", "nan", "\N{ARABIC-INDIC DIGIT THREE}"]


@given(st.lists(st.sampled_from(PIECES), min_size=10).map("".join))
def test_no_line_is_an_error(line):
    assert all(key.count("\t") == 1 and isinstance(v, int | float) for key, _, v in printed.values_in(line))


def test_a_name_is_found_in_any_usual_spelling_and_never_guessed():
    known = {name: name for name in ("train loss", "Loss/valid", "loss_scale", "Acc@1", "Acc@5", "eval_f1")}
    known["acc"] = "test acc"
    meant = {"val_loss": "Loss/valid", "trainLoss": "train loss", "acc1": "Acc@1", "val_f1": "eval_f1"}
    meant |= {"test_accuracy": "acc", "acc": "acc"}
    assert {wanted: resolve(wanted, known) for wanted in meant} == meant
    with pytest.raises(ts.InputError, match=r"'loss' could mean 'train loss' or 'Loss/valid'\."):
        resolve("loss", known)
    for wanted in ("val_acc", "test_loss"):
        with pytest.raises(ts.InputError, match="no metric"):
            resolve(wanted, known)
    with pytest.raises(ts.InputError, match="It has loss_scale"):
        resolve("loss", {"loss_scale": "loss_scale"})
    assert by_interest(["lr", "loss", "test_acc", "val_loss", "val_acc"])[:3] == [
        "val_acc",
        "val_loss",
        "test_acc",
    ]


def read(folder, has_ended=True):
    metrics = JobMetrics(JobFiles(str(folder)), {})
    metrics.update(has_ended)
    return metrics


def test_steps_come_from_the_lines_unless_they_repeat(tmp_path):
    text = (
        "epoch 1 loss 0.9\nepoch 1 loss 0.8\nepoch 1 val_loss 0.7\nepoch 2 loss 0.6\nepoch 2 val_loss 0.75\n"
    )
    (tmp_path / "output.log").write_text(text)
    metrics = read(tmp_path)
    assert [steps for steps, _ in metrics.points().values()] == [[0, 1, 2], [1, 2]]
    assert [metrics.peak(key, "min") for key in metrics.summaries] == [(0.6, 2), (0.7, 1)]


def test_each_line_is_read_once_by_any_number_of_readers_and_a_lost_index_loses_nothing(
    tmp_path, monkeypatch
):
    lines, find, log = [], printed.values_in, tmp_path / "output.log"
    monkeypatch.setattr(printed, "values_in", lambda line: lines.append(line) or find(line))
    monkeypatch.setattr(sources, "_SAVE_EVERY", 1000)
    for part in range(3):
        with log.open("a") as file:
            file.writelines(f"step {n} loss {1 / (n + 1)}\n" for n in range(200 * part, 200 * part + 200))
        read(tmp_path, has_ended=False)
    whole = (list(range(600)), [1 / (n + 1) for n in range(600)])
    assert (list((metrics := read(tmp_path)).points().values()), len(lines)) == ([whole], 600)
    shutil.rmtree(tmp_path / "index")
    assert list(metrics.points().values()) == [whole]
    (tmp_path / "index" / "1-printed.json").write_text("")
    assert list(read(tmp_path).points().values()) == [whole]
