"""`tiercel cache`."""

import json
from typing import Annotated

import typer

from tiercel_service.cli.common import AsJson, local_time, print_rows, size_in_words


def _service_runs() -> list[str]:
    """List the service's run folders. Those that an earlier release wrote, and new branches, are not registered."""
    from tiercel.storage import locate
    from tiercel_service.settings import Settings

    settings = Settings()
    roots = {settings.resolve_store() / "runs", locate(settings.home / "runs")}
    return sorted({str(root / file.place.parts[len(root.parts)]) for root in roots for file in root.files()})


def cache(
    remove_unused: Annotated[bool, typer.Option("--remove-unused", help="Remove what no run folder needs.")] = False,
    as_json: AsJson = False,
) -> None:
    """List the token cache's entries and the runs that use each, or remove the unused ones."""
    from tiercel.data import cache_cleaning

    entries = (cache_cleaning.remove_unused if remove_unused else cache_cleaning.cache_entries)(_service_runs())
    if as_json:
        print(json.dumps([{key: each for key, each in entry._asdict().items() if key != "files"} for entry in entries]))
        return
    unused = size_in_words(sum(entry.bytes for entry in entries if not entry.used_by))
    if remove_unused:
        print(f"removed {len(entries):,} entries, {unused}")
        return
    rows = []
    for entry in entries:
        others = f" and {len(entry.used_by) - 1:,} more" if entry.used_by[1:] else ""
        users = entry.used_by[0] + others if entry.used_by else "unused"
        rows.append([entry.name, entry.kind, size_in_words(entry.bytes), local_time(entry.time), users])
    print_rows([["ENTRY", "HOLDS", "SIZE", "MADE", "USED BY"], *rows])
    print(
        f"{size_in_words(sum(entry.bytes for entry in entries))} in all; `tiercel cache --remove-unused` frees {unused}"
    )
