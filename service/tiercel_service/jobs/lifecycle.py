"""A job's states, and the pure functions that move between them."""

from enum import StrEnum
from typing import NamedTuple

from tiercel.runs.events import Outcome


class State(StrEnum):
    QUEUED = "queued"
    STARTING = "starting"
    RUNNING = "running"
    STOPPING = "stopping"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"


ON_CLUSTER = (State.STARTING, State.RUNNING, State.STOPPING)
FINISHED = (State.SUCCEEDED, State.FAILED, State.CANCELLED)


class Status(NamedTuple):
    state: State
    reason: str | None = None


class Conflict(Exception):
    """The request contradicts a job's state."""


def after_cancel(state: State) -> Status:
    if state in FINISHED:
        raise Conflict(f"the job has already ended as {state}")
    return Status(State.CANCELLED if state is State.QUEUED else State.STOPPING, "cancelled on request")


def after_attempt(status: Status, outcome: Outcome, failure: str | None = None) -> Status:
    """When the attempt's driver is gone."""
    if outcome == "succeeded":
        return Status(State.SUCCEEDED)
    if status.state is State.STOPPING:
        return Status(State.CANCELLED, status.reason)
    if outcome == "stopped":
        return Status(State.QUEUED, "interrupted; it resumes from its newest checkpoint")
    return Status(State.FAILED, failure)
