import hashlib
import io
import tarfile

import pytest

import tensorshare as ts
from tensorshare.datasets import sources


@pytest.fixture
def local_copy(tmp_path, monkeypatch):
    """Call with made-up contents for one of a source's files."""
    monkeypatch.setenv(sources.LOCAL_COPY, str(tmp_path))

    def save(source, name, contents):
        [path] = [path for path in source.checksums if path.endswith(name)]
        monkeypatch.setitem(source.checksums, path, hashlib.sha256(contents).hexdigest())
        (tmp_path / source.folder).mkdir(exist_ok=True)
        (tmp_path / source.folder / name).write_bytes(contents)

    return save


def test_azure_requests_count_from_the_first(local_copy):
    rows = ["TIMESTAMP,ContextTokens", "2023-11-16 23:59:59.7500000,48", "2023-11-17 00:00:01.2500000,31"]
    local_copy(sources.AZURE, "AzureLLMInferenceTrace_code.csv", "\n".join(rows).encode())
    requests = ts.datasets.azure_requests()
    assert requests.to_dict("list") == {"arrival_s": [0, 1.5]}
    assert "CC BY 4.0" in requests.attrs["origin"]


def test_alibaba_keeps_the_nearly_complete_pods_and_gives_their_memory_in_mib(local_copy):
    def save(name, value):
        rows = [f"{value},{1000 + 57 * n},full" for n in range(20) if n != 3] + [f"{value},1171,brief"]
        text, packed = "\n".join(["value,timestamp_anon,container_ip", *rows]).encode(), io.BytesIO()
        with tarfile.open(fileobj=packed, mode="w:gz") as archive:
            member = tarfile.TarInfo("rows.csv")
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text))
        local_copy(sources.ALIBABA, f"pod_gpu_{name}_anon.tar.gz", packed.getvalue())

    save("duty_cycle", 12.5)
    save("memory_used_bytes", 2**30)
    series, memory = ts.datasets.alibaba(), ts.datasets.alibaba(memory=True)
    assert (series.index.name, series.index[1], series.full.isna().sum()) == ("time_s", 57, 1)
    assert (series.mean().to_dict(), memory.mean().to_dict()) == ({"full": 12.5}, {"full": 1024})
