"""Holds a job's workers between two steps, so that a test's fault lands there however slow the test is.

A copy of this file is the `sitecustomize` of the processes that get `Gate.env`, so it imports nothing of the project.
"""

import os
import shutil
import time
from pathlib import Path

import wrapt


class Gate:
    """The gate's state is the name of one file, which changes atomically. A new gate is open."""

    def __init__(self, folder):
        self._folder, self._state = folder, folder / "open"
        self._state.touch()
        shutil.copy(__file__, folder / "sitecustomize.py")

    def close_after(self, step):
        """Hold the workers of every attempt once they have finished that step. A save goes on meanwhile."""
        self._become(f"closed-after-{step}")

    def slow_down(self):
        """Let one step pass each second, which a job needs in order to pause."""
        self._become("slow")

    def open(self):
        self._become("open")

    def _become(self, state):
        self._state = self._state.rename(self._folder / state)

    def env(self, *python_path):
        """Give the variables that make a command's workers obey the gate, whichever launcher starts them."""
        return {"PYTHONPATH": os.pathsep.join(map(str, (self._folder, *python_path)))}

    def install(self, _rank):
        """Make this worker obey the gate. Pass it to `in_workers` for a job that the test's own process drives."""
        _install(self._folder)


def _install(folder):
    """Use Lightning's hook, which the workers of every release call."""

    def wait(module, *_):
        while (folder / f"closed-after-{module.global_step}").exists():
            time.sleep(0.02)
        if (folder / "slow").exists():
            time.sleep(1)

    @wrapt.when_imported("lightning.pytorch.core.hooks")
    def patch(hooks):
        hooks.ModelHooks.on_train_batch_start = wait


if __name__ == "sitecustomize":
    _install(Path(__file__).parent)
