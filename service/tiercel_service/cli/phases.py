"""Phases, and the preview of a change, as text."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any

import typer

from tiercel_service.cli.common import one_line

DryRun = Annotated[bool, typer.Option("--dry-run", help="Show what the change would do, and do nothing.")]
_LONGEST_VALUE = 200


def _span(ends: Sequence[float], style: str) -> str:
    return " to ".join(dict.fromkeys(format(end, style) for end in ends))


def phase_lines(phase: Mapping[str, Any], *, estimated: bool) -> Iterator[str]:
    yield (
        f"phase {phase['phase']}, steps {phase['from_step']:,} to {phase['to_step']:,}: "
        f"rate {_span(phase['lr'], '.3g')}, batch {_span(phase['global_batch_size'], ',')} x {phase['seq_length']:,} "
        f"tokens in micro-batches of {phase['micro_batch_size']}"
    )
    for source in phase["sources"]:
        epochs = (
            "too short, or missing"
            if source["epochs"] is None
            else f"{'about ' * estimated}{source['epochs']:.3g} epochs"
        )
        counted = f"; {source['counted']:.1%} of its tokens count" * (source["counted"] < 1)
        yield f"  {source['share']:.1%} from {source['name'] or source['path']}: {epochs} by then{counted}"


def _value(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}..."


def preview_text(preview: Mapping[str, Any]) -> str:
    lines = [f"changes after step {preview['step']:,}:{' none' * (not preview['keys'])}"]
    for change in preview["keys"]:
        values = (
            "as below"
            if change["key"] == "data.sources"
            else " -> ".join(_value(change[k]) for k in ("before", "after"))
        )
        lines.append(f"  {change['key']}: {values}")
    for title, phases in (("so far", filter(None, [preview["before"]])), ("from here on", preview["after"])):
        told = [f"  {line}" for phase in phases for line in phase_lines(phase, estimated=preview["estimated"])]
        lines += [f"{title}:", *told] * bool(told)
    lines += [f"warning: {warning}" for warning in preview["warnings"]]
    return "\n".join(map(one_line, lines))
