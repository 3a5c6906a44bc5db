"""What may differ between a run's stored spec and the spec that resumes it."""

from collections.abc import Iterator
from typing import Any

from tiercel.spec.errors import Problem, problem
from tiercel.spec.job import JobSpec

# None of these changes a batch or an update.
_FREE = {
    *("name", "priority", "labels", "workers", "parallel", "model.preset", "moe.tp_extend_ep"),
    "data.tokenizer",  # it may move: its content is compared by fingerprint
    *("model.activations_checkpoint_recurrent", "model.recompute_granularity"),
    *("train.val_every", "train.val_samples", "train.checkpoint_every", "train.keep_checkpoints"),
    *("train.max_skipped_steps", "train.max_restarts", "train.stall_timeout_s", "train.compile", "train.profile_steps"),
}


def _result_keys(section: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in section.items():
        key = prefix + name
        if key in _FREE:
            continue
        if key in ("data.sources", "data.validation"):
            # Files may move: their content is compared by fingerprint.
            yield key, value and [{"weight": source["weight"]} for source in value]
        elif isinstance(value, dict) and not name.endswith("options"):
            yield from _result_keys(value, f"{key}.")
        else:
            yield key, value


def forbidden_changes(stored: JobSpec, wanted: JobSpec) -> Iterator[Problem]:
    before, after = (dict(_result_keys(spec.model_dump(mode="json"))) for spec in (stored, wanted))
    for key in before | after:
        if before.get(key) != after.get(key):
            yield problem(
                key,
                f"this run was started with {before.get(key)}, and {after.get(key)} would change its "
                "result; restore the value, or make the change in a branch of the run",
            )
