"""A job's validation: the blended loss, the loss of each source, and the tasks."""

import torch.distributed as dist
from torch import Tensor

from tiercel.data.corpus import Corpus
from tiercel.data.streams import Dataset
from tiercel.data.validation import BySource, ValidationInputs, beyond_the_blend
from tiercel.runs.events import Record
from tiercel.spec.data import source_names
from tiercel.training.batches import as_loader
from tiercel.training.module import Evaluation, GriffinModule
from tiercel.training.scores import Scores, bits_per_byte


def validate(module: GriffinModule, corpus: Corpus, validation_inputs: ValidationInputs) -> Record:
    """Called by every rank. Only the blend counts in `val_loss`, in the bits per byte and in the experts' load."""
    data, blend = corpus.phase.spec.data, corpus.validation
    names = source_names(data.validation or data.sources)

    def score(samples: Dataset, buckets: int) -> tuple[Evaluation, Tensor]:
        scores = Scores(buckets, validation_inputs.token_bytes, module.device)
        evaluation = module.evaluate(as_loader(samples), scores.add)
        dist.all_reduce(scores.sums)
        return evaluation, scores.sums.cpu()

    evaluation, sums = score(BySource(blend), len(names))
    found: Record = {"val_loss": evaluation.finish().item()}
    if evaluation.routing:
        found["moe_expert_load"] = evaluation.routing.expert_load()
    if validation_inputs.token_bytes is not None:
        found["val_bits_per_byte"] = bits_per_byte(sums)
    if more := beyond_the_blend(blend):
        sums = sums + score(more, len(names))[1]
    by_source = zip(names, sums.tolist(), strict=True)
    found["val_loss_by_source"] = {name: loss / tokens for name, (loss, tokens, *_) in by_source if tokens}
    if tasks := validation_inputs.tasks:
        found["task_accuracy"] = {
            task.name: task.accuracy(score(task, task.choices)[1][:, 0].numpy()) for task in tasks
        }
    return found
