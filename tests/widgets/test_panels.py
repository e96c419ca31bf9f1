"""The panels, driven through their widgets with no browser."""

import subprocess
import sys
import threading
from types import SimpleNamespace

import altair
import ipywidgets
import pytest
from clicking import closed_afterwards, control, press, sees, shown  # noqa: F401
from helpers import AWKWARD, profiled, python, rows, stepper, until

import tensorshare as ts
from tensorshare.gradients.timeline import Span, Timeline
from tensorshare.widgets import panel as panels


def samplers():
    return [thread.name for thread in threading.enumerate() if thread.name.endswith(" sampler")]


def test_empty_panels_say_what_to_do_next_and_no_altair_setting_changes(lab):
    def settings():
        plugins = (altair.renderers, altair.data_transformers, altair.theme)
        return [(plugin.active, dict(plugin.options)) for plugin in plugins], altair.JupyterChart._is_offline

    before, dashboard = settings(), ts.widgets.Dashboard(lab)
    hints = ["Type a command above", "Nothing has run", "Nothing has run", "no jobs yet", "no jobs yet"]
    hints += ["our jobs", "Press Compare"]
    for at, hint in enumerate(hints):
        dashboard._tabs.selected_index = at
        sees(dashboard._tabs.children[at], hint)
    assert 'role="alert"' not in shown(dashboard)
    assert settings() == before


@pytest.mark.parametrize(
    "panel", ["Dashboard", "DevicesPanel", "JobsPanel", "ResultsPanel", "RunPanel", "SimulatorPanel"]
)
def test_a_panel_says_what_it_takes(panel):
    with pytest.raises(ts.InputError, match="not str"):
        getattr(ts.widgets, panel)("lab")


def test_running_a_cell_again_leaves_one_sampler_and_keeps_the_pasted_jobs(lab, monkeypatch):
    def in_cell(cell, execution):
        request = {"metadata": {"cellId": cell}, "header": {"msg_id": execution}}
        monkeypatch.setattr(panels, "get_ipython", lambda: SimpleNamespace(parent_header=request))

    def alive():
        return len(ipywidgets.widget._instances)

    in_cell("other", 0)
    other = ts.widgets.DevicesPanel(lab)
    sees(other, "Use of each device")
    in_cell("this", 1)
    jobs = ts.widgets.Dashboard(lab, ts.Job("true")).jobs
    widgets = alive()
    for execution in (2, 3, 4):
        in_cell("this", execution)
        dashboard = ts.widgets.Dashboard(lab)
    until(
        lambda: (
            sorted(samplers())
            == [f"tensorshare {x}Panel sampler" for x in ("Devices", "Devices", "Results", "Run")]
        )
    )
    assert dashboard.jobs == jobs
    assert alive() - widgets < 20  # a note in place of each
    dashboard.close()
    other.close()
    until(lambda: not samplers())


def test_where_the_cell_is_unknown_a_panel_replaces_its_like(lab):
    old = ts.widgets.DevicesPanel(lab)
    ts.widgets.DevicesPanel(lab)
    until(lambda: len(samplers()) == 1)
    assert "A newer panel" in shown(old)


def test_a_sampler_shows_its_error_and_recovers(lab, monkeypatch):
    monkeypatch.setattr(panels, "AFTER_ERROR_S", 0.1)
    with monkeypatch.context() as broken:
        broken.setattr(lab, "usage", lambda _: 1 / 0)
        panel = ts.widgets.DevicesPanel(lab)
        sees(panel, "ZeroDivisionError")
    until(lambda: "our jobs" in shown(panel) and "ZeroDivisionError" not in shown(panel))


def test_pasted_jobs_can_be_edited_and_bad_input_loses_nothing(lab):
    panel = ts.widgets.JobsPanel(lab)
    panel._text.value = pasted = "true 1\nfor x in y; do"
    sees(panel, "line 2")
    assert "line 2" in control(panel, "Run").tooltip
    assert (panel._text.value, panel.jobs) == (pasted, [])

    panel._text.value, control(panel, "Slowdown limit").value = "\n".join(f"true {n}" for n in range(12)), 1.5
    press(panel, "Add jobs")
    until(lambda: not panel._text.value)
    control(panel, "Jobs").index = 1
    first, last = panel._list._rows[:2]
    first.fields["name"].value, first.fields["steps"].value = AWKWARD, "500"
    for field, text, cause in [
        ("name", "0", "Duplicate"),
        ("max_slowdown", "1,3", "such as 1.3"),
        ("steps", "0", "at least 1"),
    ]:
        first.fields[field].value = text
        assert cause in shown(panel)
        assert first.fields[field].value != text
    last.remove.click()
    assert [(job.name, job.max_slowdown, job.steps) for job in panel.jobs[9:]] == [
        ("9", 1.5, None),
        (AWKWARD, 1.5, 500),
    ]


