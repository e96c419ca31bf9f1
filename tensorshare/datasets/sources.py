"""Public files, each at a pinned commit and with a checksum. None is shipped with the package."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from tensorshare.core.errors import DataError

LOCAL_COPY = "TENSORSHARE_DATA"
HOST = "https://raw.githubusercontent.com"


@dataclass(frozen=True)
class Source:
    """A GitHub repository from which public data is fetched, at one commit.

    Attributes:
        folder: The folder that holds its files, both in the cache and in a local copy.
        credit: Who made the data, and its licence. This is printed before a download.
        checksums: Each file's SHA-256, by its path in the repository.
    """

    folder: str
    repository: str
    commit: str
    credit: str
    checksums: dict[str, str]

    def fetch(self, name: str) -> Path:
        """Return the path of the file called `name`, after checking its checksum.

        The file comes from the local copy if `TENSORSHARE_DATA` is set. Otherwise it is downloaded to the
        cache, unless it is already there.

        Raises:
            DataError: The file is missing, cannot be downloaded, or has the wrong checksum.
        """
        import pooch

        [(path, checksum)] = [item for item in self.checksums.items() if PurePosixPath(item[0]).name == name]
        url = f"{HOST}/{self.repository}/{self.commit}/{path}"
        # pooch's own setting for a local folder would download into it, and replace a file that differs.
        if local := os.environ.get(LOCAL_COPY):
            file = Path(local).expanduser() / self.folder / name
            if not file.is_file():
                raise DataError(f"{LOCAL_COPY} is set, but there is no {file}. It is a copy of {url}")
            if pooch.file_hash(str(file)) != checksum:
                raise DataError(f"{file} has the wrong checksum: it is not a true copy of {url}")
            return file
        folder = Path(pooch.os_cache("tensorshare")) / self.folder
        if not (folder / name).exists():
            print(self.credit, file=sys.stderr)
        try:
            return Path(pooch.retrieve(url, f"sha256:{checksum}", name, folder))
        except (OSError, ValueError) as error:
            raise DataError(
                f"Could not fetch {url}: {error}\nWith no network, save it as FOLDER/{self.folder}/{name} "
                f"and set {LOCAL_COPY}=FOLDER. ts.datasets.bundled() needs no download."
            ) from error


GAVEL = Source(
    "gavel",
    "stanford-futuredata/gavel",
    "c4fa40097339e9608ab71fd64c8bdea96a5e4a4c",
    "Measured by the authors of Gavel (github.com/stanford-futuredata/gavel). MIT licence.",
    {
        "scheduler/simulation_throughputs.json": (
            "17111f7295f03265fd9e5118d7eba31e3dd9d6e50a2e215c13ad3d3f91f74381"
        ),
        "scheduler/traces/msr/seed=0/0e4a51.trace": (
            "952a5ca0842149b7a0f2cbfd072acb0f97765f05ef829b4ab71db0752ef08d00"
        ),
        "scheduler/traces/msr/seed=0/b436b2.trace": (
            "36d7d8e239846e7d7423b729ae174cc5e3f42bde46245ae08650da8800887317"
        ),
        "scheduler/traces/msr/seed=0/ed69ec.trace": (
            "498b1cdae5247e842e6d6875fe7fecde8ab28ceb1bb4525bb1f25f37f9241597"
        ),
    },
)
LUCID = Source(
    "lucid",
    "S-Lab-System-Group/Lucid",
    "63685a3ab7d15d8e940bb47ef98b6d5cca472b13",
    "Measured by the authors of Lucid (github.com/S-Lab-System-Group/Lucid). "
    "S-Lab License 1.0: non-commercial use only.",
    {
        "simulation/data/colocate_info.csv": (
            "eb17384138b035112e7118b9fd33ae2ab9040fb4688942c74af59a700425ed0d"
        ),
        "simulation/analyzer/single_data.csv": (
            "6bce9f9410b9d1529c7bcfca50aa7c7bc9684dff49da8e13414013325f99ed23"
        ),
    },
)
ITP = Source(
    "microsoft-itp",
    "microsoft/elasticflow-traces",
    "277ed24d0e908c31a1c98145819e2e3853d8ac00",
    "Recorded by Microsoft (github.com/microsoft/elasticflow-traces). MIT licence.",
    {"data/raw-traces.tar.gz": "67398e1a89245c50ae0881bf997e6cda0c95f9f47980af5bc56d67998965669f"},
)
AZURE = Source(
    "azure-llm-2023",
    "Azure/AzurePublicDataset",
    "b469a113cedca53ddc3bdea71a143dc4b7d8700c",
    "Recorded by Microsoft Azure (github.com/Azure/AzurePublicDataset; Splitwise, ISCA 2024). CC BY 4.0.",
    {
        "data/AzureLLMInferenceTrace_code.csv": (
            "54e9a6d2a4bd06ba1e060304b900abbc74cbea53de96506e60fe5bb4f2277fb6"
        )
    },
)
ALIBABA = Source(
    "alibaba-genai-2026",
    "alibaba/clusterdata",
    "7a6c496e4f4b6ce6150be8f881cb051bf2abff42",
    "Recorded by Alibaba (github.com/alibaba/clusterdata; Lin et al., SoCC 2025). For research or study.",
    {
        "cluster-trace-v2026-GenAI/pod_gpu_duty_cycle_anon.tar.gz": (
            "c4070218189b2811995c30dd9fefb8a793a83a54dccebe7b41cab2d123916855"
        ),
        "cluster-trace-v2026-GenAI/pod_gpu_memory_used_bytes_anon.tar.gz": (
            "662be431f2d24a003c3a0b28383155fccceefb7e83dea14f912166edc9129132"
        ),
    },
)
