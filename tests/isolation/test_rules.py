"""Which file a job gets, with the order of the jobs' calls chosen by each test."""

import itertools
import os
import sqlite3
import tempfile
import time
from pathlib import Path

import pytest
from driven import Driven, files_in

from tensorshare.runtime.isolation import isolator
from tensorshare.runtime.isolation.claims import Claims
from tensorshare.runtime.keeper.process_tree import Process

# Each of these saves the text `V` as best.pt.
SAVES = [
    "write('best.pt', V)",
    "write('best.tmp', V); os.replace('best.tmp', 'best.pt')",
    "os.path.exists('best.pt') and os.remove('best.pt'); write('best.pt', V, 'x')",
    "import shutil; write('last.pt', V); shutil.copy2('last.pt', 'best.pt')",
    "import shutil, tempfile; d, name = tempfile.mkstemp(); write(name, V); shutil.move(name, 'best.pt')",
    "sh(f'printf {V} > last.pt && cp last.pt best.pt')",
    "sh(f'printf {V} > last.pt && mv last.pt best.pt')",
    "sh(f'rm -f best.pt && printf {V} >> best.pt')",
    "os.makedirs('sub', exist_ok=True); write(os.getcwd() + '/sub/../best.pt', V)",
    "write(f'{V}.pt', V); sh(f'ln -sf {V}.pt best.pt')",
]


@pytest.fixture
def work(tmp_path):
    (tmp_path / "work").mkdir()
    return tmp_path / "work"


@pytest.fixture
def start(tmp_path, work):
    (tmp_path / "lab").mkdir()
    jobs = []

    def start(number, lab=tmp_path / "lab", **options):
        jobs.append(Driven(lab, number, work, **options))
        return jobs[-1]

    yield start
    for job in jobs:
        job.process.kill()


@pytest.mark.parametrize("other_disk", [False, True])
@pytest.mark.parametrize("save", SAVES)
def test_each_job_reads_back_its_own_file_and_the_last_in_order_leaves_its_own(
    start, work, tmp_path, save, other_disk
):
    with tempfile.TemporaryDirectory(dir="/dev/shm" if other_disk else tmp_path) as lab:
        jobs = {number: start(number, Path(lab)).step() for number in (2, 3, 1)}
        for epoch in "ab":
            for number, job in jobs.items():
                job(f"V = '{epoch}{number}'; {save}")
        assert [job("read('best.pt'), sh('cat best.pt')") for job in jobs.values()] == [
            (f"b{number}",) * 2 for number in jobs
        ]
        for number in (3, 2, 1):
            jobs[number].end()
        later = start(4, Path(lab)).step()
        assert (work / "best.pt").read_text() == "b3"
        later(f"V = 'b4'; {save}")
        assert (work / "best.pt").read_text() == "b4"  # A job that has the path to itself is seen at once.
        for number, job in [*jobs.items(), (4, later.end())]:
            kept = job.folder.out / "best.pt"
            assert (kept.readlink().stem if kept.is_symlink() else kept.read_text()) == f"b{number}"
        assert "waited" not in "".join(job.notes for job in jobs.values())


@pytest.mark.parametrize("order", list(itertools.permutations((1, 2, 3))))
def test_each_job_has_its_version_and_its_note_as_it_ends_whatever_the_order(start, work, order):
    jobs = {number: start(number).step() for number in (1, 2, 3)}
    for path, numbers in {"a": (1, 2, 3), "b": (2, 3, 1)}.items():
        for number in numbers:
            jobs[number](f"write('{path}', '{number}')")
    for number in order:
        assert jobs[number].end().out == dict.fromkeys("ab", str(number))
        assert "wrote a, b, as another job did" in jobs[number].notes
    assert files_in(work) == {"a": "3", "b": "3"}


def test_files_of_different_names_stay_where_they_are_and_are_not_copied(start, work):
    jobs = [start(number).step() for number in (1, 2)]
    for number, job in enumerate(jobs):
        job(f"os.makedirs('saved', exist_ok=True); write('saved/{number}.pt', 'x')")
    assert files_in(work) == {"saved/0.pt": "x", "saved/1.pt": "x"}
    assert [(job.end().out, job.notes) for job in jobs] == [({}, "")] * 2


