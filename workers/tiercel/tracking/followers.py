"""Starting and ending the processes that follow a run for its trackers."""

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
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",  # a follower tries again by itself, and first asks what has arrived
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "WANDB_ERROR_REPORTING": "false",
}


def _lack(kind: str) -> str | None:
    if not find_spec(kind):
        return f"its library is not installed; install tiercel[{kind}]"
    if kind == "mlflow" and not os.environ.get("MLFLOW_TRACKING_URI"):
        return "MLFLOW_TRACKING_URI is not set; set it to the server's address"
    if kind == "wandb" and os.environ.get("WANDB_MODE") == "disabled":
        return "WANDB_MODE is disabled; unset it, or set it to offline"
    return None


def require_usable(trackers: Sequence[TrackerSpec]) -> None:
    """A tracker that is merely down is no reason to refuse a job."""
    lacks = ((place, each.kind, _lack(each.kind)) for place, each in enumerate(trackers))
    where = "where the job's driver runs"
    if problems := [
        Problem(("trackers", n), f"{where}, {kind} cannot be used: {why}") for n, kind, why in lacks if why
    ]:
        raise SpecError(problems)


def _start(folder: RunFolder, wanted: TrackerSpec, extra_s: int) -> "subprocess.Popen[str]":
    command = [sys.executable, "-P", "-m", __package__, str(folder), wanted.model_dump_json(), str(extra_s)]
    pipe, environment = subprocess.PIPE, _DEFAULTS | dict(os.environ)
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=environment, start_new_session=True)


def _end(followers: dict[TrackerSpec, "subprocess.Popen[str]"]) -> list[str]:
    """Gives why each tracker that is still behind is so."""
    faults = []
    for follower in followers.values():
        if follower.stdin:
            follower.stdin.close()
            follower.stdin = None
    for wanted, follower in followers.items():
        said, _ = follower.communicate()
        if not said.endswith(CAUGHT_UP):
            faults.append(f"{wanted.kind} has not got all steps ({said or 'it did not answer in time'})")
    return faults


@contextmanager
def following(folder: RunFolder, trackers: Sequence[TrackerSpec], warn: Callable[[str], None]) -> Iterator[None]:
    followers = {wanted: _start(folder, wanted, 0) for wanted in trackers}
    try:
        yield
    finally:
        for fault in _end(followers):
            warn(f"{fault}; a resume or `tiercel track` sends the rest")


def catch_up(folder: RunFolder) -> list[str]:
    """For a run that has no driver. Gives why each tracker that is still behind is so."""
    trackers, summary = folder.read_manifest().spec.trackers, folder.events.summary()
    if behind := [wanted for wanted in trackers if not Progress.read(folder, wanted).is_complete(summary)]:
        require_usable(trackers)
    return _end({wanted: _start(folder, wanted, _CATCHING_UP_S) for wanted in behind})
