"""A follower: it keeps one tracker up with a run until its standard input closes, and then closes the run there."""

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

_EVERY_S, _LONGEST_PAUSE_S = 5, 60


def _is_told_to_end(within_s: float | None) -> bool:
    return bool(select.select([sys.stdin], [], [], within_s)[0])


def _end_in_time() -> None:
    """Also where the driver was killed, and cannot see to it."""
    _is_told_to_end(None)
    signal.alarm(int(sys.argv[3]) + GRACE_S)


def follow(folder: RunFolder, wanted: TrackerSpec) -> str | None:
    """Gives why the tracker is behind, if it is."""
    relay, fault, pause = None, None, 0
    while True:
        is_last = _is_told_to_end(pause)
        try:
            relay = relay or Relay(folder, wanted)
            relay.catch_up(closes=is_last)
            fault, pause = None, _EVERY_S
        except Exception as error:
            said = ascii(str(error).strip().partition("\n")[0][:300])[1:-1]
            if not (fault or is_last):
                print(f"warning: {wanted.kind} is behind ({said}); it will catch up", file=sys.stderr, flush=True)
            relay, fault, pause = None, said or type(error).__name__, min(max(_EVERY_S, 2 * pause), _LONGEST_PAUSE_S)
        if is_last:
            return fault


if __name__ == "__main__":
    # Ray stops a job by signalling every descendant of its driver. W&B's helper process would die with steps unsent.
    if os.fork():
        sys.exit()
    for number in (signal.SIGINT, signal.SIGTERM):  # it ends with its driver, once that has saved
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_end_in_time, daemon=True).start()
    name = hashlib.sha256(f"{os.getuid()} {sys.argv[1]} {sys.argv[2]}".encode()).hexdigest()[:24]
    with FileLock(Path(tempfile.gettempdir(), f"tiercel-{name}.lock")):  # a killed driver's may still be at work
        why = follow(RunFolder(sys.argv[1]), TrackerSpec.model_validate_json(sys.argv[2]))
    print(why or CAUGHT_UP, end="")
