"""What a part tells the report."""

import json
from typing import Any, NamedTuple

NO_FP8 = "this GPU has no FP8"


class Planned(NamedTuple):
    """What is to come. The report lists each label as not reached until an entry has it."""

    labels: list[str]


class Checked(NamedTuple):
    label: str
    passed: bool
    detail: str


class Measured(NamedTuple):
    """Replaces earlier figures with that label."""

    label: str
    figures: dict[str, Any]


class Skipped(NamedTuple):
    """The part does not apply to this machine."""

    reason: str


Entry = Planned | Checked | Measured | Skipped
_KINDS = {kind.__name__: kind for kind in Entry.__args__}


def to_line(entry: Entry) -> str:
    return json.dumps([type(entry).__name__, *entry])


def from_line(line: str) -> Entry:
    kind, *fields = json.loads(line)
    return _KINDS[kind](*fields)
