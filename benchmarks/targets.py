"""How the benchmarks say whether they met a target."""

UNFINISHED = 3  # the exit code when a time budget runs out


def check(
    label: str, value: float, unit: str, at_most: float | None = None, at_least: float | None = None
) -> bool:
    met = (at_most is None or value <= at_most) and (at_least is None or value >= at_least)
    limits = {"at least": at_least, "at most": at_most}
    target = " and ".join(f"{words} {limit:.4g}" for words, limit in limits.items() if limit is not None)
    print(f"{'ok  ' if met else 'MISS'} {label}: {value:.3g}{unit} ({target})")
    return met