def test_profiling_shows_progress_and_can_be_cancelled(lab):
    panel = ts.widgets.JobsPanel(lab, [stepper("quick", 3), stepper("<b>slow", 10**5, wait=5)])
    press(panel, "Profile")
    sees(panel, "1 of 2 done. Profiling &lt;b&gt;slow")
    press(panel, "Cancel")
    for text in ("finished profiles are kept", "1 of 2 not profiled", "Each job alone"):
        sees(panel, text)
    assert lab.usage(0.01).to_frame().jobs[0] == []


def test_a_crash_while_profiling_appears_in_the_panel(lab):
    panel = ts.widgets.JobsPanel(lab, python("raise SystemExit('<img src=log>')"))
    press(panel, "Profile")
    sees(panel, "Last output:\n&lt;img src=log&gt;")
    assert not control(panel, "Profile").disabled


def test_the_heatmap_sorts_filters_explains_and_applies_the_slider(lab):
    jobs = [profiled(lab, name, busy) for name, busy in (("busy", 1.0), (AWKWARD, 0.1), ("half", 0.5))]
    panel = ts.widgets.HeatmapPanel(lab, jobs)
    sees(panel, "pairs pass")
    control(panel, "Sort").value, control(panel, "Jobs").value = "least slowed first", "S"
    sees(panel, '$a$","half","busy"]')
    sees(panel, '$a$","busy"]')
    panel._charts.view.clicked = ["busy", "half"]
    for text in ("busy beside half: ", "upper bound", "what drove it", "<b>Refused:</b> busy could slow by"):
        sees(panel, text)
    panel._charts.view.limit = 2.5
    press(panel, "Give every job the slider's limit")
    until(lambda: "Refused" not in shown(panel))
    assert {job.max_slowdown for job in panel.jobs} == {2.5}
    panel._charts.view.clicked = [AWKWARD, "half"]
    assert "<img" not in until(lambda: "&lt;img" in panel._details.value and panel._details.value)


def test_a_clicked_pair_can_be_measured(lab):
    for name in "ab":
        profiled(lab, name, 0.05, 0.05, startup_s=0.1)
    panel = ts.widgets.HeatmapPanel(
        lab, [stepper(name, 10**4, workload=f"key of {name}", wait=0.05) for name in "ab"]
    )
    sees(panel, "pairs pass")
    panel._charts.view.clicked = ["a", "b"]
    press(panel, "Measure this pair now")
    sees(panel, "x measured, upper bound")
    sees(panel, '"source":"measured"')


def test_the_plan_follows_pins_and_bans_and_refuses_one_that_breaks_a_limit(lab):
    jobs = [
        profiled(lab, name, busy, steps=3000) for name, busy in zip("abcd", (0.1, 0.1, 1, 1), strict=True)
    ]
    panel = ts.widgets.PlanPanel(lab, jobs)
    sees(panel, "4 jobs: about ")
    sees(panel, "What each job is expected to do")

    def rule(label, *pair):
        panel._a.value, panel._b.value = pair
        press(panel, label)

    rule("Pin", "a", "b")
    sees(panel, "Pinned: a and b")
    rule("Pin", "c", "d")
    sees(panel, "Cannot pin")
    assert panel._batch.pin == (("a", "b"),)
    panel._a.value = "b"
    assert "Cannot pin" not in shown(panel)
    rule("Forbid", "b", "a")
    sees(panel, "Forbidden: b and a")
    panel.start().wait()
    assert "b" not in rows(panel.run).partners["a"]


