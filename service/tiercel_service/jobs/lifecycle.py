"""A job's states, and the pure functions that move between them."""

from enum import StrEnum
from typing import NamedTuple

from tiercel.runs.events import Outcome


class State(StrEnum):
    """A job's place in its lifecycle."""

    QUEUED = "queued"
    STARTING = "starting"
    RUNNING = "running"
    STOPPING = "stopping"
    PAUSED = "paused"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"


ON_CLUSTER = (State.STARTING, State.RUNNING, State.STOPPING)
FINISHED = (State.SUCCEEDED, State.FAILED, State.CANCELLED)


class Status(NamedTuple):
    """A state, with its reason."""

    state: State
    reason: str | None = None
    bound_for: State | None = None  # the state that follows `stopping`


class Conflict(Exception):
    """The request contradicts a job's state."""


def _stop(status: Status, goal: State, reason: str) -> Status:
    if status.state in FINISHED:
        raise Conflict(f"the job has already ended as {status.state}")
    return Status(State.STOPPING, reason, goal) if status.state in ON_CLUSTER else Status(goal, reason)


def after_cancel(status: Status) -> Status:
    """Return the status that follows a cancellation, or raise Conflict."""
    return _stop(status, State.CANCELLED, "cancelled on request")


def after_pause(status: Status) -> Status:
    """Return the status that follows a pause, or raise Conflict."""
    if status.state is State.PAUSED:
        raise Conflict("the job is already paused")
    if status.bound_for is State.CANCELLED:
        raise Conflict("the job is being cancelled")
    return _stop(status, State.PAUSED, "paused on request")


def after_resume(status: Status) -> Status:
    """Return the status that follows a resume, or raise Conflict."""
    if status.state not in (State.PAUSED, State.FAILED):
        raise Conflict(f"the job is {status.state}; only a paused or failed one can be resumed")
    return Status(State.QUEUED)


def after_resize(status: Status, count: int | list[int]) -> Status:
    """Return the status that follows a resize, or raise Conflict. Only a job that is starting or running must stop."""
    if status.state is State.FAILED:
        raise Conflict("the job has failed; resume it with `--set workers.count=N`")
    if status.state in FINISHED:
        raise Conflict(f"the job has already ended as {status.state}")
    if status.bound_for is State.CANCELLED:
        raise Conflict("the job is being cancelled")
    if status.state in (State.STARTING, State.RUNNING):
        return Status(State.STOPPING, f"workers.count changed to {count} on request", State.QUEUED)
    return status


def after_driver(status: Status, outcome: Outcome, reason: str | None, *, may_restart: bool) -> Status:
    """Return the status that follows the end of the job's driver."""
    if outcome == "succeeded":
        return Status(State.SUCCEEDED)
    if status.bound_for is State.CANCELLED or (status.bound_for and outcome != "failed"):
        return Status(status.bound_for, status.reason)
    if outcome == "failed":
        return Status(State.FAILED, reason)
    if outcome == "lost" and not may_restart:
        return Status(State.FAILED, f"{reason}, too often with no new checkpoint (train.max_restarts)")
    return Status(State.QUEUED, f"{reason or 'interrupted'}; it resumes from its newest checkpoint")
