"""Decides what a resume does with a spec that differs from the stored one."""

import json
from typing import Any

from tiercel.errors import SpecError, problem
from tiercel.spec.data import DataSpec
from tiercel.spec.history import differences, join, needs_amendment
from tiercel.spec.job import BUDGET_KEYS, JobSpec
from tiercel.spec.listed import SourceKey, data_by_phase, key_of

_LOCATION_KEYS = ("path", "include", "format", "text_key")


def shown(value: Any) -> str:
    """Format a value as it would be written in a spec."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def resumed(stored: JobSpec, wanted: JobSpec, step: int, *, amend: bool = False) -> JobSpec:
    """Give the spec that continues after that step. Without `amend`, refuse any change that alters the result."""
    is_over = step == stored.total_steps
    if amend and not is_over:
        return join(stored, wanted, step)
    keeps_budget = all(getattr(wanted.train, key) == getattr(stored.train, key) for key in BUDGET_KEYS)
    cut = step - 1 if is_over and keeps_budget else step  # a finished run is compared in its last step
    joined = join(stored, wanted, cut)
    found = differences(stored, joined, cut)
    changed = [change for change in found if needs_amendment(change, stored)]
    # `decay_from` follows from a new length, so it is reported only where nothing else has changed.
    changed = [change for change in changed if change.key != "optimizer.decay_from"] or changed
    if changed and not (amend and cut == step):
        fix = "add --amend to change it from here on"
        if cut < step:
            fix = f"raise train.{wanted.train.budgets[0]} too, as the run has ended, and add --amend"
        raise SpecError(
            problem(
                change.key,
                f"this run has {shown(change.before)} at step {change.from_step}, and {shown(change.after)} would "
                f"change its result; restore the value, or {fix}, or make the change in a branch",
            )
            for change in changed
        )
    return stored if found and cut < step else joined


def with_moved_sources(stored: JobSpec, wanted: JobSpec, step: int) -> JobSpec:
    """Give `stored` with the new locations of the sources that have moved.

    A source has moved if `wanted` has another location at its position, and the weights agree. Its content is compared
    later.
    """
    old, new = stored.phase_schedule, wanted.phase_schedule
    moves: dict[SourceKey, dict[str, Any]] = {}
    for phase in old.phases[old.at(step + 1).place :]:
        before = phase.spec.data
        after = new.at(max(step + 1, phase.first_step)).spec.data
        if [source.weight for source in before.sources] == [source.weight for source in after.sources]:
            for was, now in zip(before.sources, after.sources, strict=True):
                if any(getattr(was, key) != getattr(now, key) for key in _LOCATION_KEYS):
                    moves[key_of(was, before)] = now.model_dump(include=set(_LOCATION_KEYS))
    if not moves:
        return stored

    def moved(data: DataSpec) -> list[dict[str, Any]]:
        return [source.model_dump() | moves.get(key_of(source, data), {}) for source in data.sources]

    raw = stored.model_dump(mode="json")
    raw["data"]["sources"] = moved(stored.data)
    for entry, data in zip(raw["phases"], data_by_phase(stored), strict=False):
        if "sources" in entry.get("data", ()):
            entry["data"]["sources"] = moved(data)
    return JobSpec.restore(raw)
