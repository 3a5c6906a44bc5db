"""The record of what made a run: its software, devices and settings, its sources, and the model that it began from."""

from tiercel.runs.events import Record
from tiercel.spec.job import JobSpec

# A resume may change these, and every key of `parallel`, with no trace in the stored spec. They decide rounding.
_SETTINGS = (
    "workers.accelerator",
    "workers.cpus",
    "batch.micro_batch_size",
    "train.compile",
    "train.exact",
    "model.recompute_granularity",
    "model.activations_checkpoint_recurrent",
    "moe.tp_extend_ep",
)


def settings_of(spec: JobSpec) -> Record:
    """Give a phase's settings that decide rounding and that the spec's history does not keep, by their dotted keys."""
    dumped = spec.model_dump(mode="json")
    found = {f"parallel.{name}": value for name, value in dumped["parallel"].items()}
    for key in _SETTINGS:
        section, _, name = key.partition(".")
        if name in (dumped[section] or {}):
            found[key] = dumped[section][name]
    return found


def record_of_step(records: tuple[Record, ...], step: int) -> Record | None:
    """Find the one of `Summary.provenance` that made a step. Steps that a release before 0.3.0 trained have none."""
    return next((record for record in reversed(records) if record["step"] < step), None)
