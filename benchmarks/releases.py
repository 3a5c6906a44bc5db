"""Lets a benchmark run the code of another commit of this repository."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).parents[1]
_SOURCES = ("workers", "service")


@contextmanager
def code_of(commit: str) -> Iterator[None]:
    """Have new processes import Tiercel as that commit has it. Its files stay, with the kernels built from them."""
    name = subprocess.check_output(["git", "rev-parse", "--verify", commit], cwd=ROOT, text=True).strip()
    folder = Path(tempfile.gettempdir(), f"tiercel-{os.getuid()}-{name}")
    if not folder.exists():
        scratch = Path(tempfile.mkdtemp())
        archive = subprocess.check_output(["git", "archive", name, *_SOURCES], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", scratch], input=archive, check=True)
        scratch.rename(folder)
    first = [str(folder / source) for source in _SOURCES]
    search_path = os.pathsep.join(filter(None, [*first, os.environ.get("PYTHONPATH")]))
    with mock.patch.dict(os.environ, PYTHONPATH=search_path), mock.patch.object(sys, "path", [*first, *sys.path]):
        yield
