"""What a branch may change, and how its spec comes to describe the history that it inherits."""

from collections.abc import Iterator, Mapping
from typing import Any

from tiercel.spec.data import Skips
from tiercel.spec.documents import merge_overrides
from tiercel.spec.errors import Problem, SpecError, problem
from tiercel.spec.job import BUDGET_KEYS, JobSpec
from tiercel.spec.moe import shape_of
from tiercel.spec.optimizer import LENGTHS, OptimizerSpec

_TWINS = {f"{name}_{a}": f"{name}_{b}" for name in LENGTHS for a, b in (("steps", "tokens"), ("tokens", "steps"))}


def _shape(spec: JobSpec) -> dict[str, Any]:
    return shape_of(spec.model, spec.moe)


def _order(spec: JobSpec) -> dict[str, Any]:
    data = spec.data
    keys = ("shuffle", "eod_token_id", "text_key", "add_bos", "bos_token_id", "special_tokens", "edition")
    return {
        "seed": spec.seed,
        "batch.seq_length": spec.batch.seq_length,
        "data.sources": [source.weight for source in data.sources],  # their content is compared by fingerprint
        "data.validation_fraction": data.held_out_fraction,
        **{f"data.{key}": getattr(data, key) for key in keys},
    }


def _problems(parent: JobSpec, child: JobSpec, step: int) -> Iterator[Problem]:
    for keys, effect in ((_shape, "the model's shape"), (_order, "the samples and their order")):
        before, after = keys(parent), keys(child)
        changed = [key for key in before if before[key] != after.get(key)]
        for key in changed if keys is _order else changed[:1]:  # the other sizes often just follow the first
            yield problem(key, f"a branch keeps {effect}; restore the parent's value, or start a new job")
    if child.model.init_from != parent.model.init_from:
        yield problem("model.init_from", "a branch starts from its parent's weights; restore the parent's value")
    if child.data.chat_template != parent.data.chat_template:
        yield problem("data.chat_template", "a branch keeps its parent's; export the model, and use init_from")
    if child.optimizer.name != parent.optimizer.name:
        yield problem("optimizer.name", "a branch keeps its parent's optimizer; export the model, and use init_from")
    consumed = parent.batch.batch_schedule().samples_after(step)
    if Skips(parent.data.skip_samples).within(consumed) != Skips(child.data.skip_samples).within(consumed):
        yield problem("data.skip_samples", f"a branch may change only what is skipped after step {step}")


def branch_spec(parent: JobSpec, child: JobSpec, step: int) -> JobSpec:
    """`child`, with the parent's batch sizes up to `step` and its own from there on. Raises SpecError."""
    if problems := list(_problems(parent, child, step)):
        raise SpecError(problems)
    theirs, ours = parent.batch.batch_schedule(), child.batch.batch_schedule()
    history = [stage for stage in theirs.stages if stage.steps_before < step]
    if history != [stage for stage in ours.stages if stage.steps_before < step]:
        consumed, raw = theirs.samples_after(step), child.model_dump()
        future = [(consumed + stage.samples_before, stage.size) for stage in ours.starting_at(consumed).stages]
        raw["batch"].update(rampup_batch_size=None, schedule=[(s.samples_before, s.size) for s in history] + future)
        child = JobSpec.parse(raw)
    if child.total_steps <= step:
        key = f"train.{child.train.budgets[0]}"
        raise SpecError(
            [problem(key, f"the job would end at step {child.total_steps}, and starts at {step}; raise it")]
        )
    return child


def with_overrides(spec: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A stored spec as a document again. A new budget or length replaces the old one, whatever its unit."""
    changes: dict[str, Any] = {}
    merge_overrides(changes, overrides)
    document = dict(spec)
    if isinstance(changes.get("train"), dict) and any(changes["train"].get(key) for key in BUDGET_KEYS):
        merge_overrides(document, {"train": dict.fromkeys(BUDGET_KEYS)})
    if isinstance(changes.get("optimizer"), dict):
        twins = (_TWINS[key] for key, value in changes["optimizer"].items() if key in _TWINS and value is not None)
        merge_overrides(document, {"optimizer": {key: OptimizerSpec.model_fields[key].default for key in twins}})
    merge_overrides(document, {"model": {}, "data": {}, **changes})  # copies the sections whose paths are anchored next
    return document
