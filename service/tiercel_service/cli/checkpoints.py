"""`tiercel checkpoints`, `tiercel pin` and `tiercel prune`."""

import json
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import typer

from tiercel_service.cli.common import AsJson, JobOrRun, connected, is_run_folder, local_time, print_rows, size_in_words


def _of_folder(run_dir: str) -> list[dict[str, Any]]:
    from tiercel.runs.folder import RunFolder
    from tiercel.runs.retention import listing

    folder = RunFolder(run_dir)
    return [each._asdict() for each in listing(folder, folder.read_manifest().spec)]


def _print(found: Sequence[Mapping[str, Any]], as_json: bool) -> None:
    if as_json:
        print(json.dumps(found))
        return
    rows = [
        [each["step"], size_in_words(each["bytes"]), local_time(each["time"]), ", ".join(each["reasons"]) or "nothing"]
        for each in found
    ]
    print_rows([["STEP", "SIZE", "SAVED", "KEPT FOR"], *rows])


def checkpoints(source: JobOrRun, as_json: AsJson = False) -> None:
    """List the checkpoints, and why each is kept."""
    if is_run_folder(source):
        _print(_of_folder(source), as_json)
        return
    with connected() as client:
        _print(client.checkpoints(source), as_json)


def pin(
    source: JobOrRun,
    step: Annotated[int, typer.Argument(min=1, help="Whose checkpoint.")],
    remove: Annotated[bool, typer.Option("--remove", help="Take the pin out.")] = False,
    as_json: AsJson = False,
) -> None:
    """Keep a checkpoint for good."""
    if is_run_folder(source):
        from tiercel.runs import retention
        from tiercel.runs.folder import RunFolder

        (retention.unpin if remove else retention.pin)(RunFolder(source), step)
        _print(_of_folder(source), as_json)
        return
    with connected() as client:
        _print((client.unpin if remove else client.pin)(source, step), as_json)


def prune(
    source: JobOrRun,
    step: Annotated[int | None, typer.Option(min=1, help="Remove only this step's checkpoint.")] = None,
    as_json: AsJson = False,
) -> None:
    """Remove all checkpoints but the newest and the pinned ones, and list what is left. The curve stays."""
    if is_run_folder(source):
        from tiercel.runs.folder import RunFolder
        from tiercel.runs.retention import remove_on_request

        (folder := RunFolder(source)).read_manifest()  # refuses what is no run folder
        remove_on_request(folder, step)
        _print(_of_folder(source), as_json)
        return
    with connected() as client:
        _print(client.prune(source, step), as_json)
