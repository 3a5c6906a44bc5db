"""Lets a benchmark run the workers of another commit of this repository."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).parents[1]


@contextmanager
def workers_of(commit: str) -> Iterator[None]:
    """Have new processes import `tiercel` as that commit has it. Its files stay, and so does what is compiled of them."""
    name = subprocess.check_output(["git", "rev-parse", "--verify", commit], cwd=ROOT, text=True).strip()
    folder = Path(tempfile.gettempdir(), f"tiercel-{os.getuid()}-{name}")
    if not folder.exists():
        scratch = Path(tempfile.mkdtemp())
        archive = subprocess.check_output(["git", "archive", f"{name}:workers"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", scratch], input=archive, check=True)
        scratch.rename(folder)
    search_path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    with mock.patch.dict(os.environ, PYTHONPATH=search_path), mock.patch.object(sys, "path", [str(folder), *sys.path]):
        yield
