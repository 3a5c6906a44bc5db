"""A new run folder that starts from another's checkpoint, and needs nothing of that folder afterwards."""

import json
import os
import shutil
from pathlib import Path

from tiercel.runs.files import sync
from tiercel.runs.folder import Origin, RunFolder
from tiercel.spec.errors import InputError
from tiercel.spec.job import JobSpec


def require_checkpoint(folder: RunFolder, step: int | None) -> int:
    """That step, or with None the newest."""
    steps = folder.checkpoint_steps()
    if not steps or (step is not None and step not in steps):
        wanted = (
            "no checkpoint yet" if not steps else f"no checkpoint of step {step}; it has {', '.join(map(str, steps))}"
        )
        raise InputError(f"{folder.path} has {wanted}")
    return step or steps[-1]


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)  # a checkpoint's files never change
    except OSError:
        sync(Path(shutil.copyfile(source, target)))


def create_branch(parent: RunFolder, step: int, child: RunFolder, spec: JobSpec) -> int:
    """Gives the attempt that the inherited curve ends with. The manifest comes last, so a crash leaves no run."""
    shutil.rmtree(child.checkpoint(step), ignore_errors=True)
    try:
        shutil.copytree(parent.checkpoint(step), child.checkpoint(step), copy_function=_link_or_copy)
    except (FileNotFoundError, shutil.Error) as error:
        raise InputError(f"cannot copy the checkpoint of step {step} ({error}); it may just have been pruned") from None
    if parent.tokenizer_file.exists():
        shutil.copyfile(parent.tokenizer_file, child.tokenizer_file)

    inherited = [
        event for event in parent.events.standing_events("metrics", "routing", "spike") if event.data["step"] <= step
    ]
    attempt = inherited[-1].data["attempt"] if inherited else 0
    with child.events.path.open("w") as log:
        log.writelines(
            json.dumps({"event": kind, **data, **({"rollback": False} if kind == "spike" else {})}) + "\n"
            for kind, data, _ in inherited
        )
    child.events.append(
        "checkpoint", step=step, consumed_samples=spec.batch.batch_schedule().samples_after(step), attempt=attempt
    )
    child.events.flush()
    manifest = parent.read_manifest()
    data = {**manifest.data, "validation": []}  # a branch may validate on other data; its first start fills this in
    rollbacks = tuple(skip for skip in manifest.rollbacks if skip in spec.data.skip_samples)
    child.write_manifest(
        manifest._replace(spec=spec, data=data, rollbacks=rollbacks, origin=Origin(str(parent.path), step))
    )
    return attempt