def test_the_version_of_a_job_that_ended_before_the_next_began_is_kept(start, work):
    (first := start(1).step())("write('best.pt', '1')")
    first.end()
    (second := start(2).step())("write('best.pt', '2')")
    assert (first.out, second.end().out, files_in(work)) == ({"best.pt": "1"}, *[{"best.pt": "2"}] * 2)


def test_a_file_that_the_user_has_changed_is_neither_moved_nor_replaced_at_a_jobs_end(start, work):
    first, second = start(1).step(), start(2).step()
    first("write('best.pt', '1')"), second("write('best.pt', '2')")
    first.end()
    time.sleep(0.02)  # A file's time has steps of a few milliseconds.
    (work / "best.pt").write_text("mine")
    assert (second.end().out, files_in(work)) == ({"best.pt": "2"}, {"best.pt": "mine"})


def test_a_job_may_copy_its_version_to_its_own_output_folder(start):
    first, second = start(1).step(), start(2).step()
    first("write('best.pt', '1')"), second("write('best.pt', '2')")
    assert second(f"sh('cp best.pt {second.folder.out}'); write('best.pt', '3')") is None
    assert second.end().out == {"best.pt": "2", "versions/best.pt": "3"}


def test_a_job_that_clears_the_shared_folder_clears_it_for_itself_alone(start, work):
    clear = "import shutil; shutil.rmtree('exp', True); was = os.path.exists('exp'); os.mkdir('exp'); was"
    first, second = start(1), start(2)
    assert first(clear) is False
    first.step()("write('exp/a.pt', '1'); write('exp/best.pt', '1')")
    assert second(clear) is False
    assert second("os.listdir('exp')") == []
    second.step()("write('exp/best.pt', '2')")
    assert [job("sorted(os.listdir('exp')), read('exp/best.pt')") for job in (first, second)] == [
        (["a.pt", "best.pt"], "1"),
        (["best.pt"], "2"),
    ]
    first.end(), second.end()
    assert (files_in(work), first.out) == ({"exp/best.pt": "2"}, {"exp/a.pt": "1", "exp/best.pt": "1"})


def test_a_scratch_folder_lasts_until_the_last_job_has_removed_it(start, work):
    first, second = start(1).step(), start(2).step()
    for job in (first, second):
        job("os.makedirs('scratch', exist_ok=True)")
    first("import shutil; write('scratch/x', '1'); shutil.rmtree('scratch')"), first.end()
    assert second("import shutil; write('scratch/x', '2'); shutil.rmtree('scratch')") is None
    second.end()
    assert list(work.iterdir()) == []


def test_jobs_that_fill_and_rename_one_folder_each_get_their_own_checkpoint(start, work):
    first, second = start(1).step(), start(2).step()
    for number, job in ((1, first), (2, second)):
        job(f"os.makedirs('draft', exist_ok=True); write('draft/model', '{number}')")
    assert [job("os.rename('draft', 'step-9')") for job in (second, first)] == [None, None]
    assert [job("read('step-9/model'), os.listdir()") for job in (first, second)] == [
        ("1", ["step-9"]),
        ("2", ["step-9"]),
    ]
    first.end(), second.end()
    assert (files_in(work), os.listdir(work)) == ({"step-9/model": "2"}, ["step-9"])  # noqa: PTH208


def test_a_private_file_is_listed_after_the_holder_has_deleted_its_own(start):
    first, second = start(1).step(), start(2).step()
    first("write('epoch-1.pt', '1')"), second("write('epoch-1.pt', '2')"), first("os.remove('epoch-1.pt')")
    assert (first("os.listdir()"), second("os.listdir(), sh('ls')")) == ([], (["epoch-1.pt"], "epoch-1.pt"))


