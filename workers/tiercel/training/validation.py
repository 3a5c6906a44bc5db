"""A job's validation: `val_loss`, the loss of each source, and the tasks."""

from dataclasses import replace

import torch.distributed as dist
from torch import Tensor

from tiercel.data.streams import Dataset
from tiercel.data.validation import ValidationInputs
from tiercel.runs.events import Record
from tiercel.spec.data import DataSpec, source_names
from tiercel.training.batches import as_loader
from tiercel.training.module import Evaluation, GriffinModule
from tiercel.training.scores import Scores, bits_per_byte


def validate(module: GriffinModule, data: DataSpec, inputs: ValidationInputs) -> Record:
    """Score the run's held-out set, the phase's own sources and the tasks. Called by every rank."""
    run_set, phase_set = inputs.run_set, inputs.phase_set
    if run_set is None or phase_set is None:
        return {}
    names = source_names(data.validation or data.sources)

    def score(samples: Dataset, buckets: int) -> tuple[Evaluation, Tensor]:
        scores = Scores(buckets, inputs.token_bytes, module.device)
        evaluation = module.evaluate(as_loader(samples), scores.add)
        dist.all_reduce(scores.sums)
        return evaluation, scores.sums.cpu()

    evaluation, sums = score(run_set, len(run_set.held_out.samples))
    found: Record = {"val_loss": evaluation.finish().item()}
    if data.spreads_held_out:
        found["val_set"] = run_set.held_out.fingerprint
    if evaluation.routing:
        found["moe_expert_load"] = evaluation.routing.expert_load()
    if inputs.token_bytes is not None:
        found["val_bits_per_byte"] = bits_per_byte(sums)
    if phase_set != run_set:
        sums = score(phase_set, len(names))[1]
    if further := replace(phase_set, in_val_loss=False):
        sums = sums + score(further, len(names))[1]
    by_source = zip(names, sums.tolist(), strict=True)
    found["val_loss_by_source"] = {name: loss / tokens for name, (loss, tokens, *_) in by_source if tokens}
    if inputs.tasks:
        found["task_accuracy"] = {
            task.name: task.accuracy(score(task, task.choices)[1][:, 0].numpy()) for task in inputs.tasks
        }
    return found