def test_the_run_button_runs_once_and_the_panel_cancels_retries_and_exports(lab, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    panel = ts.widgets.PlanPanel(lab, [stepper(AWKWARD, 10**5), stepper("next", 10**5)])
    sees(panel, "there is no profile of these jobs")
    assert "lab." not in shown(panel)
    control(panel, "Run").click()
    control(panel, "Run").click()
    sees(panel, "pid ")
    sees(panel, "Cannot suspend this job: its script has shown no ts.Checkpoint")
    sees(panel, "Run 1 is still going with these jobs")
    assert panel.start() is panel.run
    assert lab.runs() == [panel.run]
    press(panel, "Cancel job")
    press(panel, "Retry job")
    sees(panel, "queued (attempt 2)")
    press(panel, "Cancel all")
    until(lambda: panel._parts[0]._steering._armed_until)
    assert not panel.run.finished
    control(panel, "Press again to cancel all").click()
    sees(panel, "Ended after")
    until(lambda: not samplers())
    assert not control(panel, "Run").disabled
    for stem in ("tensorshare-run-1-timings", "tensorshare-run-1-timings-2"):
        press(panel, "Export timings")
        sees(panel, f"Saved {stem}.csv and {stem}.html in {tmp_path}")
        assert all("cancelled" in (tmp_path / f"{stem}.{kind}").read_text() for kind in ("csv", "html"))


def test_a_new_dashboard_opens_on_a_run_that_is_going_and_does_not_start_it_again(lab):
    run = ts.widgets.Dashboard(lab, stepper("long", 10**5)).start()
    dashboard = ts.widgets.Dashboard(ts.Lab(lab.path, "cpu:0"))
    sees(dashboard, "1 running")
    assert dashboard._tabs.titles[dashboard._tabs.selected_index] == "Results"
    assert [dashboard.start().id, len(lab.runs())] == [run.id, 1]


def test_a_mistyped_command_blocks_only_itself_and_can_be_edited(lab):
    jobs = [ts.Job(["<b>nothing"], "typo"), ts.Job("true", "next", after="typo"), ts.Job("echo", "sound")]
    panel = ts.widgets.JobsPanel(lab, jobs)
    sees(panel, "typo: no such command: &#39;&lt;b&gt;nothing")
    press(panel, "Run")
    sees(panel, "Run 1: 1 done")
    panel._list._rows[0].fields["cmd"].value = "echo fixed"
    sees(panel, "2 will be added to run 1, which already has the other 1")
    assert "no such command" not in shown(panel)
    press(panel, "Run")
    sees(panel, "Run 1: 3 done")
    assert lab.runs()[0].logs("typo") == "fixed"


def test_the_simulator_compares_what_is_picked(tmp_path):
    (tmp_path / "trace.csv").write_text("arrival_s,duration_s\n0,100\n0,200\n5,100\n")
    panel = ts.widgets.SimulatorPanel()
    control(panel, "Trace").value, control(panel, "Path").value = "a CSV file", str(tmp_path / "missing.csv")
    press(panel, "Compare")
    sees(panel, "Cannot read")
    control(panel, "Path").value, control(panel, "dedicated").value = str(tmp_path / "trace.csv"), False
    control(panel, "GPUs").value, control(panel, "Limit").value = 1, 1.5
    press(panel, "Compare")
    sees(panel, "Violations against saving")
    assert [r.setting[:3] for r in panel.comparison.results] == [("tensorshare", 1, 1.5), ("blind", 1, 1.5)]
    control(panel, "Timeline of").value = "blind"
    sees(panel, r"Jobs under \"blind\"")


def test_the_panels_say_how_many_workers_a_job_has(open_lab):
    lab, job = open_lab(["cpu:0", "cpu:1"]), ts.Job("true", "pair", workers=2)
    sees(ts.widgets.JobsPanel(lab, [job]), "2 workers: pair")
    sees(ts.widgets.RunPanel(lab.run(job)), "pair (2 workers)")


def test_the_gradients_panel_models_a_measured_step_and_refuses_anything_else():
    spans = [Span("backward", 0.0, 0.2), Span("forward", 0.3, 0.4), Span("transfer", 0.0, 0.4, None, 20.0)]
    panel = ts.widgets.GradientsPanel(measured := Timeline("", spans), layers=2)
    sees(panel, "computes for 300 ms, and its 20 MB of gradients travel for 400 ms")
    assert "Measured, blocks: 400 ms a step" in shown(panel)
    assert "Modelled, DDP: 600 ms a step" in shown(panel)
    control(panel, "Layers").value = 4
    sees(panel, "Modelled, DDP: 550 ms a step")
    for wrong in ("step.csv", measured.to_frame()[:2], measured.to_frame().astype(str)):
        with pytest.raises(ts.InputError, match=r"what timeline\(\) returns"):
            ts.widgets.GradientsPanel(wrong)


def test_python_exits_only_when_a_panels_threads_are_out_of_their_work():
    code = """
import atexit, threading, time
atexit.register(print, "exit")
from tensorshare.widgets.exiting import exiting
from tensorshare.widgets.panel import Panel

began = threading.Event()

class Live(Panel):
    def _refresh(self):
        began.set()
        exiting.wait()
        time.sleep(0.3)
        print("refreshed")
        return 0

Live(None)._lay_out([])
began.wait()
"""
    assert (
        subprocess.check_output([sys.executable, "-c", code], text=True, timeout=100) == "refreshed\nexit\n"
    )
