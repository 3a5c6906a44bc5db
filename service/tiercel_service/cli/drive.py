"""The command with which a service starts a job's driver. It is `tiercel train`, under an order and with a verdict."""

import gc
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from tiercel.errors import InputError
from tiercel_service.cli.common import FAILED, STOPPED_BY_SIGNAL, CommandFailed, print_error, warn
from tiercel_service.cli.train import announce, watch

if TYPE_CHECKING:
    from tiercel.runs.drivers import DriverFiles, Order, Verdict

_EVERY_S = 1.0
_LAST_ROUND_S = 30
_FROZEN_AFTER_S = 60


@contextmanager
def _repeated(chore: Callable[[], None]) -> Iterator[None]:
    """In the background, and once more at the end."""

    def run() -> None:
        is_last = False
        while not is_last:
            is_last = done.wait(_EVERY_S)
            with suppress(OSError):
                chore()

    done, thread = threading.Event(), threading.Thread(target=run, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join(_LAST_ROUND_S)


@contextmanager
def _output_kept(files: "DriverFiles") -> Iterator[None]:
    """Ray points a job's output at a file on its head, which goes when Ray does."""
    output = Path("/proc/self/fd/1")
    kept = output.stat().st_size

    def keep() -> None:
        nonlocal kept
        with output.open("rb") as content:
            while True:
                files.keep_output(block := os.pread(content.fileno(), 2**20, kept))
                if not block:
                    return
                kept += len(block)

    with _repeated(keep if output.is_file() else lambda: None):
        yield


def _train(run_dir: str, order: "Order", files: "DriverFiles") -> "Verdict":
    from tiercel.driver import driver
    from tiercel.driver.inputs import begun_spec
    from tiercel.driver.launchers.ray_train import ray_launcher
    from tiercel.resolving.sources import Roots
    from tiercel.resolving.validation import validate_spec
    from tiercel.runs.drivers import Verdict
    from tiercel_service.cli.progress import byte_progress

    folders, secrets = order.roots
    spec, limits = validate_spec(order.spec, Roots(folders, secrets), begun=begun_spec(run_dir)), [files.worker_limit()]

    def look_at_the_limit() -> None:
        limits[0] = files.worker_limit() if spec.workers.fewest < spec.workers.most else None

    with _repeated(look_at_the_limit):
        result = driver.train(
            spec,
            run_dir,
            ray_launcher(),
            amend=True,  # the service has checked the change
            may_keep_fewer=True,  # a job's spec changes only by the overrides of a request
            resume_state=order.resume_state,
            worker_limit=lambda: limits[0],
            progress=byte_progress,
            warn=warn,
            announce=announce,
            watch=watch,
        )
    print(f"{result.outcome} at step {result.step} of {result.total_steps}", flush=True)
    return Verdict(result.outcome, result.reason)


def drive(run_dir: str, number: int) -> None:
    gc.set_threshold(100_000)  # collections would be a fifth of the time that Ray's import takes
    from tiercel.driver.freeze_guard import killed_if_frozen
    from tiercel.errors import RunFailed, WorkersLost, as_failure, is_full, is_transient
    from tiercel.runs.drivers import CANNOT_READ_ORDER, STORE_IS_FULL, DriverFiles, Verdict
    from tiercel.storage import locate

    files = DriverFiles(locate(run_dir), number)
    try:
        order = files.read_order()
    except OSError as error:
        raise CommandFailed(str(error), FAILED if is_transient(error) else CANNOT_READ_ORDER) from None
    with killed_if_frozen(_FROZEN_AFTER_S), _output_kept(files):
        try:
            verdict = _train(run_dir, order, files)
        except (InputError, RunFailed, OSError) as error:
            failure = as_failure(error)
            verdict = Verdict("lost" if isinstance(failure, WorkersLost) else "failed", str(failure))
            print_error(error if isinstance(error, InputError) else failure)
    try:
        files.write_verdict(verdict)
    except OSError as error:
        status = STORE_IS_FULL if is_full(error) else FAILED if is_transient(error) else CANNOT_READ_ORDER
        raise CommandFailed(str(error), status) from None
    raise typer.Exit({"succeeded": 0, "stopped": STOPPED_BY_SIGNAL}.get(verdict.outcome, FAILED))
