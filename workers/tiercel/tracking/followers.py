"""Starts and ends the followers: the processes that send a run's metrics to its trackers."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec

from tiercel.errors import Problem, SpecError
from tiercel.runs.folder import RunFolder
from tiercel.spec.trackers import TrackerSpec
from tiercel.tracking.relay import Progress

GRACE_S = 30  # for the last steps, after which a job ends without its trackers
CAUGHT_UP = "caught up"  # what a follower prints last, unless it is the reason why its tracker is behind
_CATCHING_UP_S = 600
_DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",  # a follower retries by itself, and first asks what has arrived
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "WANDB_ERROR_REPORTING": "false",
}


def _why_unusable(kind: str) -> str | None:
    if not find_spec(kind):
        return f"its library is not installed; install tiercel[{kind}]"
    if kind == "mlflow" and not os.environ.get("MLFLOW_TRACKING_URI"):
        return "MLFLOW_TRACKING_URI is not set; set it to the server's address"
    if kind == "wandb" and os.environ.get("WANDB_MODE") == "disabled":
        return "WANDB_MODE is disabled; unset it, or set it to offline"
    return None


def require_usable(trackers: Sequence[TrackerSpec]) -> None:
    """Raise SpecError if a tracker's library or settings are missing. A server that is merely down is accepted."""
    problems = []
    for index, tracker in enumerate(trackers):
        if why := _why_unusable(tracker.kind):
            message = f"where the job's driver runs, {tracker.kind} cannot be used: {why}"
            problems.append(Problem(("trackers", index), message))
    if problems:
        raise SpecError(problems)


def _start(folder: RunFolder, tracker: TrackerSpec, extra_s: int) -> "subprocess.Popen[str]":
    command = [sys.executable, "-P", "-m", __package__, str(folder), tracker.model_dump_json(), str(extra_s)]
    pipe = subprocess.PIPE
    environment = _DEFAULTS | dict(os.environ)
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=environment, start_new_session=True)


def _end(followers: dict[TrackerSpec, "subprocess.Popen[str]"]) -> list[str]:
    """Have the followers finish, wait for them, and give a reason for each tracker that is still behind."""
    faults = []
    for follower in followers.values():
        if follower.stdin:
            follower.stdin.close()
            follower.stdin = None
    for tracker, follower in followers.items():
        output, _ = follower.communicate()
        if not output.endswith(CAUGHT_UP):
            faults.append(f"{tracker.kind} has not got all steps ({output or 'it did not answer in time'})")
    return faults


@contextmanager
def following(folder: RunFolder, trackers: Sequence[TrackerSpec], warn: Callable[[str], None]) -> Iterator[None]:
    """Run a follower for each tracker during the block, and then warn of any tracker that is still behind."""
    followers = {tracker: _start(folder, tracker, 0) for tracker in trackers}
    try:
        yield
    finally:
        for fault in _end(followers):
            warn(f"{fault}; a resume or `tiercel track` sends the rest")


def catch_up(folder: RunFolder) -> list[str]:
    """Send the unsent steps of a run that has no driver. Give a reason for each tracker that is still behind."""
    trackers = folder.read_manifest().spec.trackers
    summary = folder.events.summary()
    if behind := [tracker for tracker in trackers if not Progress.read(folder, tracker).is_complete(summary)]:
        require_usable(trackers)
    return _end({tracker: _start(folder, tracker, _CATCHING_UP_S) for tracker in behind})
