"""`tiercel capacity`."""

import json
from dataclasses import asdict
from typing import Annotated, Any

import typer

from tiercel_service.cli.common import AsJson, JobOrRun, connected, is_run_folder, print_rows

_TITLES = {"drop_rate": "Assignments dropped", "padding_waste": "Padded slots left empty"}


def capacity(
    source: JobOrRun,
    from_step: Annotated[int, typer.Option(min=1, metavar="STEP", help="The first step to count.")] = 1,
    to_step: Annotated[int | None, typer.Option(min=1, metavar="STEP", help="The last step to count.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show what capacity factors from 0.5 to 4 would have dropped and wasted in each MoE layer."""
    if is_run_folder(source):
        from tiercel.runs.capacity import advise
        from tiercel.runs.folder import RunFolder

        advice = asdict(advise(RunFolder(source), from_step, to_step))
    else:
        with connected() as client:
            advice = client.capacity(source, from_step=from_step, to_step=to_step)
    if as_json:
        print(json.dumps(advice))
    else:
        _print_tables(advice)


def _print_tables(advice: dict[str, Any]) -> None:
    factors, own = advice["factors"], advice["capacity_factor"]
    print(f"Steps {advice['from_step']} to {advice['to_step']}, run {f'at factor {own:g}' if own else 'dropless'}.")
    for key, title in _TITLES.items():
        print(f"\n{title}")
        rows = [["factor", *(f"{entry['factor']:g}" for entry in factors)]]
        for index, layer in enumerate(advice["layers"]):
            rows.append([f"layer {layer}", *(f"{entry['by_layer'][index][key]:.1%}" for entry in factors)])
        print_rows([*rows, ["all", *(f"{entry[key]:.1%}" for entry in factors)]])
