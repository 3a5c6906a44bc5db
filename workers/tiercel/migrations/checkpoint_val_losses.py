"""Runs of releases that did not record which `val_loss` belongs to a checkpoint."""

from tiercel.runs.folder import RunFolder
from tiercel.runs.writer import EventWriter


def backfill_val_losses(folder: RunFolder, events: EventWriter) -> None:
    """Record the `val_loss` of the checkpoints that an earlier release saved, so that the best of them is kept.

    Call it before the manifest is replaced: such a release is recognised by a manifest without `fingerprints`.
    """
    if folder.read_manifest().fingerprints is not None:
        return
    steps = set(folder.checkpoint_steps())
    if not steps:
        return
    for record in folder.events.newest_metrics(min(steps)):
        if record["step"] in steps and record.get("val_loss") is not None:
            events.append("assessed", step=record["step"], val_loss=record["val_loss"], val_set=record.get("val_set"))
