"""The account of one import: NeMo's keys that are still left, the spec's keys so far, and what differs."""

from collections.abc import Mapping
from typing import Any

from tiercel.errors import InputError
from tiercel.nemo.hydra import dotted, is_unresolved


class Conversion:
    def __init__(self, config: dict[str, Any]) -> None:
        self._given = dotted(config)
        self.left = {key: value for key, value in self._given.items() if value is not None}
        self.keys: dict[str, Any] = {}
        self.differences: list[tuple[str, str]] = []

    def is_unset(self, key: str) -> bool:
        return self._given.get(key) is None

    def is_null(self, key: str) -> bool:
        return key in self._given and self.is_unset(key)

    def peek(self, key: str, default: Any = None) -> Any:
        """The default stands in for a key that is unset, but not for one whose value cannot be worked out."""
        if self.is_unset(key):
            return default
        return None if is_unresolved(self._given[key]) else self._given[key]

    def take(self, key: str, default: Any = None) -> Any:
        """The same, and the key counts as carried over."""
        if (value := self.peek(key, default)) is not None:
            self.left.pop(key, None)
        return value

    def take_if(self, key: str, *accepted: object) -> bool:
        return self.peek(key) in accepted and self.take(key) is not None

    def number(self, key: str, default: Any = None) -> Any:
        """`peek`, for a value to compute with."""
        if not isinstance(value := self.peek(key, default), int | float | None):
            raise InputError(f"{key} is {value!r} in this config; write a number, without quotes")
        return value

    def carry(self, names: Mapping[str, str], defaults: Mapping[str, Any] | None = None) -> None:
        """`names` gives ours for theirs, and `defaults` NeMo's values by their names."""
        for theirs, ours in names.items():
            if (value := self.take(theirs, (defaults or {}).get(theirs))) is not None:
                self.keys[ours] = value

    def imply(self, accepted: Mapping[str, tuple[object, ...]]) -> None:
        """Take the values that ask for what Tiercel does anyway."""
        for key, values in accepted.items():
            self.take_if(key, *values)

    def require(self, accepted: Mapping[str, tuple[object, ...]], cure: str) -> None:
        """Refuse any other value of these keys, because the spec would put something else in its place."""
        self.imply(accepted)
        for key in accepted.keys() & self.left.keys():
            known = ", ".join(map(str, accepted[key]))
            raise InputError(f"{key} is {self.left[key]!r}, and Tiercel has only {known}; {cure}")

    def differs(self, key: str, how: str) -> None:
        self.differences.append((key, how))
