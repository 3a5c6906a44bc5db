"""`python -m gpu_check [--call N | PART ...]` runs the check. It imports no torch, so no GPU can hang it."""

import argparse
import math
import os
import signal
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from gpu_check.parts import MACHINE, MINUTES_PER_CALL, PARTS, Part
from gpu_check.report import Report
from gpu_check.wheels import make_importable


def _parse(parts: Sequence[Part]) -> argparse.Namespace:
    names = [part.name for part in parts]
    parser = argparse.ArgumentParser("python -m gpu_check", description="Check and measure Tiercel on this machine.")
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(names)}; by default all")
    calls = sorted({part.call for part in parts})
    parser.add_argument("--call", type=int, choices=calls, help="run only the parts of that call")
    parser.add_argument("--minutes", type=float, help=f"the time limit (default: {MINUTES_PER_CALL} for each call)")
    parser.add_argument("--out", type=Path, default="gpu-report", help="the report's folder (default: %(default)s)")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(names):
        parser.error(f"there is no part {min(unknown)}; choose among {', '.join(names)}")
    if options.call and options.parts:
        parser.error("name either a call or parts")
    if not options.parts:
        options.parts = [part.name for part in parts if options.call in (None, part.call)]
    if options.minutes is None:
        options.minutes = MINUTES_PER_CALL * len({part.call for part in parts if part.name in options.parts})
    if not 0 < options.minutes < math.inf:
        parser.error(f"--minutes {options.minutes:g}: give a number above 0")
    try:
        options.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--out {options.out}: {error.strerror}; choose another folder")
    return options


def main(parts: Sequence[Part] = PARTS) -> int:
    started, options = time.monotonic(), _parse(parts)
    make_importable()
    from gpu_check.schedule import in_rounds, run_rounds  # which needs the wheels

    stopping, out = threading.Event(), options.out.absolute()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stopping.set())
    chosen = [part for part in parts if part.name in options.parts or part == MACHINE]
    report = Report(out, [part.name for part in chosen], [part.name for part in parts if part not in chosen])
    rounds = in_rounds(chosen, at_once=len(os.sched_getaffinity(0)) - 1)
    run_rounds(rounds, started + 60 * options.minutes, report, out, stopping)
    return 0 if report.conclude(on_gpu="cuda:0" in report.figures(MACHINE.name, "found")) else 1


if __name__ == "__main__":
    raise SystemExit(main())
