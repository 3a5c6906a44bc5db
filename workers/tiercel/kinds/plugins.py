"""Finds plug-ins by their entry points, and tries them out.

A trial runs in a process of its own, so the server imports no torch and survives a plug-in that crashes or hangs.
"""

import hashlib
import json
import os
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from importlib.metadata import EntryPoint, entry_points
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from tiercel.errors import InputError

TRIAL_TIMEOUT_S = 120
_CODE_SUFFIXES = (".py", ".so", ".cu", ".cpp")


class TrialFailed(InputError):
    """A plug-in could not be loaded or built in its trial."""

    def __init__(self, message: str, *, blames_options: bool = False) -> None:
        super().__init__(message)
        self.blames_options = blames_options


class Plugin(NamedTuple):
    """The entry point of an installed block or optimizer."""

    entry: EntryPoint
    title: str  # for messages

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Add a note that names the plug-in to any exception, which keeps its type and its traceback."""
        try:
            yield
        except Exception as error:
            error.add_note(f"in {self.title}")
            raise

    def fingerprint(self) -> str:
        """Digest the code of the module or top-level package that has the class, without importing it."""
        found = find_spec(self.entry.module.partition(".")[0])
        files = [Path(found.origin)] if found and found.origin else []
        if found and found.submodule_search_locations:
            for folder in found.submodule_search_locations:
                files += sorted(file for file in Path(folder).rglob("*") if file.suffix in _CODE_SUFFIXES)
        digest = hashlib.sha256(self.entry.value.encode())
        for file in filter(Path.is_file, files):
            digest.update(hashlib.sha256(file.read_bytes()).digest())
        return digest.hexdigest()

    def trial(self, name: str, **arguments: Any) -> dict[str, Any]:
        """Run that function of trials.py on the plug-in in a subprocess, and give its findings. They are cached."""
        return _trial(self.title, json.dumps([name, self.entry.value, arguments], sort_keys=True))


def _package(entry: EntryPoint) -> str:
    return f"{entry.dist.name} {entry.dist.version}" if entry.dist else entry.module


def find_plugin(what: str, name: str, built_in: Iterable[str]) -> Plugin:
    """Find the one entry point with that name. `what` is `block` or `optimizer`."""
    group = f"tiercel.{what}s"
    entries = entry_points(group=group)
    found = list(entries.select(name=name))
    if not found:
        known = ", ".join(dict.fromkeys([*built_in, *sorted(entries.names)]))
        raise InputError(f"no {what} named {name} is installed; choose from {known}, or install one in {group}")
    if len(found) > 1:
        raise InputError(f"{' and '.join(sorted(map(_package, found)))} each have the {what} {name}; uninstall one")
    return Plugin(found[0], f"the {what} {name} of {_package(found[0])}")


@lru_cache(256)  # a failure is not cached, so a fixed package is tried again
def _trial(title: str, request: str) -> dict[str, Any]:
    command = [sys.executable, "-P", "-m", "tiercel.kinds.trials"]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "CUDA_VISIBLE_DEVICES": ""}
    try:
        done = subprocess.run(
            command, input=request.encode(), capture_output=True, env=environment, timeout=TRIAL_TIMEOUT_S
        )
    except subprocess.TimeoutExpired:
        raise TrialFailed(f"{title} did not load within {TRIAL_TIMEOUT_S} s; fix or reinstall it") from None
    if not done.stdout:
        raise TrialFailed(f"{title} ended its process with status {done.returncode}; fix or reinstall it")
    found = json.loads(done.stdout)
    if "unloadable" in found:
        raise TrialFailed(f"{title} cannot be loaded ({found['unloadable']}); fix or reinstall it")
    if "unbuildable" in found:
        message = f"{title} cannot be built ({found['unbuildable']}); check its options, or fix it"
        raise TrialFailed(message, blames_options=True)
    return found