@pytest.mark.parametrize("mode", "wa")
@pytest.mark.parametrize("finish", [lambda job: job("read('data')"), Driven.step, Driven.end])
def test_a_reader_waits_for_a_download_but_not_for_the_training(start, mode, finish):
    first, second = start(1), start(2)
    first(f"write('data', 'half', '{mode}')")
    second.begin("os.path.exists('data') and read('data')")
    assert second.waits()
    first("write('data', ' whole', 'a')"), finish(first)
    assert second.answer() == "half whole"
    assert "waited for data, which another job was writing" in second.notes


@pytest.mark.parametrize("was_there", [False, True])
@pytest.mark.parametrize("use", ["len(os.listdir('data'))", "int(read('data/b'))"])
def test_a_reader_waits_for_the_rest_of_a_data_sets_folder(start, work, was_there, use):
    if was_there:
        (work / "data").mkdir()
    first, second = start(1), start(2)
    first("os.makedirs('data', exist_ok=True); write('data/a', '1')")
    second.begin(use)
    assert second.waits()
    first(f"write('data/b', '2'); {use}")
    assert second.answer() == 2


@pytest.mark.parametrize("was_there", [False, True])
def test_jobs_that_start_together_number_their_folders_as_they_would_in_turn(start, work, was_there):
    if was_there:
        (work / "logs").mkdir()
    jobs = [start(number) for number in (1, 2, 3)]
    count = "n = len(os.listdir('logs')) if os.path.isdir('logs') else 0; time.sleep(0.05)"
    for job in jobs:
        steps = job.folder.steps / "1"
        job.begin(f"{count}; os.makedirs(f'logs/version_{{n}}'); write('{steps}', '1'); n")
    assert sorted(job.answer() for job in jobs) == [0, 1, 2]


def test_jobs_that_start_together_download_once(start):
    jobs = [start(number) for number in (1, 2, 3)]
    for job in jobs:
        job.begin("os.path.exists('data') or time.sleep(0.05) or write('data', 'x', 'a'); read('data')")
    assert [job.answer() for job in jobs] == ["x"] * 3


def test_a_data_set_that_every_job_writes_before_its_first_step_is_kept_once(start, work):
    first, second = start(1), start(2)
    first("write('data', 'x'); write('config', '1')"), second("write('data', 'x'); write('config', '2')")
    first.step().end(), second.step().end()
    (third := start(3))("write('data', 'x'); write('config', '3')")
    third.step().end()
    assert [job.out for job in (first, second, third)] == [{"config": number} for number in "123"]
    assert files_in(work) == {"data": "x", "config": "3"}


def test_a_later_job_can_delete_a_data_set_for_good(start, work):
    (first := start(1))("write('data', 'x')"), first.end()
    (second := start(2))("os.remove('data')"), second.end()
    assert (first.out, files_in(work)) == ({}, {})


def test_appending_to_one_log_costs_nothing(start, work):
    jobs = [start(number).step() for number in (1, 2, 3)]
    jobs[0]("write('log', 'header ')")
    for number, job in [*enumerate(jobs)] * 2:
        job(f"write('log', '{number}', 'a')")
    assert [job("read('log')") for job in jobs] == ["header 012012"] * 3
    assert [(job.end().out, job.notes) for job in jobs] == [({}, "")] * 3


def test_jobs_that_update_one_file_take_turns_and_lose_no_update(start, work):
    jobs = [start(number).step() for number in (2, 1, 3)]
    update = "old = read('all') if os.path.exists('all') else ''; time.sleep(0.1); write('all', old + 'x')"
    jobs[0](update)
    for job in jobs[1:]:
        job.begin(update)
        assert job.waits()
    jobs[0](update), jobs[0].end()
    waiting = set(jobs[1:])
    while waiting:
        for job in [job for job in waiting if not job.waits()]:
            job.answer(), job.end(), waiting.remove(job)
    assert files_in(work) == {"all": "xxxx"}


def test_a_reader_does_not_miss_a_file_that_is_being_taken_over(start, work, tmp_path):
    (first := start(1).step())("write('all', 'x')"), first.end()
    (reader := start(2).step())("0")
    claims = Claims(tmp_path / "lab")
    [key] = (path.name for path in claims.path.glob("?" * 16))
    with claims.locked(key):  # The test does what a job does as it takes the path over.
        (work / "all").unlink()
        reader.begin("read('all')")
        time.sleep(0.2)
        (work / "all").write_text("xx")
    assert reader.answer() == "xx"


