import functools
import hashlib
import json
import tarfile
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

import tensorshare as ts
from tensorshare.datasets import sources

# Made-up figures, in the makers' layouts.
A, B, WIDE = "('Net (batch size 8)', 1)", "('Gan', 1)", "('Gan', 4)"
FILES = {
    "simulation_throughputs.json": json.dumps(
        {
            "p100": {
                A: {"null": 10, A: [8, 8], B: [5, 3]},
                B: {"null": 4, A: [3, 5], B: [0, 0]},
                WIDE: {"null": 15, WIDE: [9, 9]},
            }
        }
    ),
    **{f"{name}.trace": "Gan\trun\t-n\t1\t50\t7.5\t2\n" for name in ("b436b2", "ed69ec", "0e4a51")},
    "single_data.csv": "model,dataset,batchsize,amp,speed,gpu_util,gmem_util,gmem\n"
    "Net,Pics,32,1,640,50,20,2000\nPPO,Game,8,0,4,10,0,900\nBig,Text,8,0,8,99,80,20000\n",
    "colocate_info.csv": "model1,dataset1,gpu_num1,batchsize1,amp1,speed1,"
    "model2,dataset2,gpu_num2,batchsize2,amp2,speed2\n"
    "Net,Pics,1,32,1,0.5,Net,Pics,1,32,1,0.25\nNet,Pics,1,32,1,0.8,PPO,Game,1,8,0,1.0\n",
}


@pytest.fixture
def copies(tmp_path, monkeypatch):
    """The files as a local copy and as their repositories hold them, with checksums to match."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv(sources.LOCAL_COPY, str(tmp_path))
    for source in (sources.GAVEL, sources.LUCID):
        for path in source.checksums:
            name = path.rpartition("/")[2]
            monkeypatch.setitem(source.checksums, path, hashlib.sha256(FILES[name].encode()).hexdigest())
            for file in (
                tmp_path / source.folder / name,
                tmp_path / source.repository / source.commit / path,
            ):
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_text(FILES[name])
    return tmp_path


@pytest.fixture
def server(copies, monkeypatch):
    handler = functools.partial(SimpleHTTPRequestHandler, directory=copies)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setattr(sources, "HOST", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.delenv(sources.LOCAL_COPY)
        yield server
        server.shutdown()


def test_gavel_becomes_slowdowns_of_single_gpu_jobs(copies):
    table, net = ts.datasets.gavel("P100"), "Net (batch size 8)"
    assert table.families == {net: "Net", "Gan": "Gan"}
    assert table.slowdowns == pytest.approx({(net, net): 1.25, (net, "Gan"): 2, ("Gan", net): 4 / 3})
    assert table.fits["Gan", "Gan"] is False
    assert "MIT licence" in repr(table)
    with pytest.raises(ts.InputError, match="Choose from: v100"):
        ts.datasets.gavel("h100")


def test_lucid_becomes_slowdowns_and_steps_with_or_without_its_placeholders(copies):
    table, net, ppo = ts.datasets.lucid(), "Net/Pics/bs32/amp", "PPO/Game/bs8"
    assert table.slowdowns == {(net, net): 3, (net, ppo): 1.25, (ppo, net): 1}
    assert table.solo_frame().steps_per_s.tolist() == [20, 0.5]
    assert "non-commercial" in table._repr_html_()
    assert ts.datasets.lucid(placeholders=False).slowdowns == {(net, net): 3}


def test_the_public_traces_come_in_one_layout_with_their_credit(copies, monkeypatch):
    assert ts.datasets.philly("ed69ec").to_numpy().tolist() == [["Gan", 50, 7.5, 2]]
    packed = copies / "microsoft-itp" / "raw-traces.tar.gz"
    packed.parent.mkdir()
    with tarfile.open(packed, "w:gz") as archive:
        for n in range(1, 11):
            (copies / "part").write_text(f"job_id,submission_time,duration,num_gpu\nj{n},{20 - n},600,1\n")
            archive.add(copies / "part", f"cluster{n:02}.csv")
    checksum = hashlib.sha256(packed.read_bytes()).hexdigest()
    monkeypatch.setitem(sources.ITP.checksums, "data/raw-traces.tar.gz", checksum)
    assert ts.datasets.itp(3).name.tolist() == ["j3"]
    assert ts.datasets.itp().arrival_s.tolist() == list(range(10, 20))
    assert "MIT licence" in ts.datasets.itp().attrs["origin"]


def test_a_local_copy_is_checked_too(copies):
    (copies / "lucid" / "colocate_info.csv").write_text("changed")
    with pytest.raises(ts.DataError, match="wrong checksum"):
        ts.datasets.lucid()
    (copies / "lucid" / "colocate_info.csv").unlink()
    with pytest.raises(ts.DataError, match="TENSORSHARE_DATA is set, but there is no"):
        ts.datasets.lucid()


def test_a_download_states_its_licence_is_checked_and_is_kept(server, copies, capsys):
    [served] = (copies / sources.GAVEL.repository).rglob("*.json")
    served.write_text("{}")
    with pytest.raises(ts.DataError, match="SHA256"):
        ts.datasets.gavel("p100")
    served.unlink()
    with pytest.raises(ts.DataError, match="set TENSORSHARE_DATA"):
        ts.datasets.gavel("p100")
    served.write_text(FILES[served.name])
    capsys.readouterr()
    first = ts.datasets.gavel("p100")
    assert "MIT licence" in capsys.readouterr().err
    served.unlink()
    assert ts.datasets.gavel("p100").slowdowns == first.slowdowns


def test_the_bundled_table_has_every_pair_and_keeps_the_llms_out():
    whole, training = ts.datasets.bundled(llms=True), ts.datasets.bundled()
    assert whole.device.startswith("CPU core")
    assert len(whole.slowdowns) == len(whole.jobs) ** 2
    assert set(whole.families.values()) == {*ts.workloads.NAMES, *ts.workloads.PROBES}
    assert set(whole.families.values()) - set(training.families.values()) == {"gpt", "lora"}
    with pytest.raises(ts.InputError, match="No table is bundled for 'tpu'"):
        ts.datasets.bundled("tpu")
