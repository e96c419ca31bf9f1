"""The latency objective that a service is promised."""

import re
from dataclasses import KW_ONLY, dataclass
from urllib.parse import urlsplit

from tensorshare.core.arguments import check_flag, check_positive, is_number
from tensorshare.core.errors import InputError

UNITS_S = {"seconds": 1.0, "ms": 1e-3, "milliseconds": 1e-3, "us": 1e-6, "microseconds": 1e-6}
_LABEL = r'\s*([a-zA-Z_]\w*)\s*=\s*"([^"\\]*)"\s*'
_METRIC = re.compile(rf"(?P<name>[a-zA-Z_:][\w:]*)(\{{(?P<labels>{_LABEL}(,{_LABEL})*)\}})?")
_TGI_DURATION = re.compile(r"tgi_\w+_duration")  # TGI records these in seconds, and names no unit.
LEAST_WINDOW_S = 0.5


@dataclass(frozen=True)
class Objective:
    """A limit on a service's latency. `Job(cmd, objective=...)` makes the job a service.

    Args:
        latency_s: The limit, which applies to each window.
        percentile: The percentile of the latencies that is limited, such as 95. By default the mean is
            limited.
        window_s: How long each window is.
        metrics_url: A Prometheus page to read latencies from, if the service does not report them itself.
        metric: The histogram on that page, such as `vllm:e2e_request_latency_seconds` or
            `tgi_request_duration`. Labels in braces choose among its series. Triton has a histogram only with
            `--metrics-config histogram_latencies=true`.
        split: A fixed share of the time to give the trainer, whatever the latency.
        mps: If True, the service and its trainers run under NVIDIA's MPS. Under the "gpucolo" policy, a
            trainer that can be suspended is then restarted to change its share of the GPU's threads.

    Raises:
        InputError: An argument cannot be used.

    Example:
        >>> objective = ts.Objective(latency_s=0.05, percentile=95)
        >>> api = ts.Job("python serve.py", "api", objective=objective)
    """

    latency_s: float
    percentile: float | None = None
    _: KW_ONLY
    window_s: float = 4.0
    metrics_url: str | None = None
    metric: str | None = None
    split: float | None = None
    mps: bool = False

    def __post_init__(self) -> None:
        check_positive(latency_s=self.latency_s, window_s=self.window_s)
        check_flag(mps=self.mps)
        if self.window_s < LEAST_WINDOW_S:
            raise InputError(f"window_s must be at least {LEAST_WINDOW_S:g}, not {self.window_s!r}.")
        if self.percentile is not None and not (is_number(self.percentile) and 1 <= self.percentile < 100):
            raise InputError(
                f"percentile must be from 1 to under 100, such as 95, or None for the mean, "
                f"not {self.percentile!r}."
            )
        if self.split is not None and not (is_number(self.split) and 0 < self.split <= 1):
            raise InputError(f"split must be a share above 0 and at most 1, not {self.split!r}.")
        if (self.metrics_url is None) != (self.metric is None):
            raise InputError("Give metrics_url and metric together: the page, and the histogram on it.")
        if self.metrics_url is not None and self.metric is not None:
            _check_url(self.metrics_url)
            parse_metric(self.metric)
        for name in ("latency_s", "percentile", "window_s", "split"):  # NumPy's numbers cannot be stored.
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, float(value))
        object.__setattr__(self, "mps", bool(self.mps))

    @property
    def statistic(self) -> str:
        """The name of the figure that is limited, such as "mean" or "p95"."""
        return "mean" if self.percentile is None else f"p{self.percentile:g}"


def parse_metric(metric: str) -> tuple[str, dict[str, str], float]:
    """Return a histogram's name, the labels that its series must have, and its unit in seconds.

    Raises:
        InputError: The metric is malformed, or its name does not tell its unit.
    """
    found = _METRIC.fullmatch(metric.strip()) if isinstance(metric, str) else None
    if found is None:
        raise InputError(f'metric must be a name, with any labels as in name{{model="a"}}, not {metric!r}.')
    name = found["name"].removesuffix("_bucket")
    unit_s = 1.0 if _TGI_DURATION.fullmatch(name) else UNITS_S.get(name.rpartition("_")[2])
    if unit_s is None:
        raise InputError(
            f"The unit of the metric {name!r} is unknown: its name must end in _{', _'.join(UNITS_S)}, "
            "or be one of TGI's durations, such as tgi_request_duration."
        )
    return name, dict(re.findall(_LABEL, found["labels"] or "")), unit_s


def _check_url(url: object) -> None:
    try:
        parts = urlsplit(url) if isinstance(url, str) and not re.search(r"[^!-~]", url) else None
        valid = parts and parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        parts = valid = None
    if isinstance(url, str) and re.search(r"^[^/]*(//)?[^/]*@", url):
        raise InputError("metrics_url cannot hold a user name or password: it is stored in the lab.")
    if not valid:
        raise InputError(f"metrics_url must be a whole address, as in http://HOST:PORT/metrics, not {url!r}.")
