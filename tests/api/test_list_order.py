"""A list of commands keeps the order that its `&` and `wait` give it."""

import io
import random
from dataclasses import replace

import pytest

import tensorshare as ts
from tensorshare.cli import main
from tensorshare.core.batch_checks import check_order
from tensorshare.core.job import options_of
from tensorshare.runtime.supervisor.barriers import Barriers


def read(text, **options):
    return ts.read_jobs(io.StringIO(text), **options)


def awaited(jobs):
    """Return each job's command, with the commands that must end before it starts."""
    return {b.cmd: ",".join(a.cmd for a in jobs if a.stage and a.stage.precedes(b.stage)) for b in jobs}


@pytest.mark.parametrize(
    ("text", "order"),
    [
        ("a\nb\nc", {"a": "", "b": "", "c": ""}),
        ("a\nb\nwait\nc\nd", {"a": "", "b": "", "c": "a,b", "d": "a,b"}),
        ("a &\nwait;\nb &\nc &\nwait # all\nd", {"a": "", "b": "a", "c": "a", "d": "a,b,c"}),
        ("a &\nb &\nwait; c", {"a": "", "b": "", "c": "a,b"}),
        ("a &\nwait && b &\nc &", {"a": "", "b": "a", "c": "a"}),
        ("a &\nb & wait\nc", {"a": "", "b": "", "c": "a,b"}),
        ("a & b & wait\nc", {"a & b & wait": "", "c": "a & b & wait"}),
        ("a & b &\nwait\nc", {"a & b &": "", "c": "a & b &"}),
        ("a &\nb & wait; c\nd &", {"a": "", "b & wait; c": "a", "d": "a,b & wait; c"}),
        ('a & p=$!\nb & all+=($!)\nwait $p "${all[@]}"\nc', {"a": "", "b": "", "c": "a,b"}),
        ("a &\nwait -n\nb &", {"a": "", "b": "a"}),
        ("a\nb &\nc &", {"a": "", "b": "a", "c": "a"}),
        ("server &\nb\nc", {"server": "", "b": "", "c": "b"}),
        ("a &\nsleep 5\necho next\nb & sleep 1", {"a": "", "sleep 5": "", "echo next": "", "b": ""}),
        ("(a & wait) &\nb &", {"(a & wait)": "", "b": ""}),
        ("a &>log\nb 2>&1 && c wait\nwaiter '; wait &'", None),
    ],
)
def test_a_job_waits_for_what_a_shell_would_wait_for(text, order):
    assert awaited(read(text)) == (order or dict.fromkeys(text.splitlines(), ""))


def test_a_summary_sees_every_score_though_a_training_fails(open_lab, tmp_path):
    # The first training fails once. The second cannot end until the test lets it.
    text = """
        test -e tried || { touch tried; exit 1; }; echo 1 > a.score &  # name=a retries=1
        until test -e go; do sleep 0.05; done; echo 2 > b.score; false &  # name=b
        wait
        cat *.score  # name=summary
    """
    run = open_lab().run(read(text, cwd=tmp_path), "blind")
    handle = run._handle
    handle.wait_until(lambda _: handle.job("a").status.state == "done")
    summary = handle.job("summary")
    handle.wait_until(
        lambda _: summary.id in run._store.waits.reasons() or summary.id not in run._store.open_ids(run.id)
    )
    assert "earlier lines" in run._store.waits.reasons()[summary.id]
    (tmp_path / "go").touch()
    run.wait()
    assert [row.status.state for row in handle.rows()] == ["failed", "done", "done"]
    assert run.logs("summary").split() == ["1", "2"]
    assert run._store.described(summary.id)[0].stage == read(text)[2].stage


def test_barriers_release_each_job_once_all_that_precede_it_have_ended():
    chance = random.Random(0)
    for _ in range(50):
        jobs = read("a\n" + "\n".join(chance.choices(["a", "a &", "a &", "wait"], k=12)) + "\nwait\na")
        barriers, left = Barriers(), dict(enumerate(jobs))
        for job in jobs * 2:
            barriers.add(job.name, job.stage)
        held = {at for at, job in left.items() if barriers.hold(at, job.stage)}
        while left:
            waiting = {at for at, b in left.items() if any(a.stage.precedes(b.stage) for a in left.values())}
            assert held & left.keys() == waiting
            held -= set(barriers.end(left.pop(chance.choice(list(left))).name))


def test_what_a_job_stores_does_not_grow_with_its_list():
    short, long = (read("a &\n" * count + "wait\nb")[-1] for count in (1, 200))
    assert len(str(options_of(long))) == len(str(options_of(short)))


def test_an_order_that_cannot_be_kept_is_refused(lab, tmp_path, capsys):
    with pytest.raises(ts.InputError, match=r"line 2: .*after=NAME"):
        read("a &\nwait %1 && b")
    with pytest.raises(ts.InputError, match="wait for each other"):
        check_order(read("a # after=c\nwait\nwait\nb # name=c"))
    a, b = read("true\nwait\nfalse")
    check_order([a, b, ts.Job("last", after=b)])
    with pytest.raises(ts.InputError, match="false comes after true"):
        lab.run([a, b], pin=[(a, b)])
    (tmp_path / "more").write_text("wait\ntrue")
    to = ["--lab", str(lab.path), "--to", str(lab.run([]).id)]
    assert main(["submit", *to, "--file", str(tmp_path / "more")]) == 2
    assert "its own list" in capsys.readouterr().err


def test_the_dashboard_keeps_the_order_through_edits(lab):
    panel = ts.widgets.JobsPanel(lab, ts.Job("other", "a"))
    panel._text.value = "a &\nb & # after=a\nc & # after=b\nwait\nd"
    panel._add_pasted()
    batch = panel._batch
    assert batch.named("b").after == ("a (2)",)
    batch.change("a (2)", replace(batch.named("a (2)"), name="first"))
    batch.change("b", None)
    assert batch.named("c").after == ("first",)
    assert awaited(panel.jobs) == {"other": "", "a": "", "c": "", "d": "a,c"}
    panel._text.value = "wait\ne"
    with pytest.raises(ts.InputError, match="its own list"):
        panel._add_pasted()
    panel.close()
