"""Who may write a run, and whether they still live.

The lease only spares a living driver from being replaced. What keeps two from both writing is that each segment of
the log is put if absent: a successor's first segment has the very name that its predecessor needs next.
"""

import os
import secrets
import socket
import time
from pathlib import Path

import psutil

from tiercel.errors import InputError
from tiercel.runs.events import Record
from tiercel.runs.log import EventLog

RENEWED_EVERY_S, LAPSES_AFTER_S = 5.0, 40.0
_LOOK_EVERY_S = 0.5

held_here: set[str] = set()  # tokens; a driver may fail, and its process live on


def _machine() -> str:
    """Within which a process id means one process."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot}/{Path('/proc/self/ns/pid').stat().st_ino}"


def _start_tick(pid: int) -> int | None:
    """None once it has ended. psutil's time of creation would move with the clock."""
    state, *others = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return None if state == "Z" else int(others[18])


def new_holder() -> Record:
    process = {"host": socket.gethostname(), "pid": os.getpid(), "started": _start_tick(os.getpid())}
    return {**process, "machine": _machine(), "token": secrets.token_hex(8)}


def _is_known_dead(holder: Record) -> bool:
    if holder["machine"] != _machine():
        return False
    if holder["pid"] == os.getpid():
        return holder["token"] not in held_here
    try:
        return _start_tick(holder["pid"]) != holder["started"]
    except OSError:  # another user's processes may be hidden
        return not psutil.pid_exists(holder["pid"])


def wait_until_free(log: EventLog, wait_s: float) -> int:
    """Gives the log's end at that moment. A holder that still writes after `wait_s` is an error."""
    deadline, seen, silent_s = time.monotonic() + wait_s, log.summary(), 0.0
    while (holder := seen.holder) and not _is_known_dead(holder) and silent_s < LAPSES_AFTER_S:
        time.sleep(_LOOK_EVERY_S)
        before, seen = seen, log.summary()
        # Looks are counted, not the clock: while the store does not answer, the holder cannot write either.
        silent_s = silent_s + _LOOK_EVERY_S if seen.cursor == before.cursor else 0.0
        if not silent_s and seen.holder and time.monotonic() > deadline:
            raise InputError(
                f"another process is training in {log.run} (pid {seen.holder['pid']} on {seen.holder['host']}); "
                "stop it, or use another run folder"
            )
    return seen.cursor