@pytest.mark.parametrize("stepped", [False, True])
def test_jobs_that_take_a_lock_share_the_file(start, work, stepped):
    jobs = [start(1), start(2)]
    update = (
        "lock = open('all.lock', 'w'); fcntl.flock(lock, fcntl.LOCK_EX); "
        "old = read('all') if os.path.exists('all') else ''; write('all', old + 'x'); lock.close()"
    )
    for job in jobs * 2:
        (job.step() if stepped else job)(update), job.step()
    assert (work / "all").read_text() == "xxxx"


def test_jobs_share_a_database_and_a_cache(start, work):
    jobs = [start(1).step(), start(2).step()]
    for job in jobs:
        job(
            "import sqlite3; db = sqlite3.connect('db'); db.execute('create table if not exists t (x)') and 0"
        )
    for job in jobs * 2:
        assert job("db.execute('insert into t values (1)'); db.commit()") is None
    jobs[0]("os.mkdir('cache'); write('cache/draft', 'kernel'); os.rename('cache/draft', 'cache/1f')")
    assert jobs[1]("read('cache/1f')") == "kernel"
    assert sqlite3.connect(work / "db").execute("select count(*) from t").fetchall() == [(4,)]


def test_two_jobs_do_not_wait_for_each_other_for_ever(start):
    first, second = start(1).step(), start(2).step()
    first("write('a', '1')"), second("write('b', '2')")
    first.begin("read('b')")
    assert first.waits()
    assert second("read('a')") == "1"
    assert "read a unfinished" in second.notes


@pytest.mark.parametrize("is_open", [False, True])
def test_nobody_waits_for_ever_for_a_job_that_does_nothing(start, monkeypatch, is_open):
    first, second = start(1).step(), start(2)
    monkeypatch.setattr(isolator, "own_descendants", lambda: [Process.of(first.process.pid)])
    first(f"file = open('port', 'w'); print(80, file=file, flush=True); {is_open} or file.close()")
    second.begin("read('port')")
    patience_s = isolator.IDLE_WITH_OPEN_FILE_S if is_open else isolator.IDLE_S
    for now in (0.0, 1.0, 2.0, patience_s + 1):
        assert second.waits()
        if now == 1:
            first("0")  # Its answer is work, so the time begins anew at the next look.
        first.isolator.watch(now)
    assert second.waits()
    first.isolator.watch(patience_s + 2)
    assert second.answer() == "80\n"


def test_a_job_reads_the_version_of_those_that_it_comes_after(start):
    first, second = start(1).step(), start(2).step()
    second("write('best.pt', '2')"), first("write('best.pt', '1')"), first.end()
    child = start(3, after=[first])
    assert child("read('best.pt')") == "1"
    assert start(4, after=[child.end()])("read('best.pt')") == "1"


def test_another_attempt_goes_on_from_the_jobs_own_checkpoint(start, work):
    (first := start(1).step())("write('last.pt', '1')"), first.end()
    (second := start(2).step())("write('last.pt', '2')")
    again = start(1)
    assert again("write('last.pt', read('last.pt') + '+'); read('last.pt')") == "1+"
    assert (again.end().out, second.end().out) == ({"last.pt": "1+"}, {"last.pt": "2"})
    assert files_in(work) == {"last.pt": "2"}


@pytest.mark.parametrize(
    ("name", "use"),
    [
        ("%Y-%m-%d/%H-%M-%S", "os.makedirs(N); write(N + '/result', V)"),
        ("%Y%m%d_%H%M%S", "os.path.exists(N) or os.mkdir(N); write(N + '/result', V, 'a')"),
        ("run-%s", "import pathlib; pathlib.Path(N, 'a').mkdir(parents=True); write(N + '/a/result', V)"),
        ("%H%M%S", "sh(f'mkdir {N} && cd {N} && printf {V} > result')"),
        ("log_%Y%m%d%H%M%S.txt", "write(N, V, 'a')"),
    ],
)
def test_jobs_that_choose_a_name_by_the_same_second_each_get_their_own(start, work, name, use):
    jobs = [start(number) for number in (1, 2, 3)]
    for job in jobs:
        job("0")
    name = time.strftime(name)
    for number, job in enumerate(jobs):
        assert not job(f"N, V = '{name}', '{number}'; {use}")
    assert sorted(files_in(work).values()) == ["0", "1", "2"]
    assert [job.end().out for job in jobs] == [{}] * 3
    assert {path.suffix for path in work.iterdir()} == {Path(name).suffix}


