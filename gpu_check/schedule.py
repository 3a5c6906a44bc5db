"""Runs the parts within a time limit, so that none can take all of the later ones' time."""

import signal
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from gpu_check.parts import Part
from gpu_check.process import PartProcess
from gpu_check.report import Report, Status

_POLL_S = 0.2
_LEAST_S = 2  # with less, a part is not started
_LEAST_SHARE = 0.25  # of the time left, so that many rounds do not each get too little to finish


def in_rounds(parts: Sequence[Part], at_once: int) -> list[list[Part]]:
    """What is not timed runs side by side: it mostly compiles, which takes one core and no GPU."""
    rounds: list[list[Part]] = []
    for part in parts:
        if rounds and len(rounds[-1]) < at_once and not (part.is_timed or rounds[-1][0].is_timed):
            rounds[-1].append(part)
        else:
            rounds.append([part])
    return rounds


def run_rounds(
    rounds: Sequence[Sequence[Part]], deadline: float, report: Report, out: Path, stopping: threading.Event
) -> None:
    """`deadline` is on the monotonic clock. What a round does not use goes to the later ones."""
    weights = [max(part.weight for part in parts) for parts in rounds]
    for index, parts in enumerate(rounds):
        if (left := deadline - time.monotonic()) < _LEAST_S or stopping.is_set():
            return
        share = max(weights[index] / sum(weights[index:]), _LEAST_SHARE)
        _run_round(parts, max(left * share, _LEAST_S), report, out, stopping)


def _run_round(parts: Sequence[Part], seconds: float, report: Report, out: Path, stopping: threading.Event) -> None:
    started, running = time.monotonic(), {part.name: PartProcess(part, out) for part in parts}
    for name, process in running.items():
        report.start(name, process.pid, seconds)
    while running:
        time.sleep(_POLL_S)
        taken = time.monotonic() - started
        for name, process in list(running.items()):
            mishap: tuple[Status, str] | None = None
            if not process.is_running():
                mishap = _crash(running.pop(name).kill())
            elif stopping.is_set() or taken > seconds:
                running.pop(name).kill()
                cure = "give it more minutes, or run it alone"
                mishap = ("interrupted", "by a signal") if stopping.is_set() else ("out of time", cure)
            report.add(name, process.new_entries())
            report.log(name, process.new_output())
            if name not in running:
                process.close()
                report.end(name, taken, mishap)


def _crash(code: int) -> tuple[Status, str] | None:
    if code < 0:
        return "crashed", f"killed by signal {-code} ({signal.strsignal(-code)})"
    return ("crashed", f"exited with {code}") if code else None
