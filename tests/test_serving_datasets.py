import hashlib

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
