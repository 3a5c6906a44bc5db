"""What a tracker is told, and what it must be able to do."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tiercel.runs.events import Outcome, Record


class Parent(NamedTuple):
    name: str
    step: int
    id: str | None  # of its run at the trackers, if it has one


class Subject(NamedTuple):
    """The run that is tracked."""

    id: str
    name: str  # of its folder, which is a job's id
    spec: Record
    parent: Parent | None

    @property
    def title(self) -> str:
        return self.spec["name"] or self.name

    @property
    def facts(self) -> dict[str, str]:
        origin = {"parent": self.parent.name, "parent_step": str(self.parent.step)} if self.parent else {}
        return {"run": self.name, **origin}


def flattened(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """By dotted key, as a spec would have each value."""
    for key, value in section.items():
        if isinstance(value, dict) and value:
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


class Tracker(ABC):
    """Making one opens the subject's run there, or begins it. Any call may raise, and a new one is then made."""

    last_step: int | None  # that the tracker has; None if it cannot tell

    @abstractmethod
    def __init__(self, project: str, subject: Subject) -> None: ...

    @abstractmethod
    def describe(self, subject: Subject) -> None:
        """With a spec that may have changed."""

    @abstractmethod
    def send(self, records: Sequence[Record]) -> None:
        """If it fails, the tracker must have each step whole or not at all."""

    @abstractmethod
    def close(self, outcome: Outcome | None) -> None:
        """Returns once everything has arrived."""
