"""The first steps of a real job, as `tiercel train --no-ray` runs it."""

import random
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import nullcontext
from pathlib import Path

from tiercel.driver.driver import train
from tiercel.driver.launchers.local import LocalLauncher
from tiercel.resolving.validation import validate_spec
from tiercel.runs.events import Record
from tiercel.runs.folder import RunFolder
from tiercel.spec.documents import merge_overrides

_POLL_S = 0.25
_NEVER = 10**6  # steps


def write_text(folder: str | Path) -> Path:
    """One long document, so that attention always has its whole window."""
    (file := Path(folder, "text.txt")).write_text(random.Random(0).randbytes(200_000).hex())
    return file


def first_steps(document: dict, steps: int, run_dir: Path) -> Iterator[Record]:
    """Each step's record as it ends. The job is then killed: at its end it would save 12 bytes for each parameter."""
    launcher, events, seen = LocalLauncher(), RunFolder(run_dir).events, 0
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(1) as driver:
        endless = {"max_steps": _NEVER, "max_tokens": None, "checkpoint_every": _NEVER, "val_every": 0}
        endless["checkpoint_every_s"] = None
        changes = {"data.sources": [str(write_text(scratch))], "train": {**endless, "max_restarts": 0}}
        merge_overrides(document := dict(document), changes)
        job = driver.submit(train, validate_spec(document), run_dir, nullcontext(launcher))
        try:
            while seen < steps:
                has_ended = bool(wait([job], _POLL_S).done)
                yield from (records := events.true_curve()[seen:steps])
                seen += len(records)
                if has_ended and seen < steps:
                    raise RuntimeError(f"the job ended after {seen} of {steps} steps: {job.exception()}")
        finally:
            while not job.done():
                launcher.abort(None)
                wait([job], _POLL_S)
