"""A Hydra config as dotted keys, with its references followed."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from tiercel.errors import InputError


def dotted(config: dict[str, Any]) -> dict[str, Any]:
    OmegaConf.clear_resolver("oc.env")  # a spec must not depend on where it was imported
    try:
        return dict(_flattened(config, OmegaConf.create(config)))
    except OmegaConfBaseException as error:
        raise InputError(f"Hydra would not take this config either ({str(error).splitlines()[0]}); check it") from None


def is_unresolved(value: Any) -> bool:
    return value == "???" or "${" in str(value)


def _flattened(section: dict[Any, Any], node: DictConfig, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        if isinstance(value, dict):
            yield from _flattened(value, node[key], f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", _resolved(value, node, key)


def _resolved(written: Any, node: Any, key: Any) -> Any:
    """A reference stays as it is where it leads nowhere, to a section, or to a function of NeMo's."""
    if isinstance(written, list):
        return [_resolved(item, node[key], place) for place, item in enumerate(written)]
    with suppress(OmegaConfBaseException, RecursionError):
        if not isinstance(value := node[key], DictConfig):
            return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_list(value) else value
    return written
