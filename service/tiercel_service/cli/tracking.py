"""`tiercel track`."""

from typing import Annotated

import typer

from tiercel.spec.errors import InputError
from tiercel_service.cli.common import CommandFailed


def track(run_dir: Annotated[str, typer.Argument(metavar="RUN_DIR", help="A run folder, or its URL.")]) -> None:
    """Send a run's trackers the steps that they missed. The run should not be training."""
    from tiercel.runs.folder import RunFolder
    from tiercel.tracking.followers import catch_up

    folder = RunFolder(run_dir)
    if not folder.read_manifest().spec.trackers:
        raise InputError(f"the spec of {run_dir} names no trackers; add them, and resume it")
    if faults := catch_up(folder):
        raise CommandFailed("; ".join(faults))
    print(f"the trackers have all steps up to {folder.events.summary().settled}")
