"""What happens in a run, one JSON object to a line, and what follows from all of it."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

EventKind = Literal[
    "driver",
    "alive",
    "released",
    "manifest",
    "branch",
    "start",
    "waiting",
    "joined",
    "rewind",
    "metrics",
    "routing",
    "spike",
    "warning",
    "checkpoint",
    "assessed",
    "damaged",
    "pruning",
    "pruned",
    "end",
]
Outcome = Literal[
    "succeeded", "stopped", "failed", "lost", "evicted", "resized", "rolled_back", "damaged", "next_phase"
]
GOES_ON = ("lost", "evicted", "resized", "rolled_back", "damaged", "next_phase")  # another attempt follows these
Record = dict[str, Any]


class Event(NamedTuple):
    kind: EventKind
    data: Record
    cursor: int  # the byte at which the next event begins


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def as_line(kind: EventKind, data: Record) -> bytes:
    return json.dumps({"event": kind, **_finite(data)}).encode() + b"\n"


def scalars(metrics: Record) -> dict[str, float]:
    """What can be drawn over the steps. A metric that has a value for each name becomes `key/name`."""
    flat = {key: value for key, value in metrics.items() if key not in ("step", "time", "phase")}
    flat |= {f"{key}/{name}": each for key, own in flat.items() if isinstance(own, dict) for name, each in own.items()}
    return {key: value for key, value in flat.items() if isinstance(value, int | float)}


@dataclass
class Summary:
    """All that a resume needs of the events before `cursor`. Its lists are replaced, never changed."""

    cursor: int = 0
    attempt: int = 0  # the newest
    recorded: tuple[int, int] = (0, 0)  # the attempt and step of the newest metrics
    reached: int = 0  # the end of the true curve
    rewinds: tuple[tuple[int, int], ...] = ()  # attempt and step, both rising
    first_saved: int = 0
    spike: Record | None = None  # that has asked for a rollback, and not yet got it
    damaged: tuple[tuple[int, int], ...] = ()  # the attempt and step of checkpoints
    pruning: tuple[tuple[int, int], ...] = ()  # the same, of those that are as good as gone
    manifest: str | None = None
    holder: Record | None = None  # of the lease
    old_attempt: int | None = None  # the last in format 1, once the log has gone on
    settled: int = 0  # the step up to which only a damaged checkpoint could have the run go back
    outcome: Outcome | None = None  # of the newest attempt
    spikes: tuple[int, ...] = ()  # the step at which each began
    healthy: tuple[int, ...] = ()  # steps of checkpoints, rising
    val_losses: tuple[tuple[int, float, str | None], ...] = ()  # of checkpoints: step, loss and held-out set

    @classmethod
    def restore(cls, stored: Record) -> "Summary":
        rows = {key: tuple(map(tuple, stored.get(key, ()))) for key in ("rewinds", "damaged", "pruning", "val_losses")}
        numbers = {key: tuple(stored.get(key, ())) for key in ("recorded", "spikes", "healthy")}
        return cls(**{**stored, **rows, **numbers})

    def stands(self, attempt: int, step: int) -> bool:
        """Whether that attempt's step is part of the true curve."""
        return step <= next((kept for later, kept in self.rewinds if later > attempt), step)

    def _forget_checkpoints(self, is_gone: Callable[[int], bool]) -> None:
        self.healthy = tuple(step for step in self.healthy if not is_gone(step))
        self.val_losses = tuple(row for row in self.val_losses if not is_gone(row[0]))

    def add(self, kind: EventKind, data: Record) -> None:
        match kind:
            case "metrics":
                self.recorded, self.reached = (data["attempt"], data["step"]), data["step"]
            case "routing":
                self.reached = data["step"]
            case "rewind":
                step = self.reached = data["step"]
                self.rewinds = (*(pair for pair in self.rewinds if pair[1] < step), (data["attempt"], step))
                self.spike, self.first_saved = None, self.first_saved * (self.first_saved <= step)
                self.settled = min(self.settled, step)
                self._forget_checkpoints(lambda saved: saved > step)
            case "checkpoint":
                self.first_saved = self.first_saved or data["step"]
                self.settled = self.settled if data.get("in_spike") else data["step"]
            case "start" | "end":
                self.outcome = data.get("outcome")
                self.settled = data["step"] if self.outcome == "succeeded" else self.settled
            case "spike":
                self.spike = data if data["rollback"] else self.spike
                self.spikes = tuple(dict.fromkeys((*self.spikes, data["from_step"])))
            case "assessed" if data.get("healthy"):
                self.healthy = tuple(sorted({*self.healthy, data["step"]}))
            case "assessed":
                others = (row for row in self.val_losses if row[0] != data["step"])
                self.val_losses = (*others, (data["step"], data["val_loss"], data["val_set"]))
            case "damaged":
                self.damaged = (*self.damaged, (data.get("saved_by", 0), data["step"]))
            case "pruning":
                self.pruning = tuple(map(tuple, data["checkpoints"]))
            case "pruned":
                self.pruning = ()
                self._forget_checkpoints(lambda saved: saved in data["steps"])
            case "manifest":
                self.manifest = data["name"]
            case "branch":
                self.spike, self.holder, self.pruning, self.outcome = None, None, (), None
            case "driver" | "released":
                self.holder = data if kind == "driver" else None
                self.old_attempt = self.attempt if self.old_attempt is None else self.old_attempt
        self.attempt = max(self.attempt, data["attempt"])
