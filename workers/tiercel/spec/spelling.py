"""Names stay as they were typed. A parser cannot tell `name: 3e-4` from `lr: 3e-4`, so it keeps both readings."""

import re
from typing import Any, NamedTuple

_LONGEST_KEY = 64  # more decides nothing, and would be copied for each value
_TEXT_KEYS = re.compile(
    r"((overrides|spec|grid)\.)?(phases\.)?"
    r"(name|user|labels\..*|trackers\.project|data\.text_key|data\.(sources|validation)\.(name|text_key))",
    re.DOTALL,
)


class Spelt(NamedTuple):
    value: int | float | bool
    text: str


def read_by_key(value: Any, key: str = "") -> Any:
    """With each `Spelt` as the text or the value that its key takes. A list's entries have the list's key."""
    if isinstance(value, Spelt):
        return value.text if _TEXT_KEYS.fullmatch(key) else value.value
    if isinstance(value, list):
        return [read_by_key(each, key) for each in value]
    if not isinstance(value, dict):
        return value
    prefix = f"{key[:_LONGEST_KEY]}." if key else ""
    names = (read_by_key(name, prefix) for name in value)
    return {name: read_by_key(each, f"{prefix}{name}") for name, each in zip(names, value.values(), strict=True)}
