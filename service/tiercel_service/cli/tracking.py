"""`tiercel track`."""

from tiercel.errors import InputError
from tiercel_service.cli.common import CommandFailed, JobOrRun, run_folder_of


def track(run_dir: JobOrRun) -> None:
    """Send a run's trackers the steps that they missed. The run should not be training."""
    from tiercel.runs.folder import RunFolder
    from tiercel.tracking.followers import catch_up

    folder = RunFolder(run_folder_of(run_dir))
    if not folder.read_manifest().spec.trackers:
        raise InputError(f"the spec of {run_dir} names no trackers; add them, and resume it")
    if faults := catch_up(folder):
        raise CommandFailed("; ".join(faults))
    print(f"the trackers have all steps up to {folder.events.summary().settled}")
