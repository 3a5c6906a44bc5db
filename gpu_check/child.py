"""A part's own process: `python -m gpu_check.child FUNCTION ENTRIES OUT`. It leads a process group."""

import faulthandler
import os
import pkgutil
import signal
import sys
import threading
from pathlib import Path

from gpu_check.entries import to_line

SHOW_STACKS = signal.SIGUSR1


def _end_with_the_check() -> None:
    """Standard input closes however the check ends."""
    os.read(0, 1)
    os.killpg(os.getpid(), signal.SIGKILL)


def main(function: str, entries: str, out: str) -> None:
    threading.Thread(target=_end_with_the_check, daemon=True).start()
    with Path(entries).open("a", encoding="utf-8") as file:
        for entry in pkgutil.resolve_name(function)(Path(out)):
            print(to_line(entry), file=file, flush=True)
    os._exit(0)  # unloading torch and CUDA would only take time


if __name__ in ("__main__", "__mp_main__"):  # the second is its name in a worker that a job spawns
    faulthandler.enable()
    faulthandler.register(SHOW_STACKS)
if __name__ == "__main__":
    main(*sys.argv[1:])
