"""The interface that each experiment tracker implements."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tiercel.runs.events import Outcome, Record


class Parent(NamedTuple):
    """The run from which a tracked run has branched."""

    name: str
    step: int
    id: str | None  # of its run at the trackers, if it has one


class Subject(NamedTuple):
    """A tracked run, as the trackers are told of it."""

    id: str
    name: str  # of its folder, which is a job's id
    spec: Record
    parent: Parent | None

    @property
    def title(self) -> str:
        """Give the name to display: the spec's, or else the folder's."""
        return self.spec["name"] or self.name

    @property
    def facts(self) -> dict[str, str]:
        """Give the tags that name the run and its parent."""
        origin = {"parent": self.parent.name, "parent_step": str(self.parent.step)} if self.parent else {}
        return {"run": self.name, **origin}


def flattened(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yield a section's values by dotted key. Text stays as it is, and other values become JSON."""
    for key, value in section.items():
        if isinstance(value, dict) and value:
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


class Tracker(ABC):
    """A connection to one run at an experiment tracker. The constructor resumes that run, or creates it.

    Any call may raise, and a new connection is then made.
    """

    last_step: int | None  # that the tracker has; None if it cannot tell

    @abstractmethod
    def __init__(self, project: str, subject: Subject) -> None: ...

    @abstractmethod
    def describe(self, subject: Subject) -> None:
        """Record the run's spec, which may have changed since the last call."""

    @abstractmethod
    def send(self, records: Sequence[Record]) -> None:
        """Log these steps' metrics. After a failure, the tracker must have each step whole or not at all."""

    @abstractmethod
    def close(self, outcome: Outcome | None) -> None:
        """Mark the run as ended, and return once everything has arrived."""
