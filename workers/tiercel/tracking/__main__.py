"""The follower process: it sends a run's metrics to one tracker until stdin closes, and then closes the run there.

Its arguments are the run folder, the tracker's spec as JSON, and the seconds that it may take beyond `GRACE_S`.
"""

import hashlib
import os
import select
import signal
import sys
import tempfile
import threading
from pathlib import Path

from filelock import FileLock

from tiercel.runs.folder import RunFolder
from tiercel.spec.trackers import TrackerSpec
from tiercel.tracking.followers import CAUGHT_UP, GRACE_S
from tiercel.tracking.relay import Relay

_POLL_S = 5
_MAX_BACKOFF_S = 60


def _wait_for_stdin_to_close(timeout_s: float | None) -> bool:
    readable, _, _ = select.select([sys.stdin], [], [], timeout_s)
    return bool(readable)


def _enforce_deadline(extra_s: int) -> None:
    """End this process a fixed time after stdin closes. A driver that was killed could not do so."""
    _wait_for_stdin_to_close(None)
    signal.alarm(extra_s + GRACE_S)


def _first_line(error: Exception) -> str:
    """Give the start of an error's message, escaped to ASCII."""
    line = str(error).strip().partition("\n")[0][:300]
    return ascii(line)[1:-1]  # without the quotes


def follow(folder: RunFolder, tracker: TrackerSpec) -> str | None:
    """Keep a tracker up to date until stdin closes, retrying after errors. Give the reason if it is still behind."""
    relay = None
    fault = None
    pause_s = 0
    while True:
        is_last = _wait_for_stdin_to_close(pause_s)
        try:
            relay = relay or Relay(folder, tracker)
            relay.catch_up(closes=is_last)
            fault = None
            pause_s = _POLL_S
        except Exception as error:
            message = _first_line(error)
            if not (fault or is_last):
                print(f"warning: {tracker.kind} is behind ({message}); it will catch up", file=sys.stderr, flush=True)
            relay = None
            fault = message or type(error).__name__
            pause_s = min(max(_POLL_S, 2 * pause_s), _MAX_BACKOFF_S)
        if is_last:
            return fault


if __name__ == "__main__":
    run_dir, tracker_json, extra_seconds = sys.argv[1:]
    # Ray stops a job by signalling every descendant of its driver. W&B's helper process would die with steps unsent.
    if os.fork():
        sys.exit()
    for number in (signal.SIGINT, signal.SIGTERM):  # it ends with its driver, once that has saved
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_enforce_deadline, args=(int(extra_seconds),), daemon=True).start()
    name = hashlib.sha256(f"{os.getuid()} {run_dir} {tracker_json}".encode()).hexdigest()[:24]
    with FileLock(Path(tempfile.gettempdir(), f"tiercel-{name}.lock")):  # a killed driver's follower may still run
        why = follow(RunFolder(run_dir), TrackerSpec.model_validate_json(tracker_json))
    print(why or CAUGHT_UP, end="")
