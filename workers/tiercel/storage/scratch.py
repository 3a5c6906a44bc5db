"""Temporary local folders that are deleted when their process ends, even if it is killed."""

import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

HIDDEN_PREFIX = ".tiercel-"  # of scratch inside a folder that people look at


@contextmanager
def removed_afterwards(folder: Path) -> Iterator[Path]:
    """Delete a folder when the block ends, or when this process dies. A helper shell does the deleting."""
    # The shell's input closes however this process ends, and its own session spares it a signal to the group.
    # A subshell does the work, because a Ray worker kills its own children as it ends. Ray stops a job with a
    # SIGTERM to each of its descendants.
    command = ["/bin/sh", "-c", 'trap "" INT TERM; (read _; command -p rm -rf -- "$0"); :', str(folder)]
    quiet = subprocess.DEVNULL
    owner = os.getpid()
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True) as shell:
        try:
            yield folder
        finally:
            if os.getpid() == owner:  # and not a forked child, which also comes here when it drops its copy
                shell.communicate(b"\n")  # such a child may hold the pipe too


@contextmanager
def scratch_folder(inside: Path | None = None) -> Iterator[Path]:
    """Make a temporary folder that is `removed_afterwards`: hidden in `inside`, or else among the system's."""
    made = tempfile.mkdtemp(prefix=HIDDEN_PREFIX if inside else "tiercel-", dir=inside)
    with removed_afterwards(Path(made)) as folder:
        yield folder
