"""`tiercel train`."""

import gc
import json
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tiercel.spec.errors import InputError
from tiercel_service.cli.common import STOPPED_BY_SIGNAL, CommandFailed, Overrides, SpecFile

if TYPE_CHECKING:
    from tiercel.launch.launcher import Launcher
    from tiercel.runs.folder import Origin, RunFolder
    from tiercel.spec.job import JobSpec


def train(
    spec_file: SpecFile,
    run_dir: Annotated[Path, typer.Option(metavar="DIR", help="The run folder. The same one resumes the run.")],
    no_ray: Annotated[bool, typer.Option("--no-ray", help="Use local processes, or torchrun's.")] = False,
    stop_at: Annotated[int | None, typer.Option(min=1, metavar="STEP", help="Save and stop after it.")] = None,
    overrides: Overrides = None,
    branch_from: Annotated[
        str | None, typer.Option("--from", metavar="RUN_DIR@STEP", help="Start as a branch.")
    ] = None,
    handover_file: Annotated[Path | None, typer.Option("--handover", hidden=True)] = None,  # from the service
) -> None:
    """Run a job, or resume it. Ctrl-C and SIGTERM save at the next step and exit with 75."""
    gc.set_threshold(100_000)  # collections would be a fifth of the time that Ray's import takes
    from tiercel.launch import driver
    from tiercel.launch.local import LocalLauncher
    from tiercel.launch.ray_train import ray_launcher
    from tiercel.launch.torchrun import TorchrunLauncher, started_by_torchrun
    from tiercel.runs.attempt import RunFailed
    from tiercel.spec.documents import read_document
    from tiercel.spec.sources import Roots
    from tiercel.spec.validation import validate_spec
    from tiercel_service.cli.progress import byte_progress

    launcher: AbstractContextManager[Launcher] = nullcontext(LocalLauncher()) if no_ray else ray_launcher()
    try:
        with ExitStack() as stack:
            if started_by_torchrun():
                if not no_ray:
                    raise InputError("torchrun has already started the workers; add --no-ray")
                torchrun = TorchrunLauncher()
                if torchrun.rank:
                    torchrun.follow()
                    return
                stack.enter_context(torchrun.leading())
                launcher = nullcontext(torchrun)
            handover = json.loads(handover_file.read_bytes()) if handover_file else {}
            roots = Roots(*([*map(Path, paths)] for paths in handover.pop("roots"))) if handover else None
            spec = validate_spec(read_document(spec_file, overrides or ()), roots)
            result = driver.train(
                spec,
                _lasting(run_dir),
                launcher,
                stop_at=stop_at,
                origin=_origin(branch_from),
                handover=driver.Handover(**handover),
                progress=byte_progress,
                watch=_watch,
            )
    except RunFailed as error:
        raise CommandFailed(str(error)) from None
    print(f"{result.outcome} at step {result.step} of {result.total_steps}; the run is in {run_dir}")
    if result.by_signal:
        raise typer.Exit(STOPPED_BY_SIGNAL)


def _lasting(run_dir: Path) -> Path:
    if "working_dir_files" in run_dir.absolute().parts:
        raise InputError(f"--run-dir {run_dir} is in Ray's passing copy of the working folder; give an absolute path")
    return run_dir


def _origin(text: str | None) -> "Origin | None":
    from tiercel.runs.folder import Origin

    if text is None:
        return None
    run_dir, _, step = text.rpartition("@")
    if not (run_dir and step.isdecimal() and int(step)):
        raise InputError(f"--from {text}: write it as RUN_DIR@STEP, with a step that has a checkpoint")
    return Origin(str(Path(run_dir).absolute()), int(step))


@contextmanager
def _watch(folder: "RunFolder", spec: "JobSpec") -> Iterator[None]:
    """Show the run's events as they are appended."""
    from tiercel_service.cli.progress import ProgressView

    done, first = threading.Event(), folder.events.end()

    def follow() -> None:
        cursor, is_last_pass = first, False
        with ProgressView(spec.total_steps) as view:
            while not is_last_pass:
                is_last_pass = done.wait(0.25)
                for event in folder.events.read(cursor):
                    view.show(event.kind, event.data)
                    cursor = event.cursor

    follower = threading.Thread(target=follow, daemon=True)
    follower.start()
    try:
        yield
    finally:
        done.set()
        follower.join()