def test_a_numbered_file_is_not_taken_for_a_time(start, work):
    jobs = [start(1), start(2)]
    name = time.strftime("%H%M%S.png")
    assert [job(f"write('{name}', 'x')") for job in jobs] == [None, None]
    assert files_in(work) == {name: "x"}


def test_a_script_that_preloads_a_library_of_its_own_stays_apart(start):
    first, second = start(1).step(), start(2).step()
    first("write('best.pt', '1')")
    assert second("""sh("LD_PRELOAD=libm.so.6 sh -c 'printf 2 > best.pt && cat best.pt'")""") == "2"
    assert first("read('best.pt')") == "1"


@pytest.mark.parametrize(
    "call",
    [
        "read('missing')",
        "write('no/such/folder', '')",
        "write('file', '', 'x')",
        "write('file/below', '')",
        "os.mkdir('folder')",
        "os.rmdir('folder')",
        "os.rmdir('file')",
        "os.remove('folder')",
        "os.remove('missing')",
        "os.rename('missing', 'file'); 0",
        "os.rename('file', 'folder')",
        "os.rename('folder', 'file')",
        "os.rename('file', 'file')",
        "os.rename('folder/', 'other/'); os.listdir('other')",
        "os.mkdir('new/'); os.rename('new', 'folder')",
        "os.symlink('loop', 'loop'); read('loop')",
        "os.symlink('later', 'link'); write('link', 'x'); read('later')",
        "os.symlink('folder', 'link'); os.remove('link'); os.listdir('folder')",
        "os.link('file', 'twin'); write('twin', 'y'); read('file')",
        "os.mkfifo('pipe'); sh('echo x > pipe & cat pipe')",
        "os.stat('file/')",
        "os.listdir('file')",
        "os.stat('x' * 3000)",
        "write('\\udcff \\n', 'x'); read('\\udcff \\n')",
        "sh('tar cf t.tar folder && rm -r folder && tar xf t.tar && find folder -type f && rm t.tar')",
    ],
)
def test_a_job_that_is_alone_gets_what_it_would_from_the_shell(start, work, tmp_path, call, monkeypatch):
    (plain := tmp_path / "plain").mkdir()
    for folder in (work, plain):
        (folder / "folder").mkdir()
        (folder / "file").write_text("x"), (folder / "folder/inner.py").write_text("x")
    job = start(1, copied=True)
    monkeypatch.setattr(isolator.library, "built", str)
    without = Driven(tmp_path / "lab", 2, plain)
    assert job(call) == without(call)
    job.end(), without.end()
    left, right = ({path.relative_to(each) for path in each.rglob("*")} for each in (work, plain))
    assert left == right


def test_a_job_reads_the_snapshot_unless_a_job_has_changed_the_file(start, work):
    names = ["edited.yaml", "deleted.yaml", "written.yaml", "appended.json", "removed.yaml"]
    for name in [*names, "data.csv"]:
        (work / name).write_text("old")
    first, second = start(1, copied=True).step(), start(2, copied=True)
    (work / "edited.yaml").write_text("new"), (work / "data.csv").write_text("new")
    (work / "deleted.yaml").unlink()
    time.sleep(0.02)  # A file's time has steps of a few milliseconds.
    first("write('written.yaml', 'job'); write('appended.json', '+', 'a'); os.remove('removed.yaml')")
    first.end()
    found = [second(f"read('{name}')") for name in [*names, "data.csv"]]
    assert found == ["old", "old", "job", "old+", "FileNotFoundError", "new"]
    assert second("sorted(os.listdir())") == sorted([*names[:-1], "data.csv"])
