"""`tiercel metrics`."""

import csv
import json
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from tiercel_service.cli.common import JobOrRun, is_run_folder
from tiercel_service.cli.jobs import connected


class Format(StrEnum):
    JSON = "json"
    CSV = "csv"


def metrics(
    source: JobOrRun,
    output: Annotated[Format, typer.Option("--format", help="json is one array.")] = Format.JSON,
) -> None:
    """Print the true curve: one record for each step. A run folder needs no service."""
    if is_run_folder(source):
        from tiercel.runs.folder import RunFolder

        folder = RunFolder(Path(source))
        folder.read_manifest()  # refuses what is no run folder, or is of a newer format
        curve = folder.events.true_curve()
    else:
        with connected() as client:
            curve = [dict(record) for record in client.metrics(source)]
    if output is Format.JSON:
        print("[" + ",\n ".join(map(json.dumps, curve)) + "]")
    elif curve:
        columns = dict.fromkeys(key for record in curve for key in record)
        writer = csv.DictWriter(sys.stdout, columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows(
            {k: json.dumps(v) if isinstance(v, bool | list | dict) else v for k, v in r.items()} for r in curve
        )
