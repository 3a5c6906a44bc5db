"""`python -m null_driver COMMAND...` runs a command, and all that it starts, over the null driver.

NULL_DRIVER_GPUS is the number of GPUs, by default 8. With NULL_DRIVER_LOGS, each worker logs its calls in that folder.
"""

import os
import sys
from pathlib import Path

from null_driver.build import build


def _prepended(variable: str, *entries: Path) -> str:
    return os.pathsep.join(filter(None, [*map(str, entries), os.environ.get(variable)]))


def main(command: list[str]) -> None:
    if not command:
        raise SystemExit(__doc__)
    libraries, package = build(), Path(__file__).parent
    environment = {
        "NULL_DRIVER_GPUS": "8",
        **os.environ,
        "LD_PRELOAD": _prepended("LD_PRELOAD", *libraries),  # ahead of the wheels' runtime and libraries
        "LD_LIBRARY_PATH": _prepended("LD_LIBRARY_PATH", libraries[0].parent),
        "TRITON_LIBCUDA_PATH": str(libraries[0].parent),
        "PYTHONPATH": _prepended("PYTHONPATH", package / "site", package.parent),
        "PATH": _prepended("PATH", Path(sys.executable).parent),
    }
    os.execvpe(command[0], command, environment)


if __name__ == "__main__":
    main(sys.argv[1:])
