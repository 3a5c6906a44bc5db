"""A Hydra config as dotted keys, with its references followed."""

import re
from collections.abc import Iterator
from typing import Any

_REFERENCE = re.compile(r"\$\{(\.*)([\w.]+)\}")
_LONGEST_CHAIN = 16


def dotted(config: dict[str, Any]) -> dict[str, Any]:
    values = dict(_flattened(config))
    return {key: _resolved(key, value, values) for key, value in values.items()}


def is_unresolved(value: Any) -> bool:
    return value == "???" or "${" in str(value)


def _flattened(section: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        yield from _flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else [(f"{prefix}{key}", value)]


def _resolved(key: str, value: Any, values: dict[str, Any], depth: int = 0) -> Any:
    """Hydra's references. One that leads nowhere, or calls a function, stays as it is."""

    def target(found: re.Match[str]) -> Any:
        name = ".".join([*key.split(".")[: -len(found[1])], found[2]]) if found[1] else found[2]
        return (
            _resolved(name, values[name], values, depth + 1) if name in values and depth < _LONGEST_CHAIN else found[0]
        )

    if isinstance(value, list):
        return [_resolved(key, item, values, depth) for item in value]
    if not isinstance(value, str):
        return value
    whole = _REFERENCE.fullmatch(value)
    return target(whole) if whole else _REFERENCE.sub(lambda found: str(target(found)), value)
