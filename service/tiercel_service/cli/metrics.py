"""`tiercel metrics`."""

import csv
import json
import sys
import tempfile
from collections.abc import Iterable, Mapping
from enum import StrEnum
from typing import Annotated, Any

import typer

from tiercel_service.cli.common import JobOrRun, connected, is_run_folder, one_line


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

        folder = RunFolder(source)
        folder.read_manifest()  # refuses what is no run folder, or is of a newer format
        _print(folder.events.standing("metrics"), output)
    else:
        with connected() as client:
            _print(client.metrics(source), output)


def _print(curve: Iterable[Mapping[str, Any]], output: Format) -> None:
    """With one record in memory at a time."""
    if output is Format.JSON:
        opening = "["
        for record in curve:
            sys.stdout.write(opening + json.dumps(record))
            opening = ",\n "
        print("[]" if opening == "[" else "]")
        return
    columns: dict[str, Any] = {}
    with tempfile.TemporaryFile("w+") as spool:  # the header needs the keys of all
        for record in curve:
            columns.update(record)
            print(json.dumps(record), file=spool)
        spool.seek(0)
        writer = csv.DictWriter(sys.stdout, columns, lineterminator="\n")
        if columns:
            writer.writerow({key: one_line(key) for key in columns})
        for record in map(json.loads, spool):
            writer.writerow({key: _cell(value) for key, value in record.items()})


def _cell(value: object) -> object:
    if isinstance(value, bool | list | dict):
        return json.dumps(value)
    if not isinstance(value, str):
        return value
    is_formula = value.lstrip().startswith(("=", "+", "-", "@"))  # to a spreadsheet
    return "'" * is_formula + one_line(value)
