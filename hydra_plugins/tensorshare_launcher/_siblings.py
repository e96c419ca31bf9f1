"""Reads from a job's config which settings it was given, and which of them change its speed or memory."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, OmegaConf

from tensorshare.api.sweeps import profiled_names
from tensorshare.core.errors import InputError
from tensorshare.core.functions import may_be_shown

_NAMES_ITS_PARENT = ("_target_", "name", "type")


def parameters(overrides: Sequence[str]) -> dict[str, Any]:
    """Return a job's overrides by key, for `run.results()`. Those that may be secrets are left out."""
    parsed = OverridesParser.create().parse_overrides(list(overrides))
    given = {each.key_or_group: each.value() for each in parsed if not each.is_hydra_override()}
    return {key: value for key, value in given.items() if may_be_shown(key.replace(".", "_"), value)}


def work_of(config: DictConfig, profile_by: Sequence[str] | None = None) -> dict[str, Any]:
    """Return the settings in which siblings must agree. They are keys of the config, and config groups.

    Args:
        profile_by: Their names. The default is those that say so, as `data.batch_size` does and `model.lr`
            does not.
    """
    whole: Any = OmegaConf.to_container(config)
    settings = dict(_flattened({key: value for key, value in whole.items() if key != "hydra"}))
    choices = whole["hydra"]["runtime"]["choices"]
    settings |= {group: choice for group, choice in choices.items() if not group.startswith("hydra/")}
    if profile_by is None:
        return {key: value for key, value in settings.items() if profiled_names([_last_word(key)])}
    work: dict[str, Any] = {}
    for name in profile_by:
        if not (found := {key: v for key, v in settings.items() if f"{key}.".startswith(f"{name}.")}):
            raise InputError(f"hydra.launcher.profile_by names {name!r}, which is not in the config.")
        work |= found
    return work


def _flattened(node: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in node.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _last_word(key: str) -> str:
    """Return the part of a key that says what it sets, which for `model._target_` is "model"."""
    *parents, last = key.replace("/", ".").split(".")
    return parents[-1] if parents and last in _NAMES_ITS_PARENT else last
