"""`tiercel import-nemo`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from tiercel.errors import InputError, SpecError
from tiercel_service.cli.common import one_line


def import_nemo(config: Annotated[Path, typer.Argument(metavar="CONFIG", help="A NeMo Griffin YAML.")]) -> None:
    """Print a NeMo Griffin config as a spec, and list what was not carried over or differs."""
    import yaml

    from tiercel.nemo import NemoConfig
    from tiercel.spec.documents import parse_document
    from tiercel.spec.job import JobSpec
    from tiercel.spec.text import read_text

    document = parse_document(read_text(config), str(config))
    try:
        nemo = NemoConfig(document)
    except InputError as error:
        raise InputError(f"{config}: {error}") from None
    is_utf8 = sys.stdout.encoding == "utf-8"  # otherwise YAML's own escapes keep the text whole
    print(yaml.safe_dump(nemo.spec(), sort_keys=False, default_flow_style=None, allow_unicode=is_utf8), end="")
    notes = [f"not carried over: {line}" for line in nemo.left_behind()]
    notes += [f"differs: {line}" for line in nemo.differences()]
    try:
        JobSpec.parse(nemo.spec())
    except SpecError as error:
        notes += [f"still to mend: {problem}" for problem in error.problems]
    for note in notes:
        print(one_line(note), file=sys.stderr)
